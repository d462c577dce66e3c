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
    found = Einsum([], []) if node.name in USER_RULES else _known_letters(node)
    return Einsum(_or_whole(found.inputs, node.inputs), _or_whole(found.outputs, node.outputs))


def _known_letters(node: Node) -> Einsum:
    """Return the letters of as many of the first operands and results as can be split."""
    name, params, inputs, outputs = node.name, node.params, node.inputs, node.outputs
    rank = len(inputs[0].shape) if inputs else 0
    every = list(range(rank))
    if name in _ALIGNED:
        aligned = [_aligned(x, outputs[0]) for x in inputs]
        # What is joined or padded from pieces of size 1 is whole, as they are.
        fed = {letter for letters in aligned for letter in letters}
        return Einsum(aligned, [[a if a in fed else None for a in _own(x)] for x in outputs])
    if name in primitives.SOURCES or name == "random_bits":
        return Einsum([], [_own(x) for x in outputs])
    if name == "broadcast_in_dim":
        places = zip(inputs[0].shape, params["broadcast_dimensions"], strict=True)
        kept = [at if size == outputs[0].shape[at] else None for size, at in places]
        return Einsum([kept], [_own(outputs[0])])
    if name == "transpose":
        return Einsum([every], [params["permutation"]])
    if name in ("squeeze", "unstack") or name in primitives.REDUCTIONS:
        gone = params.get("axes", params.get("dimensions", [params.get("axis")]))
        read = [axis if name.startswith("reduce") or axis not in gone else None for axis in every]
        kept = [axis for axis in every if axis not in gone]
        return Einsum([read if x.shape else [] for x in inputs], [kept] * len(outputs))
    if name == "stack":
        at = params["axis"]
        return Einsum([every] * len(inputs), [[*every[:at], "new", *every[at:]]])
    if name == primitives.SCALED_DOT:
        return Einsum(["bik", "bjk"] * 2, ["bij"])
    if name == "dot_general":
        return _dot(node)
    if name == "conv_general_dilated":
        return _convolution(node)
    if name == "gather":
        n = params["dimension_numbers"]
        batch = dict(zip(n.operand_batching_dims, n.start_indices_batching_dims, strict=True))
        found = _lookup(inputs[0], outputs[0], n.offset_dims, n.collapsed_slice_dims, batch)
        return Einsum(found[:2], found[2:])
    if name in primitives.SCATTERS:
        n = params["dimension_numbers"]
        batch = dict(zip(n.operand_batching_dims, n.scatter_indices_batching_dims, strict=True))
        found = _lookup(inputs[0], inputs[2], n.update_window_dims, n.inserted_window_dims, batch)
        return Einsum(found, found[:1])
    # The rest work along some axes, which must be whole, and leave the others alone.
    if name in primitives.CUMULATIVE or name in ("sort", "top_k"):
        along = [params.get("axis", params.get("dimension", -1)) % rank]
    elif name in ("dynamic_slice", "dynamic_update_slice"):
        arrays = [x for x in (*inputs, *outputs) if len(x.shape) == rank]
        along = [axis for axis in every if len({x.shape[axis] for x in arrays}) > 1]
    elif "window_dimensions" in params:  # pooling, and its gradient
        steps = zip(params["window_dimensions"], params["window_strides"], strict=True)
        along = [axis for axis, step in enumerate(steps) if step != (1, 1)]
    else:
        return Einsum([], [])
    others = [None if axis in along else axis for axis in every]
    return Einsum([others if x.shape else [] for x in inputs], [others] * len(outputs))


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
    table: Value, rows: Value, window: Sequence[int], collapsed: Sequence[int], paired: dict
) -> list[Letters]:
    """Return the letters of a gather's or a scatter's table, indices and picked rows.

    `paired` maps each batch axis of the table to that of the indices.
    """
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
    return [of_table, [*of_indices, None], of_rows]
