"""The producers that a `Linear` can take in, so that one kernel produces, casts and measures.

FP8 values must not pass between modules, where autodiff would round their gradients. So the fusion
happens under the matmul's own custom derivative.
"""

import abc
import functools
from dataclasses import dataclass, replace
from typing import Any

import jax

from fp8train.kernels import norm, swiglu
from fp8train.kernels.rounding import Cast
from fp8train.precision.casting import Casting
from fp8train.sharding.layout import Axes, constrain
from fp8train.sharding.manual import mesh_axes_of, per_shard


class Prologue(abc.ABC):
    """`gain` is the prologue's weight, if it has one. `axes` are those of its result."""

    @abc.abstractmethod
    def reference(self, x: jax.Array, gain: Any) -> jax.Array:
        """In plain, differentiable JAX."""

    def shape(self, x: jax.Array) -> tuple[int, ...]:
        """Of the result."""
        return x.shape

    @abc.abstractmethod
    def cast(self, x: jax.Array, gain: Any, casting: Casting) -> Cast:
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

    def cast(self, x: jax.Array, gain: jax.Array, casting: Casting) -> Cast:
        rows, kernels = (*casting.axes[:-1], None), norm.NormKernels(self.eps, casting.interpret)
        both = (kernels.cast, kernels.cast_both_ways)
        return replace(casting, axes=rows).run(both, x.shape, (x, rows), (gain, ()))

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

    def shape(self, x: jax.Array) -> tuple[int, ...]:
        return (*x.shape[:-2], x.shape[-1])

    def cast(self, x: jax.Array, gain: None, casting: Casting) -> Cast:
        both, halves = (swiglu.cast, swiglu.cast_both_ways), _halves(casting.axes)
        return casting.run(both, self.shape(x), (x, halves), interpret=casting.interpret)

    def backward(
        self, x: jax.Array, gain: None, g: jax.Array, axes: Axes, interpret: bool
    ) -> tuple[jax.Array, None]:
        (dx,) = per_shard(
            lambda x, g: (swiglu.backward_kernel(x, g, interpret),),
            [(x, _halves(axes)), (g, axes)],
            [(x.shape, _halves(axes))],
        )
        return dx, None


def _halves(axes: Axes) -> Axes:
    return (*axes[:-1], None, *axes[-1:])
