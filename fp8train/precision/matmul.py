"""The scaled matmul under `Linear`: three dots, their casts and their shardings."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from fp8train.kernels.choice import Kernels
from fp8train.kernels.rounding import Cast
from fp8train.numerics.observation import Summary, observe
from fp8train.precision.casting import Casting
from fp8train.precision.lowering import Lowering
from fp8train.precision.recipe import FORMATS, Operand, Recipe, Role, ScaleState
from fp8train.sharding.layout import Axes, constrain
from fp8train.sharding.manual import mesh_axes_of, vary_alike

FORWARD, INPUT_GRAD, WEIGHT_GRAD = PASSES = ("forward", "input_grad", "weight_grad")

# Arrays are stored split along these axes, and gathered along them for a matmul.
_GATHERED = ("hidden", "sequence", "embed")


Prepared = tuple[Operand, Summary | None]
"""A tensor as an operand, with what the recipe measured of it."""


@dataclass(frozen=True)
class MatmulAxes:
    """The logical axes of a matmul's arrays as they are stored. Gradients share them."""

    input: Axes | None = None
    weight: Axes | None = None
    output: Axes | None = None

    def of(self, role: Role) -> Axes | None:
        return (self.input, self.weight, self.output)[role]


@dataclass(frozen=True)
class Matmul:
    """Everything static about one layer's matmuls."""

    recipe: Recipe
    lowering: Lowering
    probing: bool = True  # see `Recipe.quantize`; False once every scale is known to be set
    contracted: int = 1  # how many of the input's last axes meet the weight's first
    axes: MatmulAxes = MatmulAxes()
    wide_weight: bool = False  # the other two operands are rounded, but the dots run wide
    kernels: Kernels = Kernels.XLA
    training: bool = True  # whether a backward pass will follow

    def __call__(
        self,
        x: jax.Array,
        weight: jax.Array,
        state: ScaleState | None = None,
        probe: jax.Array | None = None,
        ready: Prepared | None = None,
    ) -> jax.Array:
        """`x @ weight`. The gradient of `probe` is this call's observations, a row per `Role`.

        `ready` is `weight` as an operand, if that has been made already.
        """
        x, weight, probe = vary_alike(x.astype(self.recipe.dtype), weight, probe)
        return _matmul(self, x, weight.astype(jnp.float32), state or {}, probe, ready)

    @property
    def interpret(self) -> bool:
        return self.kernels is Kernels.INTERPRETED

    def forward_only(self) -> "Matmul":
        return replace(self, training=False)

    def by_kernel(
        self, cast: Callable[[Casting], Cast], shape: tuple[int, ...], role: Role, state: ScaleState
    ) -> Prepared | None:
        """The operand that the kernel `cast` makes; or None, if its scale is not known ahead."""
        scale = self.recipe.known_scale(role, state)
        if scale is None or self.probing or self.kernels is Kernels.XLA:
            return None
        axes = self.axes.of(role)
        casting = Casting(scale, FORMATS[role], axes or (), self.interpret, self._lead(shape, role))
        values, amax, (overflows, underflows), transposed = cast(casting)
        holder = self.lowering.value or values.dtype
        values, transposed = jax.tree.map(lambda x: x.astype(holder), (values, transposed))
        size = jnp.float32(values.size)
        measured = Summary(amax, overflows, underflows, size, size * jnp.log2(scale))
        return Operand(constrain(values, axes), 1 / scale, transposed), measured

    def _lead(self, shape: tuple[int, ...], role: Role) -> int | None:
        """How many axes make up the tensor's rows; or None, if no kernel should transpose it.

        A tensor that must be gathered crosses the mesh one way only, and XLA transposes it after.
        """
        axes = self.axes.of(role)
        if axes is None or (role is Role.INPUT and not self.training):
            return None
        if mesh_axes_of(shape, axes) != mesh_axes_of(shape, _whole(axes)):
            return None
        token_axes = len(self.axes.input or ()) - self.contracted
        return self.contracted if role is Role.WEIGHT else token_axes

    def operand(self, x: jax.Array, role: Role, state: ScaleState) -> Prepared:
        """Quantize `x` where it is stored, so that what crosses the mesh is already narrow."""
        if prepared := self.by_kernel(lambda casting: casting.plain(x), x.shape, role, state):
            return prepared
        axes = self.axes.of(role)
        if self.lowering is Lowering.NATIVE and state:
            # Both the cast and the statistics read `x`. Left alone, XLA stores it in float32.
            x = lax.optimization_barrier(x)
        operand, measured = self.recipe.quantize(
            constrain(x, axes), role, state, lowering=self.lowering, probing=self.probing
        )
        if self.wide_weight and role is Role.WEIGHT:
            operand, none = Operand(x), jnp.zeros(())  # It keeps a scale, but is not logged.
            measured = measured and measured._replace(elements=none, log_scales=none)
        if self.wide_weight:
            operand = operand._replace(values=operand.values.astype(self.recipe.dtype))
        return operand._replace(values=constrain(operand.values, axes)), measured


