"""Resolves `data.split` and its slices, and finds the splits in a local folder."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from fp8train.data.readers.data_file import DataFile
from fp8train.data.readers.locate import kind_of
from fp8train.errors import UsageError
from fp8train.files import read_object

_ALL = 2**62  # rows
# The words by which `datasets` knows a split in a file's or a folder's name.
_WORDS = {
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("train", "training"), "train"),
}

RowCounter = Callable[[DataFile, int], int]
"""Counts a file's rows. It may stop once it has reached the given number."""


def files_of_split(
    split: str | None,
    listing: Callable[[str], tuple[list[DataFile], int | None]],
    count_rows: RowCounter,
) -> list[DataFile]:
    """List the files, or their slices, that hold the rows of a split such as train[:10%]+test.

    `listing` takes a split's name, and returns its files and, if known, its number of rows.
    """
    spec, counts = re.sub(r"\s", "", split or "train"), dict[str, int]()

    def count(file: DataFile, enough: int) -> int:
        rows = counts[file.name] if file.name in counts else count_rows(file, enough)
        if rows < enough:  # It did not stop early.
            counts[file.name] = rows
        return rows

    files: list[DataFile] = []
    for part in spec.split("+"):
        name, sliced, bounds = part.partition("[")
        if not sliced:
            files += listing(name)[0]
            continue
        import datasets  # It takes seconds.

        try:
            instruction = datasets.ReadInstruction.from_spec(part)
        except ValueError as error:
            raise UsageError(
                f"split={spec} cannot be read. Give a name, or a slice such as train[:1000] or "
                "train[10%:20%]."
            ) from error
        whole, total = listing(name)
        relative = "%" in bounds or "-" in bounds
        total = (total or sum(count(file, _ALL) for file in whole)) if relative else _ALL
        (rows,) = instruction.to_absolute({name: total})
        files += _sliced(whole, rows.from_, _ALL if rows.to == total else rows.to, count)
    return files


def splits_in(folder: Path, files: list[Path]) -> dict[str, list[Path]]:
    """Group a folder's files by split. Unless one is named for training, all are in "train"."""
    objects = functools.cache(read_object)
    named, saved = {}, False
    for file in files:
        own = file.relative_to(folder)
        state = objects(file.with_name("state.json")) if file.suffix == ".arrow" else {}
        listed = state.get("_data_files")
        if isinstance(listed, list) and {"filename": file.name} not in listed:
            continue  # what `map` has cached there
        if listed and len(own.parts) > 1 and objects(file.parents[1] / "dataset_dict.json"):
            named[file], saved = file.parent.name, True
        else:
            named[file] = _split_by_name(own)
    splits: dict[str, list[Path]] = {}
    told = saved or "train" in named.values()
    for file, name in named.items():
        splits.setdefault((told and name) or "train", []).append(file)
    return splits


def _split_by_name(path: Path) -> str:
    """Return the split that a data file's path names, if any. Source code has no splits."""
    if kind_of(path) == "text" and path.suffix.lower() != ".txt":
        return ""
    for part in reversed(path.parts):
        if found := {_WORDS[x] for x in re.split(r"[-._ 0-9]", part.lower()) if x in _WORDS}:
            return "train" if "train" in found else min(found)
    return ""


def _sliced(files: list[DataFile], start: int, stop: int, count: RowCounter) -> Iterator[DataFile]:
    for file in files:
        if stop <= max(start, 0):
            return
        if start <= 0 and stop > _ALL // 2:  # The rest is whole, and needs no counting.
            yield file
            continue
        rows = count(file, stop + 1)
        if start <= 0 and start < rows <= stop:
            yield file
        elif start < rows:
            yield dataclasses.replace(file, rows=[max(start, 0), min(stop, rows)])
        start, stop = start - rows, stop - rows
