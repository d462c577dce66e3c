"""A floating-point tensor as the interpreter carries it, and the ways to change its scale."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from fp8train.numerics.observation import STATISTICS_SCOPE
from fp8train.scaled import exponents
from fp8train.scaled.exponents import ANY, Exponent, Rounding, shift, shift_far, widen

NormKind = Literal["l2", "max"]

# A mask near float32's limit must not set the scale of the numbers beside it, which would flush
# to zero. Wide data have the range to hold it under this exponent.
_WIDE_CAP = 64


@dataclass(frozen=True, eq=False)
class ScaledValue:
    """A tensor that stands for `data` * 2^`exponent`, with what is known of it while tracing."""

    data: jax.Array
    exponent: Exponent  # a scalar; or, for the outputs that a scan stacked, one a trip
    plain: bool = False  # made from constants and unscaled inputs alone, as a mask is
    squares: bool = False  # its terms cannot cancel, so a sum grows as N and not as √N
    saturating: bool = False  # came through a function such as tanh, so it may be all but zero

    def unscaled(self, widely: bool = True) -> jax.Array:
        """Return the numbers themselves: in a wide type, or else in the data's."""
        numbers = shift_far(self.data, self.exponent)
        return numbers if widely else numbers.astype(self.data.dtype)

    def at(self, exponent: Exponent) -> jax.Array:
        """Return the data under another exponent, in a wide type."""
        if exponent is self.exponent or exponents.is_any(self.exponent):
            return widen(self.data)
        return shift(self.data, self.exponent - exponent)

    def unified(self) -> "ScaledValue":
        """Return the same tensor under one exponent, if a scan gave it one for each trip."""
        if isinstance(self.exponent, int) or self.exponent.ndim == 0:
            return self
        exponent = _capped(self.exponent.max(initial=ANY), self.data.dtype)
        return replace(self, data=self.at(exponent).astype(self.data.dtype), exponent=exponent)


def map_values(function: Callable[[ScaledValue], Any], items: Sequence[Any]) -> list[Any]:
    """Apply `function` to each scaled value among `items`, and keep the others as they are."""
    return [function(x) if isinstance(x, ScaledValue) else x for x in items]


def is_float(x: Any) -> bool:
    return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.floating)


def is_narrow(dtype: DTypeLike) -> bool:
    """Whether the type has less range than float32. bfloat16 has as much."""
    return jnp.finfo(dtype).maxexp < 128


def common_exponent(values: Sequence[ScaledValue]) -> Exponent:
    """Return the exponent under which `values` are added, compared or joined: their largest.

    A plain value fits its type as it is, so it asks for no more than 0. That is what lets a
    mask of -65,504 stand beside float16 scores.
    """
    asked = (exponents.at_most(v.exponent, 0) if v.plain else v.exponent for v in values)
    distinct = {id(v.exponent) for v in values if not exponents.is_any(v.exponent)}
    exponent = exponents.largest(*asked)
    return exponent if len(distinct) < 2 else _capped(exponent, values[0].data.dtype)


def constant(number: Any, dtype: DTypeLike) -> ScaledValue:
    """Scale a literal so that its data are nearest to 1: a decay of 0.999 then moves no scale."""
    exact = float(np.asarray(number, dtype))
    if exact == 0 or not math.isfinite(exact):
        return ScaledValue(np.asarray(exact, dtype), ANY, plain=True)  # type: ignore[arg-type]
    exponent = exponents.of_number(abs(exact), "nearest")
    return ScaledValue(np.asarray(math.ldexp(exact, -exponent), dtype), exponent, plain=True)  # type: ignore[arg-type]


@jax.named_scope(STATISTICS_SCOPE)
def rescaled(
    value: ScaledValue, norm: NormKind, rounding: Rounding, target: int = 0
) -> ScaledValue:
    """Change the scale so that the data's root mean square or maximum is near 2^`target`."""
    data = widen(value.data)
    if exponents.is_any(value.exponent) or data.size == 0:
        return value
    finite = jax.lax.stop_gradient(jnp.where(jnp.isfinite(data), data, 0))
    size = jnp.abs(finite).max() if norm == "max" else jnp.sqrt(jnp.mean(finite * finite))
    change = exponents.of_array(size, rounding) - target
    exponent = _capped(value.exponent + change, value.data.dtype)
    # Squares can leave the range, so only a maximum of zero proves that the data are zero.
    exponent = jnp.where((size > 0) & jnp.isfinite(size), exponent, value.exponent)
    moved = value.at(exponent).astype(value.data.dtype)
    if norm == "max":
        exponent = jnp.where(size == 0, ANY, exponent)
    return ScaledValue(moved, exponent, plain=value.plain, squares=value.squares)


def measured(
    wide: jax.Array, dtype: DTypeLike, rounding: Rounding, exponent: Exponent = 0
) -> ScaledValue:
    """Convert `wide` * 2^`exponent` to data of `dtype`, with a scale that is measured from it."""
    by_max = rescaled(ScaledValue(widen(wide), exponent), "max", rounding)
    centred = rescaled(by_max, "l2", rounding)
    return ScaledValue(centred.data.astype(dtype), centred.exponent)


def _capped(exponent: Exponent, dtype: DTypeLike) -> Exponent:
    return exponent if is_narrow(dtype) else exponents.at_most(exponent, _WIDE_CAP)