_Residuals = tuple[Operand, Operand, ScaleState, list[Any]]


def forward(
    spec: Matmul, x: Prepared, weight: Prepared, state: ScaleState
) -> tuple[jax.Array, _Residuals]:
    axes, n = spec.axes, spec.contracted
    (xq, x_seen), (wq, w_seen) = x, weight
    y = _dot(
        spec.lowering,
        FORWARD,
        (_gather(xq, Role.INPUT, axes), range(xq.values.ndim - n, xq.values.ndim)),
        _by_rows(_gather(wq, Role.WEIGHT, axes), n),
        spec.recipe.dtype,
        axes.output,
    )
    # The operands are saved in their shards: saving a gathered weight would undo FSDP.
    # And each is saved only the way that the backward pass reads it.
    kept = xq if xq.transposed is None else xq._replace(values=None)  # type: ignore[arg-type]
    return y, (kept, wq._replace(transposed=None), state, [x_seen, w_seen])


def backward(
    spec: Matmul, residuals: _Residuals, g: jax.Array
) -> tuple[jax.Array, jax.Array, None, jax.Array | None, None]:
    """The gradients of the input, weight, state, probe and ready weight."""
    axes, n = spec.axes, spec.contracted
    xq, wq, state, seen = residuals
    gq, g_seen = spec.operand(g, Role.GRADIENT, state)
    xq, wq, gq = (_gather(q, role, axes) for q, role in zip((xq, wq, gq), Role, strict=True))
    rows = g.ndim - (wq.values.ndim - n)
    dx = _dot(
        spec.lowering,
        INPUT_GRAD,
        (gq, range(rows, g.ndim)),
        (wq, range(n, wq.values.ndim)),
        spec.recipe.dtype,
        axes.input,
    )
    dw = _dot(
        spec.lowering, WEIGHT_GRAD, _by_rows(xq, rows), _by_rows(gq, rows), jnp.float32, axes.weight
    )
    # All three observations leave here, because remat may run the forward pass twice.
    return dx, dw, None, None if g_seen is None else observe([*seen, g_seen]), None


def _from_arrays(
    spec: Matmul, x: jax.Array, weight: jax.Array, state: ScaleState, probe: Any, ready: Any
) -> tuple[jax.Array, _Residuals]:
    prepared = spec.operand(x, Role.INPUT, state)
    return forward(spec, prepared, ready or spec.operand(weight, Role.WEIGHT, state), state)


_matmul = jax.custom_vjp(
    lambda spec, *args: _from_arrays(spec.forward_only(), *args)[0], nondiff_argnums=(0,)
)
_matmul.defvjp(_from_arrays, backward)


def _gather(operand: Operand, role: Role, axes: MatmulAxes) -> Operand:
    stored = axes.of(role)
    if stored is None or operand.transposed is not None:
        return operand
    with jax.named_scope(f"gather_{role.name.lower()}"):
        return operand._replace(values=constrain(constrain(operand.values, stored), _whole(stored)))


def _whole(stored: Axes) -> Axes:
    return tuple(None if axis in _GATHERED else axis for axis in stored)


def _by_rows(operand: Operand, lead: int) -> tuple[Operand, range]:
    """For a dot over the first `lead` axes. An FP8 GEMM needs them last."""
    if operand.transposed is None:
        return operand, range(lead)
    rank = operand.transposed.ndim
    return Operand(operand.transposed, operand.unscale), range(rank - lead, rank)


def _dot(
    lowering: Lowering,
    name: str,
    left: tuple[Operand, range],
    right: tuple[Operand, range],
    dtype: DTypeLike,
    axes: Axes | None,
) -> jax.Array:
    """A dot on the operands as they are, scaled afterwards: the form that XLA runs in FP8."""
    (a, a_contracted), (b, b_contracted) = left, right
    # On FP8 operands DEFAULT is fast, lossy accumulation, which only the forward pass bears.
    # On float32 operands it is TF32.
    careful = a.values.dtype == jnp.float32 or (a.values.dtype.itemsize == 1 and name != FORWARD)
    with jax.named_scope(name):
        y = lax.dot_general(
            lowering.operand(a.values),
            lowering.operand(b.values),
            ((tuple(a_contracted), tuple(b_contracted)), ((), ())),
            precision=lax.Precision.HIGHEST if careful else lax.Precision.DEFAULT,
            preferred_element_type=jnp.float32 if lowering is Lowering.CPU else dtype,
        ).astype(dtype)
    y = constrain(y, axes)
    unscales = [operand.unscale for operand in (a, b) if operand.unscale is not None]
    return (y.astype(jnp.float32) * math.prod(unscales)).astype(dtype) if unscales else y
