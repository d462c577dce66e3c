"""Writes, removes and reads files so that a kill at any moment does no harm."""

import contextlib
import errno
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from fp8train.errors import UsageError


def refuse_url(setting: str, text: str | None) -> None:
    """Refuse a URL. As a path, gs://bucket would be a local folder named "gs:"."""
    if text and re.match(r"[A-Za-z][A-Za-z0-9+.-]+://", text):
        raise UsageError(
            f"{setting} is the URL {text}, and only a folder works. Mount the bucket on every "
            "host, with gcsfuse or the like, and give the path of the mount."
            + " Or give the URL as checkpoint.mirror, which copies the run there."
            * (setting == "run_dir")
        )


def make_folder(path: Path, setting: str) -> None:
    """Make a folder that the user chose with `setting`, and check that we can write in it."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        if not os.access(path, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EIO):
            raise
        raise UsageError(
            f"cannot write in {path}: {error.strerror}. Set {setting} to a folder of yours."
        ) from error


def lies_in(path: Path, folder: Path) -> bool:
    """Whether `path` is that folder or lies inside it, by any link, mount or spelling."""
    if not (path.exists() and folder.exists()):
        return False
    path = path.resolve()
    return any(folder.samefile(x) for x in (path, *path.parents))


def default_cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "fp8train")


def write_atomically(path: Path, text: str) -> None:
    """Replace `path`; a reader finds either the old text or the new."""
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(text, "utf-8")
    flush(partial)
    partial.replace(path)


def keep_if_possible(path: Path, content: Iterable[bytes]) -> None:
    """Store a result that can be recomputed. Writers may race, and a failure is ignored."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(exist_ok=True)
        partial = path.with_suffix(f".{os.urandom(4).hex()}")
        try:
            with partial.open("wb") as file:
                file.writelines(content)
            flush(partial)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def read_object(path: Path) -> dict[str, Any]:
    """Read the object in one of our JSON files; {} if it is missing or damaged."""
    with contextlib.suppress(FileNotFoundError, ValueError, RecursionError):
        if isinstance(content := json.loads(path.read_bytes()), dict):
            return content
    return {}


def read_steps(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the objects with a "step" in one of our JSON Lines files, skipping cut lines."""
    for line in path.read_bytes().splitlines() if path.is_file() else ():
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(row := json.loads(line), dict) and type(row.get("step")) is int:
                yield row


def flush(path: Path) -> None:
    """Sync a file, or a folder's list of names, to disk, if the file system can."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


def remove_atomically(folder: Path) -> None:
    """Delete a folder. It is renamed first, so that none is ever found half deleted."""
    trash = folder.with_name(f"{folder.name}.trash")
    shutil.rmtree(trash, ignore_errors=True)
    folder.rename(trash)
    shutil.rmtree(trash)
