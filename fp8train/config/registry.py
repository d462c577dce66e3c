"""`Registry`: the things of one kind, such as recipes, that a config can name."""

import importlib
import pkgutil
from pathlib import Path
from typing import Any, Generic, TypeVar, get_args

from fp8train.errors import UsageError, suggest

T = TypeVar("T")


class Unregistered(UsageError):
    """A name that neither fp8train nor a loaded plugin has registered."""

    def __init__(self, message: str, what: str) -> None:
        super().__init__(message)
        self.what = what


class Registry(Generic[T]):
    """Holds things of one kind by name. Each module of `package` registers one under its own."""

    def __init__(self, kind: str, package: str, base: Any) -> None:
        """An entry must be an instance of `base`, or a subclass if `base` is a `type[...]`."""
        self._kind, self._package, self._base = kind, f"fp8train.{package}", base
        folder = Path(__file__).parents[1].joinpath(*package.split("."))
        self._shipped = [module.name for module in pkgutil.iter_modules([str(folder)])]
        self._entries: dict[str, T] = {}

    def names(self) -> list[str]:
        """Every name, those that ship first. Imports nothing."""
        return self._shipped + self.added()

    def added(self) -> list[str]:
        """The names that plugins have registered."""
        return [name for name in self._entries if name not in self._shipped]

    def add(self, name: str, entry: T) -> None:
        """Register `entry`. A name that is taken is refused."""
        (wanted,) = get_args(self._base) or (self._base,)
        kind = type(entry) if wanted is self._base else entry
        if not (isinstance(kind, type) and issubclass(kind, wanted)):
            relation = "an instance" if wanted is self._base else "a subclass"
            raise UsageError(f"the {self._kind} {name} must be {relation} of {wanted.__name__}.")
        self._load(name)
        if name in self._entries:
            raise UsageError(f"the {self._kind} {name} is registered twice. Rename one of the two.")
        self._entries[name] = entry

    def check(self, name: str, key: str) -> None:
        """Refuse a name that is not known. `key` is the setting that gave it."""
        if name not in self.names():
            raise Unregistered(
                f"{key}={name} is not known. {suggest(name, self.names())} If a plugin registers "
                "it, load that with plugins=[MODULE], or with --plugin MODULE.",
                f"the {self._kind} {name}",
            )

    def name_of(self, entry: T) -> str | None:
        """The name under which `entry` is registered."""
        return next((name for name, own in self._entries.items() if own is entry), None)

    def find(self, name: str, key: str) -> T:
        """Return the entry that is registered as `name`. `key` is the setting that gave it."""
        self.check(name, key)
        self._load(name)
        return self._entries[name]

    def _load(self, name: str) -> None:
        if name in self._shipped:
            importlib.import_module(f"{self._package}.{name}")


# A config's names are checked against these before JAX, and so their protocols, can be imported.
MIXERS = Registry[Any]("mixer", "models.mixers", type)
OBJECTIVES = Registry[Any]("objective", "training.objectives", type)
