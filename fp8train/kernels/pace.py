"""A kernel's thread count and loop trip counts, which its machine code does not show."""

import re
from typing import Any, NamedTuple

import jax

_SCOPE = re.compile(r"\bpace\[([^\]]*)\]")


class Pace(NamedTuple):
    """The counts from which `verify` works out how many instructions a kernel executes.

    A kernel states its pace at its launch, and it travels to the compiled program as a named scope.

    >>> pace = Pace(threads=256, trips=(2.5, 8))
    >>> Pace.of(f"jit(step)/{pace.name}/kernel") == pace
    True
    """

    threads: int  # in the whole grid, without the producers
    elements: int = 0  # of its result, if it works element by element
    taken: float = 1  # how often a long branch in its innermost loop is entered
    trips: tuple[float, ...] = ()  # of its loops, the outermost first, on average

    @property
    def name(self) -> str:
        return f"pace[{','.join(map(str, (*self[:-1], *self.trips)))}]"

    def scope(self) -> Any:
        return jax.named_scope(self.name)

    @classmethod
    def of(cls, scope: str) -> "Pace | None":
        """Read the pace from a path of named scopes, if it has one."""
        if not (found := _SCOPE.search(scope)):
            return None
        threads, elements, taken, *trips = found[1].split(",")
        return cls(int(threads), int(elements), float(taken), tuple(map(float, trips)))
