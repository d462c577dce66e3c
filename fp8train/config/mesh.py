"""The mesh's named axes, and the rules that map a model's logical axes onto them."""

import math
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal, NamedTuple

from fp8train.errors import UsageError, suggest

AXES = ("replica", "data", "expert", "context", "model")
"""The mesh's axes. Neighbouring devices, whose links are the fastest, lie along the last."""

_SIZE = "[1-9][0-9]{0,5}"

MeshAxes = tuple[Literal["replica", "data", "model"], ...]

_FIXED = {"experts": ("expert",), "length": ("context",), "sequence": ("context",)}


class MeshShape(NamedTuple):
    """The size of each of the mesh's axes."""

    data: int = 1
    model: int = 1
    replica: int = 1  # the copies of the weights, each of which is split over the other axes
    expert: int = 1  # splits a layer's experts; and all else as "data" does
    context: int = 1  # splits each row; and the weights as "data" does

    @classmethod
    def parse(cls, given: Any) -> "MeshShape":
        """Read the setting `mesh`: DATAxMODEL, or a mapping, which may come as text.

        >>> MeshShape.parse("4x2") == MeshShape.parse("{model: 2, data: 4}")
        True
        >>> print(MeshShape.parse({"replica": 2, "data": 8}))
        {replica:2,data:8,model:1}
        """
        text = re.sub(r"[\s'\"]", "", str(given))
        if match := re.fullmatch(f"({_SIZE})[xX]({_SIZE})", text):
            return cls(int(match[1]), int(match[2]))
        pairs = [pair.partition(":")[::2] for pair in text[1:-1].split(",")]
        if not re.fullmatch(r"\{.*\}", text) or not all(re.fullmatch(_SIZE, n) for _, n in pairs):
            raise UsageError(
                f"mesh={given} is not DATAxMODEL. Give two counts of 1 or more, such as mesh=4x2, "
                "or name the axes, as in 'mesh={replica:2,data:8}'."
            )
        for name, _ in pairs:
            if name not in AXES:
                raise UsageError(
                    f'mesh={text} has the unknown axis "{name}". {suggest(name, AXES)}'
                )
        if len(dict(pairs)) < len(pairs):
            raise UsageError(f"mesh={text} names an axis twice. Give each one once.")
        return cls(**{name: int(size) for name, size in pairs})

    @property
    def axes(self) -> dict[str, int]:
        """The sizes by name, in the order of `AXES`. "context" is left out if it is 1."""
        return {name: getattr(self, name) for name in AXES if name != "context" or self.context > 1}

    @property
    def size(self) -> int:
        return math.prod(self)

    def __str__(self) -> str:
        if self.replica == self.expert == self.context == 1:
            return f"{self.data}x{self.model}"
        shown = ((name, n) for name, n in self.axes.items() if n > 1 or name in ("data", "model"))
        return "{" + ",".join(f"{name}:{size}" for name, size in shown) + "}"

    def check_experts(self, experts: int | None) -> None:
        """Refuse an "expert" axis that does not divide the number of `experts` in a layer."""
        if self.expert > 1 and not experts:
            raise UsageError(
                f'mesh={self} has an "expert" axis, but the model has no experts. Move its '
                'devices to "data".'
            )
        if experts and experts % self.expert:
            sizes = ", ".join(str(n) for n in range(1, experts + 1) if experts % n == 0)
            raise UsageError(
                f'the "expert" axis of mesh={self} does not divide the {experts} experts of a '
                f"layer. Use one of {sizes}."
            )

    def check_length(self, seq_len: int) -> None:
        """Refuse rows that the "context" axis cannot cut into equal parts."""
        if rest := seq_len % self.context:
            below = seq_len - rest
            raise UsageError(
                f"seq_len={seq_len} does not split over the {self.context} devices of mesh axis "
                f'"context" (mesh={self}). Use {f"{below} or " if below else ""}'
                f"{below + self.context}."
            )


@dataclass(frozen=True)
class Rules:
    """The mesh axes over which each logical axis is split.

    "replica" and "expert" always split the batch, and "expert" always splits the logical axis
    "experts". An array with no such axis has its "hidden" one split by "expert" too, if by "data".

    "context" always splits a row's tokens: "sequence" in the residual stream, and elsewhere the
    logical axis "length". It splits "hidden" too, if "data" does. The logical axis "groups" has an
    entry for each shard of a batch's tokens.
    """

    batch: MeshAxes = ()
    sequence: MeshAxes = ()  # of the residual stream
    embed: MeshAxes = ()  # the residual stream's features
    hidden: MeshAxes = ()  # a weight's axis that meets the residual stream
    heads: MeshAxes = ()
    mlp: MeshAxes = ()
    vocab: MeshAxes = ()

    def __post_init__(self) -> None:
        for axis, used in asdict(self).items():
            if "replica" in used and axis != "batch":
                raise UsageError(
                    f'rules.{axis} uses the mesh axis "replica", which splits only the batch. '
                    'Use "data" or "model".'
                )

    def split(
        self, axis: str, size: int, mesh: Mapping[str, int], *, of_experts: bool = False
    ) -> tuple[str, ...]:
        """Find the mesh axes that split a logical axis: as many of its rule's as divide `size`."""
        if axis == "groups":
            parts = self.split("length", 0, mesh)
            return self.split("batch", size // math.prod(mesh[x] for x in parts), mesh) + parts
        own = _FIXED.get(axis, ()) + getattr(self, axis, ())
        if axis == "hidden" and "data" in own:
            after = own.index("data") + 1
            own = (*own[:after], "context", *own[after:])
        if axis == "batch" or (axis == "hidden" and "data" in own and not of_experts):
            after = own.index("data") + 1 if "data" in own else 0
            own = (*("replica",) * (axis == "batch"), *own[:after], "expert", *own[after:])
        used = tuple(name for name in dict.fromkeys(own) if mesh.get(name, 1) > 1)
        while size % math.prod(mesh[name] for name in used):
            used = used[:-1]
        return used

    def batch_fault(self, batch_size: int, accumulate: int, mesh: Mapping[str, int]) -> str | None:
        """Say why a microbatch does not split over the mesh's batch axes. None if it does."""
        needed = ["replica", *[name for name in self.batch if name != "replica"][:1], "expert"]
        sizes = {f'"{name}"': mesh[name] for name in needed if mesh.get(name, 1) > 1}
        devices = math.prod(sizes.values())
        if batch_size % (unit := devices * accumulate) == 0:
            return None
        below = batch_size // unit * unit
        split = f" in accumulate={accumulate} microbatches" * (accumulate > 1)
        named = f"{'axes' if len(sizes) > 1 else 'axis'} {' and '.join(sizes)}"
        return (
            f"batch_size={batch_size}{split} does not split over the {devices} devices of mesh "
            f"{named} (mesh={MeshShape(**mesh)}). "
            f"Use {f'{below} or ' if below else ''}{below + unit}."
        )


class WholeRows(Rules):
    """Rules under which "context" splits no row. It splits the batch and weights like "data"."""

    def split(
        self, axis: str, size: int, mesh: Mapping[str, int], *, of_experts: bool = False
    ) -> tuple[str, ...]:
        if axis not in ("batch", "groups"):
            own = mesh if axis == "hidden" else {**mesh, "context": 1}
            return super().split(axis, size, own, of_experts=of_experts)
        used, parts = super().split("batch", size, mesh), mesh.get("context", 1)
        divides = size % (parts * math.prod(mesh[name] for name in used)) == 0
        return used + ("context",) * (parts > 1 and divides)
