"""SwiGLU on one device: the reference, its gradient, and a kernel with a fused cast."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from fp8train.kernels.cast import Cast, cast_rows
from fp8train.kernels.rows import Rows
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
            yield (gate / (1 + jnp.exp(-gate)) * up).astype(gate_up.dtype).astype(jnp.float32)

    halves = rows.pad(gate_up.reshape(rows.count, 2, width))
    values, amax, counts = cast_rows(rows, produce, [halves], scale, fmt)
    return values.reshape(*leading, width), amax, counts
