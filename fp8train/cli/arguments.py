"""The arguments shared by the commands that take overrides."""

import argparse
from typing import NoReturn

from fp8train.errors import UsageError


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str | None) -> None:
        super().__init__(prog=f"fp8train {command}", description=description)
        self.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="as for train")
        self.add_argument("--config-dir", metavar="DIR", help="a folder of your own configs")
        self.add_argument("--json", action="store_true", help="print one JSON document")

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See {self.prog} --help.")
