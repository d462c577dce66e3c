"""The frame of a kernel that works row by row.

A block is one warpgroup of 128 threads. It takes `block_rows` rows in turn, each in tiles that go
straight from global memory to registers.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from fp8train import compat
from fp8train.kernels.frames import THREADS, sigmoid
from fp8train.kernels.pace import Pace

_TILE = 8 * THREADS  # 16 bytes of bfloat16 a thread: the widest load


@dataclass(frozen=True)
class RowGrid:
    count: int
    width: int
    block_rows: int
    interpret: Any  # False to compile; True to interpret; or the settings of Mosaic's interpreter

    @property
    def padded(self) -> int:
        """Every thread must hold equally many elements."""
        return -(-self.width // THREADS) * THREADS

    @property
    def blocks(self) -> int:
        return -(-self.count // self.block_rows)

    @property
    def tiles(self) -> list[Any]:
        return [pl.ds(at, min(_TILE, self.padded - at)) for at in range(0, self.padded, _TILE)]

    @property
    def block(self) -> jax.Array:
        """Inside the kernel: this block's number."""
        return pl.program_id(0) if self.interpret is True else lax.axis_index("block")

    def pad(self, x: jax.Array) -> jax.Array:
        """Zeros after each row. Only a width that is no multiple of 128 pays for the copy."""
        return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, self.padded - self.width)])

    def load(self, ref: Any, *index: Any) -> jax.Array:
        """A tile. Left to itself, each type would pick another layout, and they could not meet."""
        if self.interpret:
            return ref[index]
        return compat.load_tile(ref.at[index], _layout(index[-1].size))

    def sigmoid(self, x: jax.Array) -> jax.Array:
        return sigmoid(x, None if self.interpret else _layout(x.size))

    def zeros(self, size: int) -> jax.Array:
        zeros = jnp.zeros(size, jnp.float32)
        return zeros if self.interpret else compat.mosaic_gpu().layout_cast(zeros, _layout(size))

    def each(self, visit: Callable[[jax.Array, Any], Any], totals: Any) -> Any:
        """Fold `visit` over this block's rows."""
        first = self.block * self.block_rows
        return lax.fori_loop(first, jnp.minimum(first + self.block_rows, self.count), visit, totals)

    def launch(
        self,
        body: Callable[..., None],
        results: Sequence[Any],
        *arrays: jax.Array,
        name: str,
        inner: tuple[float, ...] = (),
        cost: pl.CostEstimate | None = None,
    ) -> Any:
        """Run `body` on references to `arrays`, then to the `results`, given as (shape, dtype).

        `inner` has the average trips of any loop that it runs for each row.
        """
        trips = (self.count / self.blocks, *inner)
        with Pace(THREADS * self.blocks, self.count * self.padded, trips=trips).scope():
            return self._launch(body, results, arrays, name, cost)

    def _launch(self, body: Any, results: Any, arrays: Any, name: str, cost: Any) -> Any:
        varying = jax.typeof(arrays[0]).manual_axis_type  # for a caller inside shard_map
        types = [jax.ShapeDtypeStruct(*result, manual_axis_type=varying) for result in results]
        if self.interpret is True:
            # Mosaic's own interpreter has side effects, which remat and a mesh do not allow.
            how = {"grid": (self.blocks,), "cost_estimate": cost, "name": name}
            return pl.pallas_call(body, types, interpret=True, **how)(*arrays)
        plgpu = compat.mosaic_gpu()
        kernel = plgpu.kernel(
            body,
            out_type=types,
            grid=(self.blocks,),
            grid_names=("block",),
            kernel_name=name,
            interpret=self.interpret or None,
            compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
        )
        return kernel(*arrays)


def _layout(size: int) -> Any:
    vector = max(n for n in (1, 2, 4, 8) if size % (n * THREADS) == 0)
    return compat.mosaic_gpu().Layout.WG_STRIDED((size,), vec_size=vector)
