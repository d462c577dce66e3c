"""The arguments that commands share."""

import argparse
from typing import Any, NoReturn

from fp8train.config.parse import convert
from fp8train.config.plugins import load_plugins
from fp8train.errors import UsageError


class Command(argparse.ArgumentParser):
    """The parser of any command. It has --json, and its errors are `UsageError`s."""

    def __init__(self, command: str, description: str | None) -> None:
        super().__init__(prog=f"fp8train {command}", description=description)
        self.add_argument("--json", action="store_true", help="print one JSON document")

    def add_plugins(self) -> None:
        """Add --plugin, for a command that takes no overrides."""
        help = "import this module first, as plugins does for train; repeatable"
        self.add_argument("--plugin", metavar="MODULE", action="append", default=[], help=help)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See {self.prog} --help.")


class Parser(Command):
    """The parser of a command that takes overrides."""

    def __init__(self, command: str, description: str | None) -> None:
        super().__init__(command, description)
        self.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="as for train")
        self.add_argument("--config-dir", metavar="DIR", help="a folder of your own configs")


def _step(text: str) -> int | str:
    if text != "best" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text} is no step. Give a whole number, or best")
    return text if text == "best" else int(text)


class SourceParser(Command):
    """The parser of a command that takes a model."""

    def __init__(self, command: str, description: str | None) -> None:
        super().__init__(command, description)
        self._ranges: dict[str, Any] = {}
        self.add_argument(
            "source",
            metavar="SOURCE",
            help="a run folder, a Hugging Face model folder or a Hub name",
        )
        help = "a run's checkpoint, or best; by default its last"
        self.add_argument("--step", type=_step, metavar="N", help=help)
        self.add_argument("--base", metavar="MODEL", help="a LoRA run's base, if it has moved")
        self.add_plugins()

    def add_number(self, flag: str, hint: Any, default: float | None, help: str) -> None:
        """Add a flag that takes a number. `hint` is one of `config.parse`'s ranges."""
        kind = hint.__origin__
        shown = help if default is None else f"{help} (default: {default})"
        self.add_argument(flag, type=kind, default=default, metavar="NX"[kind is float], help=shown)
        self._ranges[flag] = hint

    def add_running(self) -> None:
        """Add the flags of a command that runs the model."""
        self.add_argument(
            "--precision", metavar="NAME", help="as for train; by default a run's own, or else bf16"
        )
        self.add_argument(
            "--mesh",
            metavar="DATAxMODEL",
            help='as for train; by default all devices are on "model"',
        )

    def read(self, arguments: list[str]) -> argparse.Namespace:
        args = self.parse_args(arguments)
        for flag, hint in self._ranges.items():
            convert(hint | None, getattr(args, flag[2:].replace("-", "_")), flag)
        load_plugins(args.plugin)
        return args
