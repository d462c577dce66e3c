"""Imports the plugins that the user names. A run folder's own list is never imported."""

import importlib
import inspect
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fp8train.errors import UsageError, first_line


def load_plugins(names: Iterable[str]) -> None:
    """Import each module, which may also lie in the current folder."""
    for name in names:
        if not re.fullmatch(r"\w+(\.\w+)*", name) or name.endswith(".py"):
            raise UsageError(
                f"the plugin {name} is not the name of a module. For folder/mine.py, write "
                "folder.mine; or put its folder on PYTHONPATH, and write mine."
            )
        if (here := str(Path.cwd())) not in sys.path:
            sys.path.append(here)
        importlib.invalidate_caches()
        try:
            importlib.import_module(name)
        except UsageError as error:
            raise UsageError(f"the plugin {name}: {error}") from error
        except (Exception, SystemExit) as error:
            fix = f'`python -c "import {name}"` shows where'
            if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
                fix = "Put it in this folder or on PYTHONPATH"
            cause = f"{type(error).__name__}: {first_line(error)}"
            raise UsageError(f"the plugin {name} cannot be imported: {cause}. {fix}.") from error


def check_protocol(owner: str, cls: Any, protocol: type) -> None:
    """Refuse a class that lacks a method of `protocol`, or whose own takes other arguments."""
    if not (isinstance(cls, type) and issubclass(cls, protocol)):
        raise UsageError(f"{owner} must be a subclass of {protocol.__name__}.")
    for name, wanted in inspect.getmembers(protocol, inspect.isfunction):
        names = list(inspect.signature(wanted).parameters)
        how = f"Define {name}({', '.join(names)})."
        if getattr(own := getattr(cls, name), "__isabstractmethod__", False):
            raise UsageError(f"{owner} lacks the method {name}. {how}")
        try:
            if own is not wanted and name in vars(protocol):
                inspect.signature(own).bind(*names)
        except TypeError:
            raise UsageError(f"{owner}: its method {name} takes other arguments. {how}") from None
