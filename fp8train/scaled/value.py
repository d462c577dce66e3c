"""A floating-point tensor as the interpreter carries it, and the ways to change its scale."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from fp8train.numerics.observation import STATISTICS_SCOPE
from fp8train.scaled import exponents
from fp8train.scaled.exponents import ANY, Exponent, Rounding, shift, shift_far, widen

Norm = Literal["l2", "max"]

# A mask near float32's limit must not set the scale of the numbers beside it, which would flush
# to zero. Wide data have the range to hold it under this exponent.
_WIDE_CAP = 64


@dataclass(frozen=True, eq=False)
class Value:
    """`data` * 2^`exponent`. The flags are what is known of it while tracing."""

    data: jax.Array
    exponent: Exponent  # a scalar; or, for the outputs that a scan stacked, one for each turn
    plain: bool = False  # made from constants and unscaled inputs alone, as a mask is
    squares: bool = False  # its terms cannot cancel, so a sum grows as N and not as √N
    saturating: bool = False  # came through a function such as tanh, so it may be all but zero

    def unscaled(self) -> jax.Array:
        """The numbers themselves, in a wide type."""
        return shift_far(self.data, self.exponent)

    def at(self, exponent: Exponent) -> jax.Array:
        """The data under another exponent, in a wide type."""
        if exponent is self.exponent or exponents.is_any(self.exponent):
            return widen(self.data)
        return shift(self.data, self.exponent - exponent)

    def unified(self) -> "Value":
        """With one exponent for all of it."""
        if isinstance(self.exponent, int) or self.exponent.ndim == 0:
            return self
        exponent = _capped(self.exponent.max(initial=ANY), self.data.dtype)
        return replace(self, data=self.at(exponent).astype(self.data.dtype), exponent=exponent)


def is_float(x: Any) -> bool:
    return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.floating)


def is_narrow(dtype: DTypeLike) -> bool:
    """Whether the type has less range than float32. bfloat16 has as much."""
    return jnp.finfo(dtype).maxexp < 128


def common_exponent(values: Sequence[Value]) -> Exponent:
    """The exponent under which `values` are added, compared or joined: the largest of theirs.

    A plain value fits its type as it is, so it asks for no more than 0. That is what lets a
    mask of -65,504 stand beside float16 scores.
    """
    asked = (exponents.at_most(v.exponent, 0) if v.plain else v.exponent for v in values)
    distinct = {id(v.exponent) for v in values if not exponents.is_any(v.exponent)}
    exponent = exponents.largest(*asked)
    return exponent if len(distinct) < 2 else _capped(exponent, values[0].data.dtype)


def constant(number: Any, dtype: DTypeLike) -> Value:
    """A literal. Its data are the nearest to 1, so that a decay such as 0.999 moves no scale."""
    exact = float(np.asarray(number, dtype))
    if exact == 0 or not math.isfinite(exact):
        return Value(np.asarray(exact, dtype), ANY, plain=True)  # type: ignore[arg-type]
    exponent = exponents.of_number(abs(exact), "nearest")
    return Value(np.asarray(math.ldexp(exact, -exponent), dtype), exponent, plain=True)  # type: ignore[arg-type]


@jax.named_scope(STATISTICS_SCOPE)
def rescaled(value: Value, norm: Norm, rounding: Rounding, target: int = 0) -> Value:
    """The same numbers, with the data's root mean square or maximum near 2^`target`."""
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
    return Value(moved, exponent, plain=value.plain, squares=value.squares)


def measured(
    wide: jax.Array, dtype: DTypeLike, rounding: Rounding, exponent: Exponent = 0
) -> Value:
    """`wide` * 2^`exponent` as data of `dtype`, scaled by what they hold, however extreme."""
    by_max = rescaled(Value(widen(wide), exponent), "max", rounding)
    centred = rescaled(by_max, "l2", rounding)
    return Value(centred.data.astype(dtype), centred.exponent)


def _capped(exponent: Exponent, dtype: DTypeLike) -> Exponent:
    return exponent if is_narrow(dtype) else exponents.at_most(exponent, _WIDE_CAP)
