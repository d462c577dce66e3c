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
from fp8train.kernels.choice import Kernels
from fp8train.parallel.layout import Axes, constrain
from fp8train.parallel.manual import mesh_axes_of, per_shard, shard_shape
from fp8train.precision.casting import Casting


class Prologue(abc.ABC):
    """An operation that produces a matmul's input, and can be fused with the cast of that input.

    `gain` is the prologue's weight, if it has one. `axes` are those of its result.
    """

    @abc.abstractmethod
    def reference(self, x: jax.Array, gain: Any) -> jax.Array:
        """Compute the result in plain, differentiable JAX."""

    def shape(self, x: jax.Array) -> tuple[int, ...]:
        """Return the shape of the result."""
        return x.shape

    @abc.abstractmethod
    def cast(self, x: jax.Array, gain: Any, casting: Casting) -> Any:
        """Compute the result, quantize it and measure it, all in one kernel."""

    def forward(self, x: jax.Array, gain: Any, axes: Axes, kernels: Kernels) -> jax.Array:
        """Compute the result with no cast fused in: under a wide recipe, or while calibrating."""
        return self.reference(x, gain)

    @abc.abstractmethod
    def backward(
        self, x: jax.Array, gain: Any, g: jax.Array, around: jax.Array, axes: Axes, kernels: Kernels
    ) -> tuple[jax.Array, Any]:
        """Return the gradients of `x` and `gain`, given the result's gradient `g`.

        `around` is a gradient that reaches `x` by another way, and is added.
        """


@dataclass(frozen=True)
class Norm(Prologue):
    """RMSNorm as a prologue.

    Its kernels need whole rows. A stream that is split by feature is normed in plain JAX, for which
    only each row's sum crosses the mesh.
    """

    eps: float

    def reference(self, x: jax.Array, gain: jax.Array) -> jax.Array:
        # The backward pass recomputes the float32 steps, so that only the narrow input is saved.
        normed = functools.partial(norm.reference, eps=self.eps)
        return jax.checkpoint(normed, prevent_cse=False)(x, gain)

    def cast(self, x: jax.Array, gain: jax.Array, casting: Casting) -> Any:
        if _is_split(x, casting.axes):
            return casting.plain(self.reference(x, gain))
        rows = (*casting.axes[:-1], None)
        return replace(casting, axes=rows).run(norm.CAST, (x, rows), (gain, ()), eps=self.eps)

    def forward(self, x: jax.Array, gain: jax.Array, axes: Axes, kernels: Kernels) -> jax.Array:
        if _is_split(x, axes):
            return self.reference(x, gain)
        rows = (*axes[:-1], None)

        def local(x: jax.Array, gain: jax.Array) -> tuple[jax.Array]:
            return (kernels.run(norm.FORWARD, _matrix(x), gain, eps=self.eps).reshape(x.shape),)

        return per_shard(local, [(x, rows), (gain, ())], [(x.shape, rows)])[0]

    def backward(
        self, x: jax.Array, gain: Any, g: jax.Array, around: jax.Array, axes: Axes, kernels: Kernels
    ) -> tuple[jax.Array, jax.Array]:
        if _is_split(x, axes):
            dx, dgain = norm.BACKWARD.reference(x, gain, constrain(g, axes), around, eps=self.eps)
            return constrain(dx, axes), dgain
        rows = (*axes[:-1], None)
        split = mesh_axes_of(x.shape, rows)

        def local(x: jax.Array, gain: jax.Array, *gradients: jax.Array) -> tuple[Any, ...]:
            arrays = (_matrix(x), gain, *map(_matrix, gradients))
            dx, dgain = kernels.run(norm.BACKWARD, *arrays, eps=self.eps)
            return dx.reshape(x.shape), jax.lax.psum(dgain, split)

        arguments = [(x, rows), (gain, ()), (g, rows), (around, rows)]
        dx, dgain = per_shard(local, arguments, [(x.shape, rows), (gain.shape, ())])
        return constrain(dx, axes), dgain


@dataclass(frozen=True)
class SwiGLU(Prologue):
    """SwiGLU as a prologue. Its input holds the gate and up halves along its last axis but one."""

    def reference(self, x: jax.Array, gain: None) -> jax.Array:
        return swiglu.reference(x)

    def shape(self, x: jax.Array) -> tuple[int, ...]:
        return (*x.shape[:-2], x.shape[-1])

    def cast(self, x: jax.Array, gain: None, casting: Casting) -> Any:
        return casting.run(swiglu.CAST, (x, _halves(casting.axes)))

    def backward(
        self, x: jax.Array, gain: None, g: jax.Array, around: Any, axes: Axes, kernels: Kernels
    ) -> tuple[jax.Array, None]:
        return self.gradient(x, g, axes, kernels) + around, None

    def gradient(self, x: jax.Array, g: jax.Array, axes: Axes, kernels: Kernels) -> jax.Array:
        """Return the gradient of `x`, in the type of `x`."""

        def local(x: jax.Array, g: jax.Array) -> tuple[jax.Array]:
            g = _matrix(g)
            return (kernels.run(swiglu.BACKWARD, x.reshape(len(g), -1), g).reshape(x.shape),)

        return per_shard(local, [(x, _halves(axes)), (g, axes)], [(x.shape, _halves(axes))])[0]


def _is_split(x: jax.Array, axes: Axes) -> bool:
    return shard_shape(x.shape, axes)[-1] < x.shape[-1]


def _matrix(x: jax.Array) -> jax.Array:
    return x.reshape(-1, x.shape[-1])


def _halves(axes: Axes) -> Axes:
    return (*axes[:-1], None, *axes[-1:])
