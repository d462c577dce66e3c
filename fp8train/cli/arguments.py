"""The parsers that commands share."""

import argparse
import importlib
import json
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, NoReturn

from fp8train.errors import UsageError, suggest
from fp8train.tracking.console import say


class Command(argparse.ArgumentParser):
    """The parser of any command. It has --json, and its errors are `UsageError`s."""

    def __init__(self, command: str, description: str | None) -> None:
        super().__init__(prog=f"fp8train {command}", description=description)
        self.add_argument("--json", action="store_true", help="print one JSON document")

    def add(self, flag: str, metavar: str | None, help: str, **options: Any) -> None:
        """Add a flag. With no `metavar` it is a switch; N stands for an int, and X for a float."""
        kind = {"N": int, "X": float}.get(metavar or "", str)
        takes: Any = {"metavar": metavar, "type": kind} if metavar else {"action": "store_true"}
        self.add_argument(flag, help=help, **takes, **options)

    def add_plugins(self) -> None:
        """Add --plugin, for a command that takes no overrides."""
        help = "import this module first, as plugins does for train; repeatable"
        self.add("--plugin", "MODULE", help, action="append", default=[], dest="plugins")

    def read(self, arguments: list[str]) -> dict[str, Any]:
        """Parse the arguments, and return those that were given, as keywords for the API."""
        given = vars(self.parse_intermixed_args(arguments))
        self.as_json = given.pop("json")
        return {key: value for key, value in given.items() if value is not None}

    def show(self, document: dict[str, Any], as_text: Callable[[dict[str, Any]], object]) -> None:
        """Print a command's result, as JSON if --json was given."""
        say(json.dumps(document, indent=2)) if self.as_json else as_text(document)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See {self.prog} --help.")


class ConfigCommand(Command):
    """The parser of a command that takes overrides."""

    def __init__(self, command: str, description: str | None) -> None:
        super().__init__(command, description)
        self.add("overrides", "KEY=VALUE", "as for train", nargs="*")
        self.add("--config-dir", "DIR", "a folder of your own configs")


class ModelCommand(Command):
    """The parser of a command that takes a model. One that `runs` it has a precision and a mesh."""

    def __init__(self, command: str, description: str | None, *, runs: bool = True) -> None:
        super().__init__(command, description)
        self.add("source", "SOURCE", "a run, its mirror, a Hugging Face model folder or Hub name")
        self.add("--step", "STEP", "a run's checkpoint, or best; by default its last")
        self.add("--base", "MODEL", "a LoRA run's base, if it has moved")
        self.add_plugins()
        if runs:
            self.add("--precision", "NAME", "as for train; by default a run's own, or else bf16")
            self.add("--mesh", "DATAxMODEL", 'as for train; by default all devices are on "model"')

    def read_model(self, arguments: list[str]) -> tuple[Any, dict[str, Any]]:
        """Return the model that the arguments name, and the command's own keywords."""
        from fp8train.api.model import Model

        given = self.read(arguments)
        own = given.keys() & {"source", "step", "base", "plugins", "precision", "mesh"}
        return Model(**{key: given.pop(key) for key in own}), given


def choose(
    arguments: list[str], usage: str, kind: str, package: str, choices: Mapping[str, str]
) -> ModuleType | None:
    """Import the module of `package` that the first argument names, or else print the help."""
    name = arguments[0] if arguments else "--help"
    if name in choices:
        return importlib.import_module(f"fp8train.{package}.{name}")
    if name not in ("-h", "--help"):
        raise UsageError(f"{name} is not a {kind}. {suggest(name, choices)}")
    width = max(map(len, choices)) + 2
    listed = "".join(f"  {choice:<{width}}{purpose}\n" for choice, purpose in choices.items())
    say(f"usage: {usage}\n\n{listed}\n{usage.partition(' [')[0]} --help says more.")
    return None
