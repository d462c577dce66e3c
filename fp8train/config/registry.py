"""`Registry`: the recipes, optimizers, families or trackers that a config can name."""

import importlib
import pkgutil
from types import ModuleType
from typing import Generic, TypeVar

from fp8train.errors import UsageError, suggest

T = TypeVar("T")


class Registry(Generic[T]):
    """Things of one kind, by name. Each module of `package` registers one under its own name."""

    def __init__(self, kind: str, package: ModuleType) -> None:
        self._kind, self._package = kind, package.__name__
        self._shipped = [module.name for module in pkgutil.iter_modules(package.__path__)]
        self._entries: dict[str, T] = {}

    def names(self) -> list[str]:
        """Every name, those that ship first. Imports nothing."""
        return list(dict.fromkeys([*self._shipped, *self._entries]))

    def add(self, name: str, entry: T) -> None:
        """Register `entry`. A name that is taken is refused."""
        self._load(name)
        if name in self._entries:
            raise UsageError(f"the {self._kind} {name} is registered twice. Rename one of the two.")
        self._entries[name] = entry

    def check(self, name: str, key: str) -> None:
        """Refuse a name that is not known. `key` is the setting that gave it."""
        if name not in self.names():
            raise UsageError(f"{key}={name} is not known. {suggest(name, self.names())}")

    def find(self, name: str, key: str) -> T:
        """What is registered as `name`."""
        self.check(name, key)
        self._load(name)
        return self._entries[name]

    def _load(self, name: str) -> None:
        if name in self._shipped:
            importlib.import_module(f"{self._package}.{name}")
