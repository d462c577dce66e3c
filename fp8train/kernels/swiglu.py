"""SwiGLU on one device: the reference, its gradient, and kernels for a fused cast and for that."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from fp8train.kernels.cast import cast_rows
from fp8train.kernels.rounding import Cast
from fp8train.kernels.rows import Rows
from fp8train.kernels.tiles import Inputs, cast_tiles
from fp8train.numerics.formats import Format

_BLOCK_ROWS = 4


@jax.custom_vjp
def reference(gate_up: Float[Array, "batch seq 2 mlp"]) -> Float[Array, "batch seq mlp"]:
    gate, up = jnp.unstack(gate_up.astype(jnp.float32), axis=2)
    return (jax.nn.silu(gate) * up).astype(gate_up.dtype)


def backward(gate_up: Array, g: Array) -> tuple[Array]:
    """Selects between the two halves, where autodiff concatenates them: slow on a CPU."""
    gate, up = jnp.split(gate_up.astype(jnp.float32), 2, axis=2)
    sigmoid = jax.nn.sigmoid(gate)
    is_gate = jnp.arange(2).reshape(1, 1, 2, 1) == 0
    slope = sigmoid * jnp.where(is_gate, up * (1 + gate * (1 - sigmoid)), gate)
    return ((g.astype(jnp.float32)[:, :, None] * slope).astype(gate_up.dtype),)


reference.defvjp(lambda gate_up: (reference(gate_up), gate_up), backward)


def cast(gate_up: jax.Array, scale: jax.Array, fmt: Format, interpret: Any) -> Cast:
    """SwiGLU, FP8 cast and amax in one pass."""
    *leading, _, width = gate_up.shape
    rows = Rows(gate_up.size // (2 * width), width, _BLOCK_ROWS, interpret)

    def produce(row: jax.Array, ref: Any) -> Iterator[jax.Array]:
        for tile in rows.tiles:
            gate, up = (rows.load(ref, row, half, tile).astype(jnp.float32) for half in (0, 1))
            yield _gated(gate_up.dtype, gate, up)

    halves = rows.pad(gate_up.reshape(rows.count, 2, width))
    return cast_rows(rows, produce, [halves], scale, fmt).like((*leading, width))


def cast_both_ways(gate_up: jax.Array, scale: jax.Array, fmt: Format, interpret: Any) -> Cast:
    """Of a matrix whose left half is the gate."""
    produce = functools.partial(_gated, gate_up.dtype)
    return cast_tiles(produce, Inputs(gate_up, parts=2), scale, fmt, interpret)


def backward_kernel(gate_up: jax.Array, g: jax.Array, interpret: Any) -> jax.Array:
    """One pass. XLA makes two of `backward`, with a float32 array between them."""
    width = g.shape[-1]
    rows = Rows(g.size // width, width, 1, interpret)

    def swiglu_backward(halves: Any, g_ref: Any, out: Any) -> None:
        def visit(row: jax.Array, _: None) -> None:
            for tile in rows.tiles:
                places = ((halves, row, 0, tile), (halves, row, 1, tile), (g_ref, row, tile))
                gate, up, g = (rows.load(*place).astype(jnp.float32) for place in places)
                sigmoid = 1 / (1 + jnp.exp(-gate))
                for half, slope in enumerate((up * (1 + gate * (1 - sigmoid)), gate)):
                    out[row, half, tile] = (g * (sigmoid * slope)).astype(out.dtype)

        rows.each(visit, None)

    arrays = (gate_up.reshape(rows.count, 2, width), g.reshape(rows.count, width))
    result = ((rows.count, 2, rows.padded), gate_up.dtype)
    (found,) = rows.launch(swiglu_backward, [result], *map(rows.pad, arrays))
    return found[..., :width].reshape(gate_up.shape)


def _gated(dtype: Any, gate: jax.Array, up: jax.Array) -> jax.Array:
    return (gate / (1 + jnp.exp(-gate)) * up).astype(dtype).astype(jnp.float32)
