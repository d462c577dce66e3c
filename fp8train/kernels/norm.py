"""RMSNorm on one device: the reference, and kernels for both passes and for a fused cast."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from fp8train.kernels.cast import cast_rows, casting_kernel
from fp8train.kernels.kernel import Kernel
from fp8train.kernels.rows import RowGrid
from fp8train.kernels.tiles import TileSource, elementwise
from fp8train.numerics.formats import Format

# A thread block of the cast ends in reductions, and one of the backward pass writes a row of the
# weight's gradient. So they take more rows, but not so many that a card has too few blocks.
_BLOCK_ROWS, _CAST_BLOCK_ROWS, _BACKWARD_BLOCK_ROWS = 1, 8, 16


def reference(x: Array, weight: Array, eps: float, products: Any = "float32") -> Array:
    narrow = x.astype(products)
    mean = jnp.mean((narrow * narrow).astype(jnp.float32), axis=-1, keepdims=True)
    gain = jnp.expand_dims(weight, range(x.ndim - 1)).astype(products)
    return (narrow * lax.rsqrt(mean + eps).astype(products) * gain).astype(x.dtype)


@dataclass(frozen=True)
class NormKernels:
    """The norm's row kernels. They multiply in the type `products`, and sum in float32."""

    eps: float
    interpret: Any = False
    block_rows: int | None = None
    products: Any = "float32"

    def forward(self, x: Array, weight: Array) -> Array:
        rows = self._rows(x, _BLOCK_ROWS)

        def body(x_ref: Any, weight_ref: Any, out: Any) -> None:
            def visit(row: Array, _: None) -> None:
                tiles = self._normalized(rows, row, x_ref, weight_ref)
                for tile, y in zip(rows.tiles, tiles, strict=True):
                    out[row, tile] = y

            rows.fold(visit)

        result = ((rows.count, rows.padded), x.dtype)
        (y,) = rows.launch("norm", body, [rows.matrix(x), rows.pad(weight)], [result])
        return y[:, : rows.width].reshape(x.shape)

    def cast(self, x: Array, weight: Array, scale: Array | None, fmt: Format) -> Any:
        """Normalize, cast to FP8 and measure in one pass."""
        rows = self._rows(x, _CAST_BLOCK_ROWS)

        def produce(row: Array, *refs: Any) -> Iterator[Array]:
            return (y.astype(jnp.float32) for y in self._normalized(rows, row, *refs))

        return cast_rows("norm_cast", rows, produce, [rows.matrix(x), rows.pad(weight)], scale, fmt)

    def backward(
        self, x: Array, weight: Array, g: Array, residual: Array | None = None
    ) -> tuple[Array, Array]:
        """Return the gradients of `x` and, in float32, of `weight`.

        `residual` is the gradient that reaches `x` around the norm. It is added on the way.
        """
        rows, kind = self._rows(x, _BACKWARD_BLOCK_ROWS), self.products

        def body(x_ref: Any, weight_ref: Any, g_ref: Any, *refs: Any) -> None:
            *around, dx, dweight = refs

            def tiles(row: Array) -> Iterator[list[Array]]:
                for tile in rows.tiles:
                    places = ((x_ref, row, tile), (g_ref, row, tile), (weight_ref, tile))
                    yield [_as(rows.load(*place), kind) for place in places]

            def visit(row: Array, sums: list[Array]) -> list[Array]:
                # The row is read twice, the second time from cache: registers cannot hold it all.
                squares, overlap = 0.0, 0.0
                for x, g, weight in tiles(row):
                    squares += _sum(x * x)
                    overlap += _sum(x * g * weight)
                inverse = lax.rsqrt(squares / rows.width + self.eps)
                along = _as(overlap / rows.width * inverse * inverse, kind)
                inverse = _as(inverse, kind)
                sums = list(sums)
                for index, (x, g, weight) in enumerate(tiles(row)):
                    tile, through = rows.tiles[index], (g * weight - x * along) * inverse
                    for ref in around:
                        through += _as(rows.load(ref, row, tile), kind)
                    dx[row, tile] = _as(through, dx.dtype)
                    sums[index] += (x * inverse * g).astype(jnp.float32)
                return sums

            sums = rows.fold(visit, [rows.zeros(tile.size) for tile in rows.tiles])
            for tile, total in zip(rows.tiles, sums, strict=True):
                dweight[rows.frame.block_index(0), tile] = total

        results = [((rows.count, rows.padded), x.dtype), ((rows.blocks, rows.padded), "float32")]
        arrays = [rows.matrix(x), rows.pad(weight), rows.matrix(g)]
        arrays += [] if residual is None else [rows.matrix(residual)]
        dx, by_block = rows.launch("norm_gradient", body, arrays, results)
        return dx[:, : rows.width].reshape(x.shape), by_block[:, : rows.width].sum(0)

    def _rows(self, x: Array, block_rows: int) -> RowGrid:
        width = x.shape[-1]
        return RowGrid(x.size // width, width, self.block_rows or block_rows, self.interpret)

    def _normalized(
        self, rows: RowGrid, row: Array, x_ref: Any, weight_ref: Any
    ) -> Iterator[Array]:
        """Yield a row's tiles of the result, in the input's type."""
        xs = [_as(rows.load(x_ref, row, tile), self.products) for tile in rows.tiles]
        mean = sum(_sum(x * x) for x in xs) / rows.width
        inverse = _as(lax.rsqrt(mean + self.eps), self.products)
        for tile, x in zip(rows.tiles, xs, strict=True):
            yield _as(x * inverse * _as(rows.load(weight_ref, tile), self.products), x_ref.dtype)


def _tiled(x: Array, weight: Array, eps: float) -> TileSource:
    """Describe the norm to the cast. A tile holds no whole row, so XLA sums the squares first."""
    inverse = lax.rsqrt(jnp.square(x.astype(jnp.float32)).mean(axis=1) + eps)

    def produce(_: Any, tile: Array, inverse: Array, gain: Array) -> list[Array]:
        return [(tile.astype(jnp.float32) * inverse * gain).astype(x.dtype)]

    gains = [weight.astype(jnp.float32)]
    return elementwise("norm_cast", produce, x, by_row=[inverse], by_column=gains)


def _backward_reference(
    x: Array, weight: Array, g: Array, residual: Array, eps: float
) -> tuple[Array, Array]:
    wide = (x.astype(jnp.float32), weight.astype(jnp.float32))
    dx, dweight = jax.vjp(functools.partial(reference, eps=eps), *wide)[1](g.astype(jnp.float32))
    return (dx + residual.astype(jnp.float32)).astype(x.dtype), dweight


def _with_options(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arrays: Any, eps: float, interpret: Any, **others: Any) -> Any:
        return method(NormKernels(eps, interpret), *arrays, **others)

    return call


FORWARD = Kernel("norm", _with_options(NormKernels.forward), reference)
BACKWARD = Kernel("norm's gradient", _with_options(NormKernels.backward), _backward_reference)
CAST = casting_kernel("norm + cast", reference, _tiled, _with_options(NormKernels.cast))


def _sum(x: Array) -> Any:
    return x.astype(jnp.float32).sum()


def _as(x: Array, dtype: Any) -> Array:
    """Cast through float32, since Mosaic has no direct cast between the two 16-bit types."""
    return x if x.dtype == dtype else x.astype(jnp.float32).astype(dtype)
