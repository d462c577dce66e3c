"""Measures one quantization's error, and the histogram of its exponents.

The result is a vector of an observation's size, and may be summed as an observation is. It holds
the histogram, the sums of the squared errors and of the squared values, and a one-hot tally of the
largest scaled magnitude over the format's largest value.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from fp8train.numerics.formats import Format
from fp8train.numerics.observation import OVERFLOW_SLACK, SIZE, amax_of

EXPONENTS = np.arange(-39, 9)
"""Bin e counts what lies in (2^(e-1), 2^e] times the format's largest value. The ends are open."""

_TALLY = len(EXPONENTS) + 2
_STEPS, _OCTAVES = 16, 48  # The tally has 16 bins to each power of two, from 2^-48 to 2^48.


class Diagnosis(NamedTuple):
    error: np.ndarray  # relative, in the L2 norm
    outrun: np.ndarray  # amax over the largest value that its scale holds; above 1 it is clipped
    histogram: np.ndarray  # of the elements that are not zero, over `EXPONENTS`


def diagnose(
    x: Float[Array, "*shape"],
    rounded: Float[Array, "*shape"],
    scale: Array,
    fmt: Format,
    *,
    scatter: bool,
) -> Float[Array, " size"]:
    """Measure how `scale` and `fmt` turned `x` into `rounded`. A CPU counts faster by `scatter`."""
    x = x.astype(jnp.float32)
    level = jnp.abs(x) * scale / (fmt.largest * OVERFLOW_SLACK)
    exponent = (lax.bitcast_convert_type(level, jnp.int32) >> 23 & 0xFF) - 126
    bins = jnp.where(x != 0, jnp.clip(exponent - EXPONENTS[0], 0, len(EXPONENTS) - 1), _TALLY)
    if scatter:
        counts = jnp.zeros(len(EXPONENTS), jnp.int32).at[bins].add(1, mode="drop")
    else:
        counts = jax.nn.one_hot(bins, len(EXPONENTS)).sum(range(x.ndim))
    squares = jnp.stack([jnp.square(x - rounded.astype(jnp.float32)).sum(), jnp.square(x).sum()])
    peak = jnp.ceil(jnp.clip(jnp.log2(amax_of(level)), -_OCTAVES, _OCTAVES) * _STEPS)
    tally = jnp.arange(SIZE - _TALLY, dtype="float32") == peak + _OCTAVES * _STEPS
    return jnp.concatenate([counts.astype(jnp.float32), squares, tally.astype(jnp.float32)])


def read(diagnoses: np.ndarray) -> Diagnosis:
    """Decode a result of `diagnose`, or a sum of them. An unseen or all-zero tensor gets NaN."""
    histogram, squares, tally = np.split(diagnoses, [len(EXPONENTS), _TALLY], axis=-1)
    highest = np.where(tally > 0, np.arange(tally.shape[-1]), 0).max(axis=-1)
    seen = histogram.any(axis=-1)
    with np.errstate(all="ignore"):
        error = np.sqrt(squares[..., 0] / squares[..., 1])
    outrun = 2.0 ** (highest / _STEPS - _OCTAVES)
    return Diagnosis(np.where(seen, error, np.nan), np.where(seen, outrun, np.nan), histogram)
