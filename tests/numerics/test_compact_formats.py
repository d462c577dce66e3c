"""The compact state's formats, against tables of their values that NumPy makes in float64."""

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from fp8train.numerics import compact
from fp8train.numerics.noise import noise_for

pytestmark = pytest.mark.usefixtures("strict")
RNG = np.random.default_rng(0)
WEIGHTS = (RNG.standard_normal(64) * np.exp(RNG.uniform(-20, 20, 64))).astype(np.float32)


def every_noise(bits, x):
    """Each of `x` in a row of its own, beside every value of so many bits of noise."""
    return np.broadcast_arrays(x[:, None], np.arange(2**bits, dtype=np.uint32)[None])


def table(dtype, bound):
    """Each code's value: 16 subnormals, and then 16 to each power of two."""
    count = np.iinfo(dtype).max + 1
    values = [
        m / 16 if e == 0 else (1 + m / 16) * 2.0 ** (e - 1) for e in range(16) for m in range(16)
    ]
    return np.array(values[:count]) / values[count - 16] * 2.0 ** (np.floor(np.log2(bound)) + 1)


def rounded(x, digits):
    """To so many binary digits. A tie goes away from zero."""
    mantissa, exponent = np.frexp(np.float64(x))
    return np.ldexp(
        np.sign(mantissa) * np.floor(np.abs(mantissa) * 2**digits + 0.5), exponent - digits
    )


def test_a_weight_is_its_nearest_bfloat16_and_eight_more_bits():
    high, low = compact.split(WEIGHTS, None)
    np.testing.assert_array_equal(compact.joined(high, low), rounded(WEIGHTS, 16))
    np.testing.assert_array_equal(np.float64(high), rounded(rounded(WEIGHTS, 16), 8))


def test_every_bfloat16_is_kept_as_it_is():
    x = np.arange(2**16, dtype=np.uint16).view(ml_dtypes.bfloat16)
    high, low = compact.split((x := x[np.isfinite(x.astype(np.float32))]).astype(np.float32), None)
    np.testing.assert_array_equal(np.asarray(high).view(np.uint16), x.view(np.uint16))
    assert not low.any()


def test_the_mean_of_a_weights_roundings_is_the_weight():
    found = np.float64(compact.joined(*compact.split(*every_noise(8, WEIGHTS))))
    np.testing.assert_array_equal(found.mean(1), WEIGHTS)
    found = np.float64(compact.to_bfloat16(*every_noise(16, WEIGHTS[:8])))
    np.testing.assert_array_equal(found.mean(1), WEIGHTS[:8])


def test_what_is_not_finite_stays_so():
    x = np.uint32([0x7FFFFFFF, 0xFFFFFFFF, 0x7F800000, 0xFF800000]).view(np.float32)
    np.testing.assert_array_equal(np.float32(compact.to_bfloat16(x, np.full(4, 0xFFFF, "u4"))), x)


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("bound", [3e-20, 0.7, 5e11])
def test_a_moment_goes_to_its_neighbours_in_the_table_with_no_bias(dtype, bound):
    values, bound = table(dtype, bound), np.float32(bound)
    codes = np.arange(len(values)).astype(dtype)
    np.testing.assert_array_equal(compact.decode(codes, bound), values)
    assert values[-1] > 1.93 * bound and values[1] <= bound * 2.0 ** (
        -9 if dtype == "int8" else -17
    )

    rng = np.random.default_rng(1)
    least = values[1] if dtype == "uint8" else values[1] / 8
    sizes = np.exp(rng.uniform(np.log(least), np.log(values[-1]), 200)).astype(np.float32)
    signs = np.float32(rng.choice([1, -1 if dtype == "int8" else 1], 200))
    nearest = values[np.abs(values - sizes[:, None]).argmin(1)]
    found = compact.decode(compact.encode(sizes * signs, bound, dtype, None), bound)
    np.testing.assert_array_equal(found, nearest * signs)

    x, noise = every_noise(compact.CODE_NOISE_BITS, sizes * signs)
    found = (
        np.float64(compact.decode(compact.encode(x, bound, dtype, noise), bound)) * signs[:, None]
    )
    above = np.searchsorted(values, sizes)
    assert ((found == values[above, None]) | (found == values[above - 1, None])).all()
    assert (np.abs(found.mean(1) - sizes) <= np.diff(values)[above - 1] * 2.0**-12).all()


def test_a_second_moment_saturates_and_never_becomes_zero():
    x, bound = np.float32([0, 1e-30, 1e30]), np.float32(1)
    assert compact.encode(x, bound, "uint8", np.zeros(3, "u4")).tolist() == [0, 1, 255]
    assert compact.decode(compact.encode(x[:1], x[0], "int8", None), x[0]).tolist() == [0]


def test_a_long_sum_in_bfloat16_keeps_what_rounding_to_nearest_would_drop():
    terms = np.random.default_rng(2).uniform(0, 2e-3, (200, 1024)).astype(ml_dtypes.bfloat16)
    total = np.ones(1024, ml_dtypes.bfloat16)
    assert (total + terms == 1).all()
    for term in terms:
        total = compact.add(total, term)
    assert np.float64(total).mean() == pytest.approx(1 + np.float64(terms).sum(0).mean(), abs=5e-3)


def test_the_noise_is_uniform_and_differs_by_step_and_by_name():
    draws = [noise_for(name, (256, 256), jnp.uint32(step)) for name in "ab" for step in (0, 1)]
    fields = [np.ravel(x) >> shift & 0xFF for x in draws for shift in (0, 12, 24)]
    fields.append(np.roll(fields[0], 1))
    assert all(np.abs(np.bincount(x) - 256).max() < 80 for x in fields)
    assert np.abs(np.corrcoef(fields) - np.eye(len(fields))).max() < 0.02
