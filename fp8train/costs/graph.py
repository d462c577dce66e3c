"""A jaxpr in the form that is costed: calls inlined, and one kind of loop."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

Labels = tuple[str, ...]
"""The axes over which one dimension is split, major first."""

Spec = list[Labels | None]
"""An array's sharding, as the labels of each dimension. None stands for "not decided"."""


class SplitAxes(NamedTuple):
    """The axes that make one device's part of an array or operation smaller than the traced one."""

    over: frozenset[str] = frozenset()
    within: frozenset[str] = frozenset()  # in a `shard_map`, where the traced shape is one shard's


@dataclass(eq=False, slots=True)
class Value:
    """An array in the graph: its shape, type and sharding."""

    shape: tuple[int, ...]
    dtype: Any
    spec: Spec
    literal: bool = False  # part of the code, and so in no buffer
    split: SplitAxes = SplitAxes()  # noqa: RUF009

    @classmethod
    def like(cls, array: Any, *, literal: bool = False) -> "Value":
        shape = tuple(getattr(array, "shape", ()))  # A token has neither shape nor type.
        return cls(shape, getattr(array, "dtype", None), [None] * len(shape), literal)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return 0 if self.literal else self.size * getattr(self.dtype, "itemsize", 0)


class Work(NamedTuple):
    """One operation's FLOPs and memory needs, as its cost rule gives them."""

    flops: float = 0
    dtype: str = ""  # of the operands
    unit: str = "vector"  # or "matmul", or "attention" for a fused kernel of matmuls
    hbm_bytes: float | None = None  # None: each operand and result crosses once
    uncosted: frozenset[str] = frozenset()


@dataclass(eq=False, slots=True)
class Node:
    """One operation in the graph. Its `name` is that of a primitive, or one of these:

    - "loop": its inputs are `consts`, then `carry`, then arrays to scan; it runs `trips` times.
      The last `stacks` inputs, if there are any, are buffers for its stacked results.
      If it is `unrolled`, each slice of a stack is an array of its own.
    - "constraint", "enter", "leave": pin a sharding, and cross into or out of a `shard_map`.
    - "barrier": its input must be in memory, and nothing fuses across it.
    - "reshard": sums over the axes in `partial`, and moves from one sharding to another.
    """

    name: str
    inputs: list[Value]
    outputs: list[Value]
    params: Mapping[str, Any] = field(default_factory=dict)
    stack: str = ""  # JAX's name stack: named scopes and transformations
    bodies: list["Graph"] = field(default_factory=list)
    effectful: bool = False
    work: tuple[Work, ...] = ()
    split: SplitAxes = SplitAxes()  # noqa: RUF009


@dataclass(eq=False)
class Graph:
    """A program, or the body of a loop or a branch, as nodes in the order in which they run."""

    inputs: list[Value]
    nodes: list[Node]
    outputs: list[Value]

    def walk(self) -> Iterator[Node]:
        """Yield every node, including those inside loops and branches."""
        for node in self.nodes:
            yield node
            for body in node.bodies:
                yield from body.walk()

    def makers(self) -> dict[Value, Node]:
        """Map each value to the node that makes it."""
        return {value: node for node in self.nodes for value in node.outputs}

    def users(self) -> dict[Value, list[Node | None]]:
        """Map each value to the nodes that read it. None stands for the graph's caller."""
        found: dict[Value, list[Node | None]] = {value: [None] for value in self.outputs}
        for node in self.nodes:
            for value in dict.fromkeys(node.inputs):
                found.setdefault(value, []).append(node)
        return found
