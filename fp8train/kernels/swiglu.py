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
from fp8train.kernels.tiles import Elementwise, cast_tiles
from fp8train.numerics.formats import Format

_BLOCK_VALUES = 2**15  # A block of the cast ends in reductions, so it takes several rows.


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


def cast(gate_up: jax.Array, scale: jax.Array | None, fmt: Format, interpret: Any) -> Any:
    """SwiGLU, FP8 cast and amax in one pass. In each row, the gate comes first."""
    count, width = len(gate_up), gate_up[0].size // 2
    # A long row is cut into runs, whose loads then fit in the registers.
    run = next((n for n in (4096, 2048, 1024, 512) if width % n == 0), width)
    runs = width // run
    rows = RowGrid(count * runs, run, _BLOCK_VALUES // run or 1, interpret)

    def produce(row: jax.Array, ref: Any) -> Iterator[jax.Array]:
        row, own = lax.div(row, runs), lax.rem(row, runs)
        for tile in rows.tiles:
            gate, up = (rows.load(ref, row, half, own, tile) for half in (0, 1))
            yield _gated(rows, gate, up).astype(gate_up.dtype).astype(jnp.float32)

    halves = rows.pad(gate_up.reshape(count, 2, runs, run))
    found = cast_rows("swiglu_cast", rows, produce, [halves], scale, fmt)
    return found if scale is None else found._replace(values=found.values.reshape(count, width))


def cast_both_ways(gate_up: jax.Array, scale: jax.Array | None, fmt: Format, interpret: Any) -> Any:
    return cast_tiles(_tiles(gate_up), scale, fmt, interpret)


def _tiles(gate_up: jax.Array, *weights: jax.Array) -> Elementwise:
    """Of a matrix whose left half is the gate. Any `weights`, a column, multiply its rows."""

    def produce(
        frame: Frame, gate: jax.Array, up: jax.Array, *by_row: jax.Array
    ) -> list[jax.Array]:
        return [_weighed(_gated(frame, gate, up).astype(gate_up.dtype), by_row)]

    return Elementwise("swiglu_cast", produce, gate_up, parts=2, by_row=[x[:, 0] for x in weights])


def backward_kernel(gate_up: jax.Array, g: jax.Array, interpret: Any) -> jax.Array:
    """One pass. XLA makes two of `backward`, with a float32 array between them."""
    width = g.shape[-1]
    rows = RowGrid(g.size // width, width, 1, interpret)

    def swiglu_backward(halves: Any, g_ref: Any, out: Any) -> None:
        def visit(row: jax.Array, _: None) -> None:
            for tile in rows.tiles:
                places = ((halves, row, 0, tile), (halves, row, 1, tile), (g_ref, row, tile))
                found = _gradients(rows, *(rows.load(*place) for place in places))
                for half, gradient in enumerate(found):
                    out[row, half, tile] = gradient.astype(out.dtype)

        rows.each(visit, None)

    arrays = (gate_up.reshape(rows.count, 2, width), g.reshape(rows.count, width))
    result = ((rows.count, 2, rows.padded), gate_up.dtype)
    (found,) = rows.launch(
        swiglu_backward, [result], *map(rows.pad, arrays), name="swiglu_gradient"
    )
    return found[..., :width].reshape(gate_up.shape)


def cast_backward(
    gate_up: jax.Array, g: jax.Array, scale: jax.Array | None, fmt: Format, interpret: Any
) -> Any:
    """The gradient of the matrix `gate_up`, cast both ways. It never reaches memory in 16 bits."""
    return cast_tiles(_gradient_tiles(gate_up, g, square=False), scale, fmt, interpret)


def _gradient_tiles(
    gate_up: jax.Array, g: jax.Array, *weights: jax.Array, square: bool = True
) -> Elementwise:
    def produce(
        frame: Frame, gate: jax.Array, up: jax.Array, g: jax.Array, *by_row: jax.Array
    ) -> list[jax.Array]:
        return [x.astype(gate_up.dtype) for x in _gradients(frame, gate, up, _weighed(g, by_row))]

    by_row = [x[:, 0] for x in weights]
    name = "swiglu_gradient_cast"
    return Elementwise(name, produce, gate_up, 2, [g], by_row, results=2, square=square)


def _weighed(x: jax.Array, weights: tuple[jax.Array, ...]) -> jax.Array:
    return (x.astype(jnp.float32) * weights[0]).astype(x.dtype) if weights else x


def _gated(kernel: Frame | RowGrid, *halves: jax.Array) -> jax.Array:
    gate, up = (x.astype(jnp.float32) for x in halves)
    return gate * kernel.sigmoid(gate) * up


def _gradients(kernel: Frame | RowGrid, *arrays: jax.Array) -> list[jax.Array]:
    gate, up, g = (x.astype(jnp.float32) for x in arrays)
    sigmoid = kernel.sigmoid(gate)
    return [g * (sigmoid * slope) for slope in (up * (1 + gate * (1 - sigmoid)), gate)]


def _halves(gate_up: jax.Array) -> jax.Array:
    return gate_up.reshape(len(gate_up), 2, -1)


def _of_matrices(gate_up: jax.Array, *weights: jax.Array) -> jax.Array:
    return _weighed(reference(_halves(gate_up)[None])[0], weights)


def _backward_of_matrices(gate_up: jax.Array, g: jax.Array, *weights: jax.Array) -> jax.Array:
    g = _weighed(g, weights)
    return backward(_halves(gate_up)[None], g[None])[0].reshape(gate_up.shape)


CAST = casting_kernel("SwiGLU + cast", _of_matrices, cast, cast_both_ways, _tiles)
BACKWARD = Kernel("SwiGLU's gradient", backward_kernel, _backward_of_matrices)
BACKWARD_CAST = casting_kernel(
    "SwiGLU's gradient + cast", _backward_of_matrices, None, cast_backward, _gradient_tiles
)
