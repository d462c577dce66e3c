"""Finds the files that a path names."""

import glob
import os
import re
import sysconfig
from collections.abc import Callable
from pathlib import Path

from fp8train.data.readers.decoding import COMPRESSION_SUFFIXES
from fp8train.errors import UsageError

_KINDS = {
    ".json": "json",
    ".jsonl": "json",
    ".ndjson": "json",
    ".jsonlines": "json",
    ".csv": "table",
    ".tsv": "table",
    ".tab": "table",
    ".psv": "table",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".arrow": "arrow",
}
_LITTER = re.compile(r"\..*|~\$.*|.*~|__MACOSX|__pycache__|Thumbs\.db|desktop\.ini", re.I)
_PAPERWORK = re.compile(r"(readme|licen[cs]e).*|(dataset_(infos?|dict)|state)\.json|_SUCCESS", re.I)
_NOT_STDLIB = re.compile(r".*-packages|(idle_)?tests?|_sysconfigdata.*|config-.*")


def kind_of(path: Path) -> str:
    """Tell a file's kind from its name: "text", "json", "table", "parquet" or "arrow"."""
    suffixes = [s for s in path.name.lower().split(".")[1:] if f".{s}" not in COMPRESSION_SUFFIXES]
    # Windows hides the ".txt" that Notepad adds to "rows.jsonl".
    last = suffixes[-2:] if suffixes[-1:] == ["txt"] else suffixes[-1:]
    return _KINDS.get(f".{last[0]}", "text") if last else "text"


def is_hub_name(path: str) -> bool:
    """Whether `path` is OWNER/NAME, and cannot be meant as a local path."""
    return (
        re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", path, re.ASCII) is not None
        and not Path(path).parent.exists()
        and Path(path).suffix.lower() not in (*_KINDS, *COMPRESSION_SUFFIXES, ".txt", ".md")
    )


def find_files(path: str | None) -> list[Path]:
    """List the files of a file, folder or glob, in a fixed order.

    A `path` of None means Python's standard library.
    """
    if path is None:
        library = _walk(Path(sysconfig.get_path("stdlib")), _NOT_STDLIB.fullmatch)
        return [file for file in library if file.suffix == ".py"]
    named = Path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser raises on "~typo")
    if named.is_file():
        return [named]
    if named.is_dir():
        files = _without_paperwork(_walk(named))
    elif named.exists():
        raise UsageError(f"{path} is a pipe or a device, and cannot be read twice. Give a file.")
    else:
        matches = map(Path, sorted(glob.glob(str(named), recursive=True)))  # noqa: PTH207
        found = (file for m in matches for file in (_walk(m) if m.is_dir() else [m]))
        files = list(dict.fromkeys(file for file in found if file.is_file()))
    if not files:
        cause = "holds no files" if named.is_dir() else "does not exist"
        raise UsageError(
            f"{path} {cause}. Give a file, a folder, a glob, or a Hub data set as OWNER/NAME."
        )
    return files


def _walk(root: Path, unwanted: Callable[[str], object] = lambda name: False) -> list[Path]:
    def wanted(name: str) -> bool:
        return not (_LITTER.fullmatch(name) or unwanted(name))

    files = []
    for folder, folders, names in os.walk(root):
        # A run may write its cache and its logs inside the folder that it trains on.
        if "CACHEDIR.TAG" in names or {"config.yaml", "metrics.jsonl"} <= set(names):
            folders.clear()
            continue
        folders[:] = filter(wanted, folders)
        files += [Path(folder, name) for name in filter(wanted, names)]
    return sorted(file for file in files if file.is_file())


def _without_paperwork(files: list[Path]) -> list[Path]:
    """Drop files such as a README or a licence, if they lie beside files of rows."""
    data = [file for file in files if not _PAPERWORK.fullmatch(file.name)]
    return data if any(kind_of(file) != "text" for file in data) else files
