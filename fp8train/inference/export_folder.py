"""An export's folder: which ones may be replaced, and how one appears whole or not at all."""

import contextlib
import json
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from fp8train.errors import UsageError
from fp8train.files import lies_in, make_folder, read_object, write_atomically
from fp8train.hub import local_path
from fp8train.inference import extended_base
from fp8train.inference.source import Source
from fp8train.runs.folder import read_config

RECEIPT = ".fp8train-export.json"  # what an export wrote, so that a later one may replace it


def checked_target(out: str, source: Source) -> Path:
    """Return the folder that `out` names, unless to replace it would lose something."""
    target = local_path(out).resolve()
    _check_replaceable(target)
    _check_not_needed(target, source)
    return target


@contextlib.contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yield a new folder, which takes the place of `target` if the block ends well."""
    make_folder(target.parent, "--out")
    scratch = Path(tempfile.mkdtemp(".partial", f".{target.name[:64]}.", target.parent))
    try:
        (folder := scratch / "new").mkdir()
        yield folder
        write_atomically(folder / RECEIPT, json.dumps(listing(folder)))
        _check_replaceable(target)
        _replace(target, folder, scratch / "old")
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def listing(folder: Path) -> dict[str, list[int]]:
    """Return the size and the time of each file of an export, by its name."""
    paths = (*folder.iterdir(), *folder.glob(f"{extended_base.FOLDER}/*"))
    stats = {str(x.relative_to(folder)): x.lstat() for x in paths if x.name != RECEIPT}
    return {name: [stat.st_size, stat.st_mtime_ns] for name, stat in stats.items()}


def _check_not_needed(target: Path, source: Source) -> None:
    """Refuse a target that holds what the source is made from, even if only a link leads there."""
    needs = list(source.needs)
    if source.run:  # To resume, it reads the model, the template and the tokenizer that it names.
        with contextlib.suppress(UsageError):  # Its checkpoints open without a config.
            config = read_config(source.run)
            names = [config["model"].get("pretrained"), config["data"].get("chat_template")]
            needs += [*filter(None, names), *{config["data"]["tokenizer"]} - {"bytes"}]
    for path in map(local_path, needs):
        files = filter(Path.is_file, path.iterdir()) if path.is_dir() else ()
        if any(lies_in(own, target) for own in (path, *files)):
            raise UsageError(
                f"--out {target} would replace the files of {path}, which this export's source "
                "needs. Name another folder."
            )


def _check_replaceable(target: Path) -> None:
    """Refuse a target unless it is missing, empty, or an earlier export that nobody touched."""
    if not target.exists():
        return
    if not target.is_dir():
        raise UsageError(f"--out {target} is a file. Name a new folder.")
    if target == Path.cwd() or target.is_mount():
        raise UsageError(f"--out {target} cannot be replaced in one step. Name a folder inside it.")
    receipt = read_object(target / RECEIPT)
    if others := sorted(n for n, stat in listing(target).items() if receipt.get(n) != stat):
        raise UsageError(
            f"--out {target} holds {others[0]}, which is not as an export left it, and it would "
            "be lost. Name a new or an empty folder."
        )


def _replace(target: Path, new: Path, aside: Path) -> None:
    try:
        if target.exists():
            target.rename(aside)
        new.rename(target)
    except BaseException:
        if aside.exists() and not target.exists():
            aside.rename(target)
        raise
