import functools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fp8train.numerics.formats import E4M3, E5M2
from fp8train.numerics.observation import measure, observe, summarize
from fp8train.numerics.quantize import quantize, scale_for
from tests import reference

pytestmark = pytest.mark.usefixtures("strict")
each_format = pytest.mark.parametrize(
    ("fmt", "dtype"), [(E4M3, reference.E4M3), (E5M2, reference.E5M2)]
)
each_holder = pytest.mark.parametrize("holder", [None, "bfloat16", "float32"])
# As optimized as in a real run: an optimizer is what would break exact rounding.
jitted = jax.jit(
    quantize, static_argnums=(2, 3), compiler_options={"xla_backend_optimization_level": 3}
)
jitted_measure = jax.jit(measure, static_argnames=("fmt", "jointly"))


@functools.cache
def hard_values():
    """Every finite bfloat16, which holds each tie of both formats, and its float32 neighbours."""
    grid = np.arange(2**16, dtype=np.uint16).view(ml_dtypes.bfloat16).astype(np.float32)
    grid = grid[np.isfinite(grid)]
    return np.concatenate([grid, np.nextafter(grid, np.inf), np.nextafter(grid, -np.inf)])


@each_format
@each_holder
@pytest.mark.parametrize("scale", [1.0, 0.37, 1234.5, 2.0**-20, 2.0**40])
def test_bit_equal_to_ml_dtypes(fmt, dtype, holder, scale):
    x = hard_values()
    got = np.asarray(jitted(x, jnp.float32(scale), fmt, holder))
    want = reference.quantized(x, scale, dtype).astype(got.dtype)
    assert got.dtype == np.dtype(holder or dtype)
    assert got.tobytes() == want.tobytes()


@each_format
@each_holder
def test_clipping_hides_no_infinity_and_no_nan(fmt, dtype, holder):
    x = np.resize(np.float32([np.inf, -np.inf, np.nan, 3e38]), hard_values().shape)  # one compile
    got = np.asarray(jitted(x, jnp.float32(8), fmt, holder))[:4].astype(np.float32)
    np.testing.assert_array_equal(got, [np.nan, np.nan, np.nan, reference.largest(dtype)])


@pytest.mark.parametrize("amax", [0.0, 1e-45, 1e-38, 3e38, np.inf])
def test_a_scale_and_its_reciprocal_are_always_usable(amax):
    scale = scale_for(jnp.float32(amax), E5M2.largest, 0)
    assert 0 < scale < np.inf
    assert 0 < 1 / scale < np.inf


@each_format
@pytest.mark.parametrize("jointly", [False, True])
@given(seed=st.integers(0, 2**32), exponent=st.integers(-24, 24))
def test_counts_are_those_of_the_cast(fmt, dtype, jointly, seed, exponent):
    rng = np.random.default_rng(seed)
    x = np.float32(rng.normal(size=(8, 32)) * 2.0 ** rng.integers(-12, 12, (8, 32)))
    x[0] = 0
    scale = np.float32(2.0**exponent)
    got = jitted_measure(x, scale, fmt, jointly=jointly)
    lost = (x != 0) & (reference.quantized(x, scale, dtype) == 0)
    clipped = np.abs(x) * scale > reference.largest(dtype)
    assert tuple(jax.device_get(got[:4])) == (np.abs(x).max(), clipped.sum(), lost.sum(), x.size)


@jax.jit
def observation_of(x):
    return observe([measure(x, jnp.float32(1), E4M3)])[0]


@given(st.lists(st.floats(2.0**-120, 2.0**120, width=32), min_size=1, max_size=5))
def test_a_sum_of_observations_keeps_the_largest_amax(amaxes):
    summary = jax.jit(summarize)(sum(observation_of(jnp.float32([-a, 0])) for a in amaxes))
    assert summary.amax == reference.binned(max(amaxes))
    assert summary.elements == 2 * len(amaxes)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_tensor_that_is_not_finite_has_an_infinite_amax(bad):
    assert summarize(observation_of(jnp.float32([1, bad]))).amax == np.inf
