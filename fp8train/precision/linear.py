"""The one linear layer, in any recipe."""

import contextlib
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from fp8train.numerics import observation
from fp8train.parallel.explicit import explicit_sharding
from fp8train.precision.backend import Backend
from fp8train.precision.fused import Held, fused_matmul
from fp8train.precision.matmul import Matmul, MatmulAxes
from fp8train.precision.operand import Operand, Transposed
from fp8train.precision.prologue import Prologue
from fp8train.precision.recipe import Recipe, Role
from fp8train.precision.recipes.delayed import DelayedScaling
from fp8train.precision.weight import TrainedWeight, Weight

PROJECTED = "projected"
"""Names the result of a frozen layer, for a remat policy that saves it."""


class Scales(nnx.Variable):
    """A recipe's state. Not an `nnx.Param`, so no optimizer, clip or decay ever touches it."""


class Probe(nnx.Variable):
    """Zeros that the output does not depend on. Their "gradient" is the layer's observations."""


class Linear(nnx.Module):
    """`x @ kernel`, with all three matmuls of a training step in the recipe's precision.

    Train it with `fp8train.value_and_grad` and `fp8train.update_scales`. Until a scale is set,
    it comes from the tensor at hand. On a GPU with FP8 units the matmuls take float8 operands;
    elsewhere the same values are multiplied in a wider type.

    Args:
        in_features: the size of the input's last axis, or the sizes of its last axes.
        out_features: the same for the output.
        recipe: by default `DelayedScaling()`. By default the output has its `dtype`.
        dtype: the output's type. With no `recipe`, float32 also makes the default one's float32.
        param_dtype: the type in which the kernel and the bias are held.
        precision: accepted as by `nnx.Linear`, and not used: the recipe decides.
        preferred_element_type: the output's type, ahead of `dtype`.
        use_bias: whether to add a bias, which stays wide.
        kernel_init: called on the kernel as a matrix, inputs by outputs. It may come from
            `nnx.with_partitioning`, as may `bias_init`.
        bias_init: by default zeros.
        wide_weight: round only the input and the gradient to FP8. The matmuls then run wide.
        kernel_metadata, bias_metadata: go to each `nnx.Param`.
        axes, backend: logical axes and the `Backend`, for the trainer's own models.

    >>> layer = Linear(100, 30, rngs=nnx.Rngs(0))
    >>> y = layer(jnp.ones((8, 100)))
    >>> y.shape, y.dtype.name
    ((8, 30), 'bfloat16')
    """

    def __init__(
        self,
        in_features: int | Sequence[int],
        out_features: int | Sequence[int],
        *,
        rngs: nnx.Rngs,
        recipe: Recipe | None = None,
        use_bias: bool = False,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: Any = None,
        preferred_element_type: DTypeLike | None = None,
        kernel_init: nnx.Initializer = nnx.initializers.lecun_normal(),  # noqa: B008
        bias_init: nnx.Initializer = nnx.initializers.zeros,
        wide_weight: bool = False,
        kernel_metadata: Mapping[str, Any] | None = None,
        bias_metadata: Mapping[str, Any] | None = None,
        axes: MatmulAxes = MatmulAxes(),  # noqa: B008
        backend: Backend | None = None,
    ) -> None:
        self.in_shape, out_shape = _shape(in_features), _shape(out_features)
        self.in_features, self.out_features, self.use_bias = in_features, out_features, use_bias
        wide = dtype is not None and jnp.dtype(dtype) == jnp.float32
        self.recipe = recipe or DelayedScaling(dtype="float32" if wide else "bfloat16")
        asked = (preferred_element_type, dtype, self.recipe.dtype)
        self.dtype = jnp.dtype(next(x for x in asked if x is not None)).name
        self.param_dtype, self.precision = param_dtype, precision
        self.backend = backend or Backend.plain(jax.devices()[0])
        self.scope: str | None = None  # the named scope of a call, by which `verify` finds it
        self._rank = len(self.in_shape + out_shape)
        self.wide_weight = wide_weight
        self.axes = axes
        matrix = (math.prod(self.in_shape), math.prod(out_shape))
        kernel = kernel_init(rngs.params(), matrix, param_dtype)
        kernel = _reshaped(kernel, self.in_shape + out_shape)
        self.kernel: nnx.Variable = nnx.Param(kernel, axes=axes.weight, **kernel_metadata or {})
        bias = bias_init(rngs.params(), out_shape, param_dtype) if use_bias else None
        self.bias = nnx.data(nnx.Param(bias, **bias_metadata or {}) if use_bias else None)
        self.scales: nnx.Dict = nnx.Dict()
        self.probe: Probe | None = nnx.data(None)
        self._equip(self.recipe)

    def __call__(
        self,
        x: jax.Array,
        prologue: Prologue | None = None,
        gain: jax.Array | None = None,
        *,
        mask: jax.Array | None = None,
        out_sharding: Any = None,
    ) -> jax.Array:
        """Multiply `x` by the kernel, and add the bias.

        `mask` spans the input's first axes, and is False for padding. Those rows come out as zeros,
        and reach no scale, statistic or gradient. The trainer's models pass the input's producer as
        `prologue`, and its weight as `gain`.

        Under a mesh with explicit axes, `out_sharding` is the result's. By default that follows
        the rows of `x` and the columns of the kernel.
        """
        x = jnp.asarray(x)

        def call(layer: "Linear", x: jax.Array, gain: Any, mask: jax.Array | None) -> jax.Array:
            with jax.named_scope(self.scope) if self.scope else contextlib.nullcontext():
                # Each prologue turns a row of zeros into zeros.
                return blank(layer.project(blank(x, mask), prologue, gain, mask)[0], mask)

        kernel, lead = self.kernel.get_value(), len(self.in_shape)
        own = isinstance(kernel, Weight)  # The trainer's meshes have no explicit axes.
        if own or (sharding := explicit_sharding(x, kernel, lead, out_sharding)) is None:
            return call(self, x, gain, mask)
        # The compiler then places the casts and both gradients' matmuls, as under automatic axes.
        automatic = jax.sharding.auto_axes(
            call, axes=sharding.mesh.explicit_axes, out_sharding=sharding
        )
        return automatic(self, x, gain, mask)

    def project(
        self, x: jax.Array, prologue: Prologue | None, gain: Any, mask: jax.Array | None
    ) -> tuple[jax.Array, jax.Array]:
        """Return the layer's result, and `x`. The padding's rows and their gradients must be zeros.

        A residual connection that takes the returned `x` saves a pass backward.
        """
        if prologue and self.backend.kernels.fused:
            y, x = fused_matmul(self.matmul(), prologue, (x, gain), self.held(mask))
            return self.finish(self.weight.gained(y), mask), x
        inputs = prologue.reference(x, gain) if prologue else x
        return self.finish(self.multiply(inputs, mask), mask), x

    def multiply(self, x: jax.Array, mask: jax.Array | None) -> jax.Array:
        """Return `x @ kernel`, without the bias."""
        if x.shape[-len(self.in_shape) :] != self.in_shape:
            raise ValueError(f"the input's shape {x.shape} must end in {self.in_shape}.")
        return self.weight.gained(self.matmul()(x, *self.held(mask)))

    def finish(self, y: jax.Array, mask: jax.Array | None) -> jax.Array:
        """Add the bias to a product, and cast it to the output's type."""
        y = y if self.weight.trains else checkpoint_name(y, PROJECTED)
        if self.bias is not None:
            y = blank(y + jnp.broadcast_to(self.bias[...], y.shape).astype(y.dtype), mask)
        return y.astype(self.dtype)

    def matrix(self) -> jax.Array:
        """Return the kernel in float32, rounded as the forward pass takes it."""
        matmul = self.matmul()
        operand = matmul.weight_operand(self.weight, self.scale_state())[0].over_rows()
        if isinstance(operand.form, Transposed) and not operand.tiling:
            inputs = range(-matmul.contracted, 0)
            values = jnp.moveaxis(operand.values, inputs, range(len(inputs)))
            operand = Operand(values, operand.scale_inv)
        operand = operand.untiled(jnp.float32) if operand.tiling else operand
        return self.weight.gained(operand.restored())

    @property
    def weight(self) -> Weight:
        """The kernel, in the form in which it is held."""
        value = self.kernel.get_value()
        return value if isinstance(value, Weight) else TrainedWeight(value)

    @property
    def fusible(self) -> bool:
        """Whether a kernel may take the matmul's result, or make its gradient, as they are."""
        plain = self.bias is None and self.weight.trains and self.recipe.dtype == self.dtype
        return self.backend.kernels.fused and plain

    def matmul(self) -> Matmul:
        """Describe how this layer multiplies."""
        own = (self.backend, len(self.in_shape), self.axes, self.wide_weight)
        return Matmul(self.recipe, *own, **self._of_weight())

    def _of_weight(self) -> dict[str, Any]:
        """Return the fields of the matmul that follow from how the kernel is held."""
        weight = self.weight
        narrow = isinstance(weight, TrainedWeight) and weight.master.dtype == jnp.bfloat16
        dtype = "bfloat16" if narrow and not self.recipe.wraps_step else "float32"
        return {"frozen": not weight.trains, "master_dtype": dtype}

    def held(self, mask: jax.Array | None) -> Held:
        """Return the layer's arrays, with a probe that leaves the padding out of the counts."""
        probe = None if self.probe is None else self.probe.get_value()
        if probe is not None and mask is not None:
            shares = jnp.where(jnp.arange(len(Role)) == Role.WEIGHT, 1, mask.mean(dtype="float32"))
            probe *= observation.discount(shares)
        return Held(self.weight, self.scale_state(), probe)

    def scale_state(self) -> dict[str, jax.Array]:
        """Return the recipe's arrays. "scale" has the input's, weight's and gradient's."""
        return {name: variable[...] for name, variable in self.scales.items()}

    def set_site(self, scope: str, recipe: Recipe, stacked_with: Sequence[Recipe]) -> None:
        """Have the layer follow `recipe`, under a named `scope`.

        Layers that are stacked share their arrays, so it also gets those of the others' recipes.
        """
        self.scope, self.recipe = scope, recipe
        for other in stacked_with:
            self._equip(other)

    def _equip(self, recipe: Recipe) -> None:
        """Create the scales and the probe that `recipe` needs, unless the layer has them."""
        stack = self.kernel.shape[: self.kernel.ndim - self._rank]
        if not self.scales:
            blanks = {n: jnp.tile(x, stack + (1,) * x.ndim) for n, x in recipe.init().items()}
            self.scales = nnx.Dict({n: Scales(x) for n, x in blanks.items()})
        if recipe.fp8 and self.probe is None:
            self.probe = nnx.data(Probe(jnp.zeros((*stack, len(Role), observation.SIZE), "f4")))


def blank(x: jax.Array, mask: jax.Array | None) -> jax.Array:
    """Zero `x` where `mask`, which spans the first axes, is False."""
    return x if mask is None else jnp.where(jnp.expand_dims(mask, range(mask.ndim, x.ndim)), x, 0)


def _reshaped(value: Any, shape: tuple[int, ...]) -> Any:
    """Reshape what an initializer gave. Flax's wrappers give an array with its metadata."""
    if isinstance(value, nnx.VariableMetadata):
        return dataclasses.replace(value, raw_value=_reshaped(value.raw_value, shape))
    return value if value.shape == shape else value.reshape(shape)


def _shape(features: int | Sequence[int]) -> tuple[int, ...]:
    return tuple(features) if isinstance(features, Sequence) else (int(features),)
