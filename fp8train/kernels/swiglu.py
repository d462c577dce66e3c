"""SwiGLU on one device: the reference and its gradient, and a kernel that casts each of them."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from fp8train.kernels.cast import cast_rows, casting_kernel
from fp8train.kernels.frames import Frame
from fp8train.kernels.kernel import Kernel
from fp8train.kernels.rows import RowGrid
from fp8train.kernels.tiles import TileSource, elementwise
from fp8train.numerics.formats import Format

_BLOCK_VALUES = 2**15  # A thread block of the cast ends in reductions, so it takes many rows.


@jax.custom_vjp
def reference(gate_up: Float[Array, "batch seq 2 mlp"]) -> Float[Array, "batch seq mlp"]:
    gate, up = jnp.unstack(gate_up.astype(jnp.float32), axis=2)
    return (jax.nn.silu(gate) * up).astype(gate_up.dtype)


def _backward(gate_up: Array, g: Array) -> tuple[Array]:
    """Select between the two halves. Autodiff would concatenate them, which is slow on a CPU."""
    gate, up = jnp.split(gate_up.astype(jnp.float32), 2, axis=2)
    sigmoid = jax.nn.sigmoid(gate)
    is_gate = jnp.arange(2).reshape(1, 1, 2, 1) == 0
    slope = sigmoid * jnp.where(is_gate, up * (1 + gate * (1 - sigmoid)), gate)
    return ((g.astype(jnp.float32)[:, :, None] * slope).astype(gate_up.dtype),)


reference.defvjp(lambda gate_up: (reference(gate_up), gate_up), _backward)


def _cast_by_rows(gate_up: Array, scale: Array | None, fmt: Format, interpret: Any) -> Any:
    """Compute, cast and measure SwiGLU in one pass. In each row, the gate comes first."""
    count, width = len(gate_up), gate_up[0].size // 2
    # A long row is cut into runs, whose loads then fit in the registers.
    run = next((n for n in (4096, 2048, 1024, 512) if width % n == 0), width)
    runs = width // run
    rows = RowGrid(count * runs, run, _BLOCK_VALUES // run or 1, interpret)

    def produce(row: Array, ref: Any) -> Iterator[Array]:
        row, own = lax.div(row, runs), lax.rem(row, runs)
        for tile in rows.tiles:
            gate, up = (rows.load(ref, row, half, own, tile) for half in (0, 1))
            yield _gated(rows.frame, gate, up).astype(gate_up.dtype).astype(jnp.float32)

    halves = rows.pad(gate_up.reshape(count, 2, runs, run))
    found = cast_rows("swiglu_cast", rows, produce, [halves], scale, fmt)
    return found if scale is None else found._replace(values=found.values.reshape(count, width))


def _tiled(gate_up: Array, *weights: Array) -> TileSource:
    """Describe SwiGLU to the cast. `weights`, if given, is a column that multiplies the rows."""

    def produce(frame: Frame, gate: Array, up: Array, *by_row: Array) -> list[Array]:
        return [_weighted(_gated(frame, gate, up).astype(gate_up.dtype), by_row)]

    return elementwise("swiglu_cast", produce, gate_up, parts=2, by_row=[x[:, 0] for x in weights])


def _backward_by_rows(gate_up: Array, g: Array, interpret: Any) -> Array:
    """Compute the gradient in one pass. XLA makes two, with a float32 array between them."""
    width = g.shape[-1]
    rows = RowGrid(g.size // width, width, 1, interpret)

    def body(halves: Any, g_ref: Any, out: Any) -> None:
        def visit(row: Array, _: None) -> None:
            for tile in rows.tiles:
                places = ((halves, row, 0, tile), (halves, row, 1, tile), (g_ref, row, tile))
                found = _gradients(rows.frame, *(rows.load(*place) for place in places))
                for half, gradient in enumerate(found):
                    out[row, half, tile] = gradient.astype(out.dtype)

        rows.fold(visit)

    arrays = (gate_up.reshape(rows.count, 2, width), g.reshape(rows.count, width))
    result = ((rows.count, 2, rows.padded), gate_up.dtype)
    (found,) = rows.launch("swiglu_gradient", body, [rows.pad(x) for x in arrays], [result])
    return found[..., :width].reshape(gate_up.shape)


def _backward_tiled(gate_up: Array, g: Array, *weights: Array) -> TileSource:
    """Describe the gradient of `gate_up` to the cast. It never reaches memory in 16 bits."""

    def produce(frame: Frame, gate: Array, up: Array, g: Array, *by_row: Array) -> list[Array]:
        return [x.astype(gate_up.dtype) for x in _gradients(frame, gate, up, _weighted(g, by_row))]

    by_row = [x[:, 0] for x in weights]
    return elementwise("swiglu_gradient_cast", produce, gate_up, 2, [g], by_row, results=2)


def _weighted(x: Array, weights: tuple[Array, ...]) -> Array:
    return (x.astype(jnp.float32) * weights[0]).astype(x.dtype) if weights else x


def _gated(frame: Frame, *halves: Array) -> Array:
    gate, up = (x.astype(jnp.float32) for x in halves)
    return gate * frame.sigmoid(gate) * up


def _gradients(frame: Frame, *arrays: Array) -> list[Array]:
    gate, up, g = (x.astype(jnp.float32) for x in arrays)
    sigmoid = frame.sigmoid(gate)
    return [g * (sigmoid * slope) for slope in (up * (1 + gate * (1 - sigmoid)), gate)]


def _plain(gate_up: Array, *weights: Array) -> Array:
    return _weighted(reference(gate_up.reshape(len(gate_up), 2, -1)[None])[0], weights)


def _backward_plain(gate_up: Array, g: Array, *weights: Array) -> Array:
    g = _weighted(g, weights)
    return _backward(gate_up.reshape(len(g), 2, -1)[None], g[None])[0].reshape(gate_up.shape)


CAST = casting_kernel("SwiGLU + cast", _plain, _tiled, _cast_by_rows)
BACKWARD = Kernel("SwiGLU's gradient", _backward_by_rows, _backward_plain)
BACKWARD_CAST = casting_kernel("SwiGLU's gradient + cast", _backward_plain, _backward_tiled)
