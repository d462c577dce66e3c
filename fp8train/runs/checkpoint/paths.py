"""Refuses the paths under which Orbax cannot keep a checkpoint. Needs no JAX."""

import re
from pathlib import Path

from fp8train.errors import UsageError

_UNREADABLE = {
    "a backslash": r"\\",
    "bytes that are not UTF-8": "[\udc80-\udcff]",
    "a name that ends in .__lock": r"\.__lock(/|$)",
    "a folder named gs:": r"/gs:(/|$)",
}
# Orbax looks for each process's files with a glob, in which it does not escape the folder.
_UNWRITABLE = {"square brackets": r"\[[^/]+\]", "two stars": r"\*\*"}


def check_readable(folder: Path) -> None:
    _refuse(folder, _UNREADABLE, "read", "Rename or move that folder.")


def check_writable(run: Path) -> None:
    fix = "Choose another run_dir, or give the full path of a symbolic link to this one."
    _refuse(run, _UNREADABLE | _UNWRITABLE, "written", fix)


def _refuse(folder: Path, patterns: dict[str, str], verb: str, fix: str) -> None:
    for what, pattern in patterns.items():
        if re.search(pattern, str(folder.absolute())):
            raise UsageError(
                f"checkpoints cannot be {verb} under {folder.absolute()}: Orbax fails on a path "
                f"that holds {what}. {fix}"
            )
