"""`ScaledArray`, and the ways into and out of it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from fp8train.config.parse import convert
from fp8train.scaled import exponents
from fp8train.scaled.exponents import ANY, HIGHEST, LOWEST, Rounding, shift
from fp8train.scaled.value import ScaledValue, is_float, measured

SCALE_TYPES = ("float32", "bfloat16", "float8_e8m0fnu")


@jax.tree_util.register_pytree_with_keys_class
class ScaledArray:
    """A tensor that is held as `data` times `scale`, a power of two. It is a pytree of those two.

    Any other positive scale is rounded down, and the rest goes into the data. The lowest scale,
    2^-126, marks data that are all zero or infinite, and so fit any scale.

    >>> x = ScaledArray(jnp.float16([1.0, -2.5]), 2.0**-30)  # far below float16's range
    >>> x.dtype.name, (as_array(x, jnp.float32) * 2**30).tolist()
    ('float16', [1.0, -2.5])

    To map over the data and share the scale, give `jax.vmap` `in_axes=(ScaledArray(0, None),)`.
    """

    __slots__ = ("data", "scale")
    data: jax.Array
    scale: jax.Array

    def __init__(self, data: Any, scale: Any) -> None:
        if scale is None and (data is None or isinstance(data, int)):  # vmap's axes
            self.data, self.scale = data, scale  # type: ignore[assignment]
            return
        data = jnp.asarray(data)
        if not is_float(data):
            raise TypeError(f"a ScaledArray's data must be floating-point, not {data.dtype}.")
        checked = _checked(scale)
        exponent = exponents.of_array(checked)
        rest = shift(checked, -exponent).astype(exponents.widen(data).dtype)
        own_type = is_float(scale) and scale.dtype.name in SCALE_TYPES
        self.data = (exponents.widen(data) * rest).astype(data.dtype)
        self.scale = exponents.power_of_two(exponent).astype(scale.dtype if own_type else "float32")

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape

    @property
    def dtype(self) -> np.dtype:
        return self.data.dtype

    @property
    def ndim(self) -> int:
        return self.data.ndim

    @property
    def size(self) -> int:
        return self.data.size

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(to_value(self).unscaled(), dtype)

    def __repr__(self) -> str:
        return f"ScaledArray(data={self.data!r}, scale={self.scale!r})"

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], None]:
        return [(jax.tree_util.GetAttrKey(n), getattr(self, n)) for n in self.__slots__], None

    @classmethod
    def tree_unflatten(cls, _: None, leaves: Any) -> "ScaledArray":
        """Build one with no checks, since JAX also passes shapes, shardings and batched scales."""
        array = object.__new__(cls)
        array.data, array.scale = leaves
        return array


def is_scaled(x: Any) -> bool:
    return isinstance(x, ScaledArray)


def as_scaled(
    tree: Any,
    scale: ArrayLike | None = None,
    *,
    dtype: DTypeLike | None = None,
    rounding: Rounding = "down",
    scale_dtype: DTypeLike = "float32",
) -> Any:
    """Convert each floating-point array in `tree` to a `ScaledArray` of the same values.

    Args:
        scale: rounded to a power of two. By default each array's root mean square; a
            `ScaledArray` then keeps the scale that it has.
        dtype: the data's type, applied after scaling. By default each array's own.

    >>> x = as_scaled(jnp.float32([8.0, 24.0]), scale=4.0)
    >>> x.data.tolist(), float(x.scale)
    ([2.0, 6.0], 4.0)
    """
    check_settings(rounding, scale_dtype)
    given = None if scale is None else exponents.of_array(_checked(scale), rounding)

    def one(x: Any) -> Any:
        if isinstance(x, float | np.ndarray | np.floating) and is_float(np.asarray(x)):
            x = jnp.asarray(x)
        if not is_float(x):
            return x
        kind = dtype or x.dtype
        if given is None and not is_scaled(x):
            return from_value(measured(x, kind, rounding), scale_dtype)
        value = to_value(x) if is_scaled(x) else ScaledValue(x, 0)
        exponent = value.exponent if given is None else given
        return from_value(ScaledValue(value.at(exponent).astype(kind), exponent), scale_dtype)

    return jax.tree.map(one, tree, is_leaf=is_scaled)


def as_array(tree: Any, dtype: DTypeLike | None = None) -> Any:
    """Convert each `ScaledArray` in `tree` to the plain array of its values.

    They have the data's type, or `dtype`: ask for float32 where float16 cannot hold them.
    """

    def one(x: Any) -> Any:
        if is_scaled(x):
            return shift(x.data, exponents.of_array(x.scale)).astype(dtype or x.dtype)
        return x.astype(dtype) if dtype and is_float(x) else x

    return jax.tree.map(one, tree, is_leaf=is_scaled)


def to_value(x: ScaledArray) -> ScaledValue:
    exponent = exponents.of_array(x.scale)
    return ScaledValue(x.data, jnp.where(exponent <= LOWEST, ANY, exponent))


def from_value(value: ScaledValue, scale_dtype: DTypeLike) -> ScaledArray:
    """Convert to a `ScaledArray`. What its scale cannot hold of the exponent goes into the data."""
    value = value.unified()
    exponent = exponents.at_most(exponents.largest(value.exponent, LOWEST), HIGHEST)
    data = value.at(exponent).astype(value.data.dtype)
    scale = jnp.asarray(exponents.power_of_two(exponent)).astype(scale_dtype)
    return ScaledArray.tree_unflatten(None, (data, scale))


def check_settings(rounding: Rounding, scale_dtype: DTypeLike) -> None:
    convert(Rounding, rounding, "rounding")
    if jnp.dtype(scale_dtype).name not in SCALE_TYPES:
        raise ValueError(
            f"scale_dtype={jnp.dtype(scale_dtype).name} lacks float32's range, which the product "
            f"of two scales needs. Use one of {', '.join(SCALE_TYPES)}."
        )


def _checked(scale: Any) -> jax.Array:
    """Check a scale, and return it as float32. The value of a traced one cannot be checked."""
    if np.shape(scale) != ():
        raise ValueError(f"a scale must be a scalar, but this one has shape {np.shape(scale)}.")
    if not isinstance(scale, jax.core.Tracer) and not 2.0**LOWEST <= float(scale) <= 2.0**HIGHEST:
        raise ValueError(
            f"a scale must be positive and finite, from 2^{LOWEST} to 2^{HIGHEST}, not {scale}."
        )
    return jnp.asarray(scale, jnp.float32)
