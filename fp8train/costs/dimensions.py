"""Which dimensions of a primitive's operands and results go together, as in an einsum."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from fp8train.costs import primitives
from fp8train.costs.graph import Node, Value
from fp8train.costs.rules import USER_RULES

Letters = Sequence[Hashable | None]
"""An array's einsum letters, one a dimension. None marks one that a device must hold whole."""

_ALIGNED = frozenset().union(
    primitives.ARITHMETIC,
    primitives.CASTS,
    primitives.RENAMES,
    ("barrier", "slice", "pad", "concatenate", "split", "rev"),
)


class Einsum(NamedTuple):
    """The letters of a node's operands and results.

    A letter that no result has is summed over. If it is split, the results are partial sums.
    """

    inputs: list[Letters]
    outputs: list[Letters]


def einsum_of(node: Node) -> Einsum:
    """Return the einsum letters of a node's operands and results.

    A primitive that is not known here runs on whole arrays, as a custom call does in XLA.
    """
    name, params, inputs, outputs = node.name, node.params, node.inputs, node.outputs
    found = None
    rank = len(inputs[0].shape) if inputs else 0
    every = list(range(rank))
    if name in USER_RULES:
        pass
    elif name in _ALIGNED:
        aligned = [_aligned(x, outputs[0]) for x in inputs]
        # What is joined or padded from pieces of size 1 is whole, as they are.
        fed = {letter for letters in aligned for letter in letters}
        found = Einsum(aligned, [[a if a in fed else None for a in _own(x)] for x in outputs])
    elif name in primitives.SOURCES or name == "random_bits":
        found = Einsum([], [_own(x) for x in outputs])
    elif name == "broadcast_in_dim":
        places = zip(inputs[0].shape, params["broadcast_dimensions"], strict=True)
        kept = [at if size == outputs[0].shape[at] else None for size, at in places]
        found = Einsum([kept], [_own(outputs[0])])
    elif name == "transpose":
        found = Einsum([every], [params["permutation"]])
    elif name in ("squeeze", "unstack") or name in primitives.REDUCTIONS:
        gone = params.get("axes", params.get("dimensions", [params.get("axis")]))
        summed = name.startswith("reduce")
        read = [axis if summed or axis not in gone else None for axis in every]
        kept = [axis for axis in every if axis not in gone]
        found = Einsum([read if x.shape else [] for x in inputs], [kept] * len(outputs))
    elif name == "stack":
        at = params["axis"]
        found = Einsum([every] * len(inputs), [[*every[:at], "new", *every[at:]]])
    elif name in primitives.CUMULATIVE or name in ("sort", "top_k"):
        along = params.get("axis", params.get("dimension", -1)) % rank
        others = [None if axis == along else axis for axis in every]
        found = Einsum([others] * len(inputs), [others] * len(outputs))
    elif name in ("dynamic_slice", "dynamic_update_slice"):
        arrays = [x for x in (*inputs, *outputs) if len(x.shape) == rank]
        uncut = [axis if len({x.shape[axis] for x in arrays}) == 1 else None for axis in every]
        found = Einsum([uncut if x.shape else [] for x in inputs], [uncut])
    elif "window_dimensions" in params:  # pooling, and its gradient
        steps = zip(params["window_dimensions"], params["window_strides"], strict=True)
        untouched = [axis if step == (1, 1) else None for axis, step in enumerate(steps)]
        found = Einsum([untouched if x.shape else [] for x in inputs], [untouched] * len(outputs))
    elif name in _BY_NAME:
        found = _BY_NAME[name](node)
    found = found or Einsum([], [])
    return Einsum(_or_whole(found.inputs, inputs), _or_whole(found.outputs, outputs))


def _or_whole(letters: list[Letters], values: list[Value]) -> list[Letters]:
    return letters + [[None] * len(x.shape) for x in values[len(letters) :]]


def _own(value: Value) -> Letters:
    return range(len(value.shape))


def _aligned(operand: Value, result: Value) -> Letters:
    sizes = enumerate(zip(operand.shape, (*result.shape, 1), strict=False))
    return [None if size == 1 < full else axis for axis, (size, full) in sizes]


def _dot(node: Node) -> Einsum:
    operands: list[Letters] = []
    free: list[Hashable] = []
    contracted, batch = node.params["dimension_numbers"]
    for side, value in enumerate(node.inputs):
        letters: list[Hashable] = [(side, axis) for axis in _own(value)]
        for role, axes in (("sum", contracted[side]), ("batch", batch[side])):
            for place, axis in enumerate(axes):
                letters[axis] = (role, place)
        operands.append(letters)
        free += [(side, axis) for axis in _own(value) if (side, axis) in letters]
    return Einsum(operands, [[("batch", place) for place in range(len(batch[0]))] + free])


def _convolution(node: Node) -> Einsum:
    numbers, rank = node.params["dimension_numbers"], len(node.outputs[0].shape)
    grouped = node.params["feature_group_count"] * node.params["batch_group_count"] > 1

    def letters(spec: Sequence[int], *named: str) -> Letters:
        places = dict(zip(spec, named, strict=False))
        return [None if grouped and places.get(a) != "n" else places.get(a) for a in range(rank)]

    operands = [letters(numbers.lhs_spec, "n", "in"), letters(numbers.rhs_spec, "out", "in")]
    return Einsum(operands, [letters(numbers.out_spec, "n", "out")])


def _lookup(
    table: Value,
    rows: Value,
    window: Sequence[int],
    collapsed: Sequence[int],
    *batch: Sequence[int],
) -> tuple[Letters, Letters, Letters]:
    """Return the letters of a gather's or a scatter's table, indices and picked rows."""
    paired = dict(zip(*batch, strict=True))
    picks = len(rows.shape) - len(window)
    sliced = [axis for axis in range(len(table.shape)) if axis not in (*collapsed, *paired)]
    whole = {
        at: a for at, a in zip(window, sliced, strict=True) if rows.shape[at] == table.shape[a]
    }
    of_table = [
        ("pick", paired[a]) if a in paired else a if a in (*collapsed, *whole.values()) else None
        for a in range(len(table.shape))
    ]
    of_indices = [("pick", place) for place in range(picks)]
    remaining = iter(of_indices)
    of_rows = [whole.get(at) if at in window else next(remaining) for at in range(len(rows.shape))]
    return of_table, [*of_indices, None], of_rows


def _gather(node: Node) -> Einsum:
    n = node.params["dimension_numbers"]
    batch = (n.operand_batching_dims, n.start_indices_batching_dims)
    table, indices, rows = _lookup(
        node.inputs[0], node.outputs[0], n.offset_dims, n.collapsed_slice_dims, *batch
    )
    return Einsum([table, indices], [rows])


def _scatter(node: Node) -> Einsum:
    n = node.params["dimension_numbers"]
    batch = (n.operand_batching_dims, n.scatter_indices_batching_dims)
    table, indices, rows = _lookup(
        node.inputs[0], node.inputs[2], n.update_window_dims, n.inserted_window_dims, *batch
    )
    return Einsum([table, indices, rows], [table])


_BY_NAME = {
    "dot_general": _dot,
    primitives.SCALED_DOT: lambda _: Einsum(["bik", "bjk"] * 2, ["bij"]),
    "conv_general_dilated": _convolution,
    "gather": _gather,
    **dict.fromkeys(primitives.SCATTERS, _scatter),
}
