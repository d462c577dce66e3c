"""The mesh's named axes, and the rules that map a model's logical axes onto them."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from fp8train.errors import UsageError

MeshAxes = tuple[Literal["data", "model"], ...]


class MeshShape(NamedTuple):
    """The size of each of the mesh's axes."""

    data: int = 1
    model: int = 1

    @classmethod
    def parse(cls, text: str) -> "MeshShape":
        """Read the setting `mesh`."""
        if match := re.fullmatch(r"([1-9][0-9]{0,5})[xX]([1-9][0-9]{0,5})", text):
            return cls(int(match[1]), int(match[2]))
        raise UsageError(
            f"mesh={text} is not DATAxMODEL. Give two counts of 1 or more, such as "
            "mesh=4x2, or mesh=8x1 for no tensor parallelism."
        )

    @property
    def axes(self) -> dict[str, int]:
        """The sizes by name. Neighbouring devices, whose links are fastest, share the last axis."""
        return self._asdict()

    @property
    def size(self) -> int:
        return math.prod(self)

    def __str__(self) -> str:
        return f"{self.data}x{self.model}"


@dataclass(frozen=True)
class Rules:
    """The mesh axes over which each logical axis is split."""

    batch: MeshAxes = ()
    sequence: MeshAxes = ()  # of the residual stream
    embed: MeshAxes = ()  # the residual stream's features
    hidden: MeshAxes = ()  # a weight's axis that meets the residual stream
    heads: MeshAxes = ()
    mlp: MeshAxes = ()
    vocab: MeshAxes = ()

    def split(self, axis: str, size: int, mesh: Mapping[str, int]) -> tuple[str, ...]:
        """The mesh axes that really split a logical axis: as many of its own as divide `size`."""
        used = tuple(name for name in getattr(self, axis) if mesh[name] > 1)
        while size % math.prod(mesh[name] for name in used):
            used = used[:-1]
        return used

    def batch_fault(self, batch_size: int, accumulate: int, mesh: Mapping[str, int]) -> str | None:
        """Why a microbatch does not split over the first of its mesh axes, if it does not."""
        devices = math.prod(mesh[name] for name in self.batch[:1])
        if batch_size % (unit := devices * accumulate) == 0:
            return None
        below = batch_size // unit * unit
        split = f" in accumulate={accumulate} microbatches" * (accumulate > 1)
        return (
            f"batch_size={batch_size}{split} does not split over the {devices} devices of mesh "
            f'axis "{"".join(self.batch[:1])}" (mesh={MeshShape(**mesh)}). '
            f"Use {f'{below} or ' if below else ''}{below + unit}."
        )
