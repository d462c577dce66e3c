"""The cost of a Pallas kernel: its body's arithmetic over its grid, and its blocks' traffic."""

import collections
import math
from collections.abc import Iterator, Mapping
from typing import Any

from jax.extend import core

from fp8train.costs.graph import Node, Work
from fp8train.costs.primitives import CALLS, KERNELS
from fp8train.costs.rules import work_of

_SCOPES = CALLS | {"run_scoped"}
_BOOKKEEPING = (
    "program_id",
    "num_programs",
    "layout_cast",
    "multiple_of",
    "broadcast_to",
    "optimization_barrier",
)


def kernel_work(node: Node) -> list[Work]:
    """Return the FLOPs and the memory traffic of a Pallas kernel.

    The kernel's own `cost_estimate`, if it has one, is believed over its body.
    """
    largest = max(node.outputs, key=lambda value: value.size, default=None)
    flops: dict[tuple[str, str], float] = collections.defaultdict(int)
    uncosted: frozenset[str] = frozenset()
    for work, runs in _launch(node.name, node.params, 1, largest.shape if largest else ()):
        flops[work.dtype, work.unit] += work.flops * runs
        uncosted |= work.uncosted
    traffic = _block_traffic(node.params["grid_mapping"]) if node.name == "pallas_call" else None
    if estimate := node.params.get("cost_estimate"):
        busiest = max(flops, key=flops.__getitem__, default=("float32", "vector"))
        total = estimate.flops + estimate.transcendentals
        return [Work(total, *busiest, hbm_bytes=estimate.bytes_accessed or traffic)]
    counted = (Work(count, *kind) for kind, count in flops.items() if count)
    return [Work(hbm_bytes=traffic, uncosted=uncosted), *counted]


_Runs = Iterator[tuple[Work, float]]


def _launch(name: str, params: Mapping[str, Any], runs: float, result: tuple[int, ...]) -> _Runs:
    meshes = params.get("meshes") or [params.get("mesh")]
    for mesh, body in zip(meshes, core.jaxprs_in_params(params), strict=False):
        if name == "pallas_call":
            grid = params["grid_mapping"].grid
        else:
            grid = mesh.shape.values() if mesh else ()
        if not all(isinstance(size, int) for size in grid):
            yield Work(uncosted=frozenset([f"{name} on a dynamic grid"])), 1
        yield from _body(body, runs * math.prod(_static(grid)), result)


def _body(jaxpr: Any, runs: float, result: tuple[int, ...]) -> _Runs:
    for eqn in jaxpr.eqns:
        name, params = eqn.primitive.name, eqn.params
        inputs, outputs = [x.aval for x in eqn.invars], [x.aval for x in eqn.outvars]
        if name in KERNELS:
            yield from _launch(name, params, runs, result)
        elif name in _SCOPES or name == "scan":
            for inner in core.jaxprs_in_params(params):
                yield from _body(inner, runs * params.get("length", 1), result)
        elif name == "cond":
            branches = [list(_body(x, runs, result)) for x in core.jaxprs_in_params(params)]
            yield from max(branches, key=lambda found: sum(w.flops * n for w, n in found))
        elif name == "while":
            yield from _rows_loop(params["body_jaxpr"].jaxpr, runs, result)
        elif name in ("wgmma", "wgmma_ref", "tcgen05_mma"):
            total, left = inputs[:2]
            yield Work(2 * math.prod(total.shape) * left.shape[-1], left.dtype.name, "matmul"), runs
        elif outputs and name not in _BOOKKEEPING and not any(map(_is_reference, inputs)):
            # Whatever touches a reference moves data, which the kernel's traffic covers.
            yield from ((work, runs) for work in work_of(name, inputs, outputs, params))


def _rows_loop(body: Any, runs: float, result: tuple[int, ...]) -> _Runs:
    """Yield the work of a loop with computed bounds.

    Over the whole grid, it is taken to run until the result is written.
    """
    stores = (eqn.invars for eqn in body.eqns if eqn.primitive.name == "swap")
    # Under `vmap`, a reference may lack the result's first axes.
    sizes = ((ref.aval.shape, value.aval.size) for ref, value, *_ in stores)
    stored = sum(size for shape, size in sizes if shape == result[-len(shape) :])
    if not stored:
        yield Work(uncosted=frozenset(["while"])), 1
    yield from _body(body, math.prod(result) / stored if stored else runs, result)


def _block_traffic(mapping: Any) -> int:
    """Return the bytes that a `pallas_call`'s blocks move over its whole grid.

    A block is fetched again whenever its index changes, as the grid's last axis runs fastest.
    """
    grid, total = _static(mapping.grid), 0
    for block in mapping.block_mappings:
        index = block.index_map_jaxpr.jaxpr
        read = {id(x) for x in (*index.outvars, *(x for eqn in index.eqns for x in eqn.invars))}
        moving = [axis for axis, var in enumerate(index.invars[: len(grid)]) if id(var) in read]
        fetches = math.prod(grid[: max(moving, default=-1) + 1])
        total += fetches * math.prod(block.block_aval.shape) * block.block_aval.dtype.itemsize
    return total


def _static(grid: Any) -> list[int]:
    return [size if isinstance(size, int) else 1 for size in grid]


def _is_reference(aval: Any) -> bool:
    return hasattr(aval, "inner_aval")
