"""The producers that a `Linear` can take in, so that one kernel produces, casts and measures.

FP8 values must not pass between modules, where autodiff would round their gradients. So the fusion
happens under the matmul's own custom derivative.
"""

import abc
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax

from fp8train.kernels import norm, swiglu
from fp8train.kernels.cast import Cast, cast
from fp8train.numerics.formats import Format
from fp8train.sharding.layout import Axes, constrain
from fp8train.sharding.manual import mesh_axes_of, per_shard


class Prologue(abc.ABC):
    """`gain` is the prologue's weight, if it has one. `axes` are those of its result."""

    @abc.abstractmethod
    def reference(self, x: jax.Array, gain: Any) -> jax.Array:
        """In plain, differentiable JAX."""

    @abc.abstractmethod
    def cast(
        self, x: jax.Array, gain: Any, scale: jax.Array, fmt: Format, axes: Axes, interpret: bool
    ) -> Cast:
        """The result, quantized and measured by a kernel."""

    def forward(self, x: jax.Array, gain: Any, axes: Axes, interpret: bool) -> jax.Array:
        """The result, where no cast can be fused: under a wide recipe, or while calibrating."""
        return self.reference(x, gain)

    @abc.abstractmethod
    def backward(
        self, x: jax.Array, gain: Any, g: jax.Array, axes: Axes, interpret: bool
    ) -> tuple[jax.Array, Any]:
        """The gradients of `x` and `gain`."""


@dataclass(frozen=True)
class Norm(Prologue):
    """Its kernels need whole rows, so a residual stream that is split by feature is gathered."""

    eps: float

    def reference(self, x: jax.Array, gain: jax.Array) -> jax.Array:
        # The backward pass recomputes the float32 steps, so that only the narrow input is saved.
        return jax.checkpoint(functools.partial(norm.reference, eps=self.eps), prevent_cse=False)(
            x, gain
        )

    def cast(
        self,
        x: jax.Array,
        gain: jax.Array,
        scale: jax.Array,
        fmt: Format,
        axes: Axes,
        interpret: bool,
    ) -> Cast:
        rows, kernels = (*axes[:-1], None), norm.NormKernels(self.eps, interpret)
        local = functools.partial(kernels.cast, fmt=fmt)
        return _cast_each_shard(local, x.shape, rows, (x, rows), (gain, ()), (scale, ()))

    def forward(self, x: jax.Array, gain: jax.Array, axes: Axes, interpret: bool) -> jax.Array:
        rows, kernels = (*axes[:-1], None), norm.NormKernels(self.eps, interpret)
        (y,) = per_shard(
            lambda *args: (kernels.forward(*args),), [(x, rows), (gain, ())], [(x.shape, rows)]
        )
        return y

    def backward(
        self, x: jax.Array, gain: jax.Array, g: jax.Array, axes: Axes, interpret: bool
    ) -> tuple[jax.Array, jax.Array]:
        rows, kernels = (*axes[:-1], None), norm.NormKernels(self.eps, interpret)
        split = mesh_axes_of(x.shape, rows)

        def local(*arrays: jax.Array) -> tuple[jax.Array, jax.Array]:
            dx, dgain = kernels.backward(*arrays)
            return dx, jax.lax.psum(dgain, split)

        dx, dgain = per_shard(
            local, [(x, rows), (gain, ()), (g, rows)], [(x.shape, rows), (gain.shape, ())]
        )
        return constrain(dx, axes), dgain


@dataclass(frozen=True)
class SwiGLU(Prologue):
    def reference(self, x: jax.Array, gain: None) -> jax.Array:
        return swiglu.reference(x)

    def cast(
        self, x: jax.Array, gain: None, scale: jax.Array, fmt: Format, axes: Axes, interpret: bool
    ) -> Cast:
        local = functools.partial(swiglu.cast, fmt=fmt, interpret=interpret)
        shape, halves = (*x.shape[:-2], x.shape[-1]), (*axes[:-1], None, axes[-1])
        return _cast_each_shard(local, shape, axes, (x, halves), (scale, ()))

    def backward(
        self, x: jax.Array, gain: None, g: jax.Array, axes: Axes, interpret: bool
    ) -> tuple[jax.Array, None]:
        return swiglu.backward(x, g)[0], None  # XLA makes one pass of this by itself.


def plain_cast(x: jax.Array, scale: jax.Array, fmt: Format, axes: Axes, interpret: bool) -> Cast:
    """The kernel for a tensor that has no prologue."""
    local = functools.partial(cast, fmt=fmt, interpret=interpret)
    return _cast_each_shard(local, x.shape, axes, (x, axes), (scale, ()))


def _cast_each_shard(
    kernel: Callable[..., Cast],
    shape: tuple[int, ...],
    axes: Axes,
    *arguments: tuple[jax.Array, Axes],
) -> Cast:
    split = mesh_axes_of(shape, axes)

    def local(*arrays: jax.Array) -> Cast:
        values, amax, counts = kernel(*arrays)
        return values, jax.lax.pmax(amax, split), jax.lax.psum(counts, split)

    return per_shard(local, arguments, [(shape, axes), ((), ()), ((2,), ())])
