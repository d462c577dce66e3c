"""Each cast gives its reference's bits, whatever the values; and the sample of its statistics."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fp8train.kernels import block_cast, cast, swiglu
from fp8train.kernels.tiles import TileSample
from fp8train.numerics.formats import E4M3, E5M2
from tests import reference
from tests.kernels.common import run


def every_bfloat16():
    """All 65,536, in a random order. XLA flushes the subnormal ones on a CPU, so they are zeros."""
    bits = np.random.default_rng(0).permutation(2**16).astype(np.uint16)
    return np.where(bits & 0x7F80, bits, bits & 0x8000).view(jnp.bfloat16).reshape(256, 256)


def bits(x):
    """With one pattern for every NaN."""
    x = np.asarray(x)
    return np.where(np.isnan(np.float32(x)), 0x7F, x.view(f"u{x.itemsize}"))


def assert_as_its_reference(kernel, *arrays, **options):
    got, want = (run(kernel, how, *arrays, **options) for how in (True, None))
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        np.testing.assert_array_equal(bits(a), bits(b))
    return got


@pytest.mark.parametrize("both_ways", [False, True])
@pytest.mark.parametrize(("fmt", "scale"), [(E4M3, 3.7), (E5M2, 2.0**70)])
def test_every_bfloat16_under_one_scale(both_ways, fmt, scale):
    x, scale = every_bfloat16(), np.float32(scale)
    found = assert_as_its_reference(cast.CAST, x, scale, fmt=fmt, both_ways=both_ways)
    wide = np.float32(x)
    with np.errstate(all="ignore"):
        scaled = np.where(np.isfinite(wide), (wide * scale).clip(-fmt.largest, fmt.largest), np.nan)
    np.testing.assert_array_equal(bits(found.values), bits(scaled.astype(fmt.dtype)))
    assert found.amax == np.inf


def test_every_bfloat16_in_blocks():
    x = every_bfloat16()
    found = assert_as_its_reference(cast.CAST.in_blocks, x, ways=block_cast.BOTH)
    assert (np.isnan(np.float32(found.copies[0].values)) == ~np.isfinite(np.float32(x))).all()


def test_swiglu_of_every_bfloat16():
    gate = every_bfloat16()
    up = np.random.default_rng(1).normal(size=gate.shape).astype(gate.dtype)
    halves = np.hstack([gate, up])
    assert_as_its_reference(swiglu.CAST, halves, np.float32(5), fmt=E4M3, both_ways=True)
    assert_as_its_reference(swiglu.BACKWARD_CAST.in_blocks, halves, up[::-1], ways=("rows",))


def test_no_overflow_goes_unseen_in_a_tile_outside_the_sample(monkeypatch):
    monkeypatch.setattr("fp8train.kernels.tiles._FEWEST_TILES", 2)
    rng = np.random.default_rng(0)
    x = np.float32(rng.normal(size=(256, 256)) * 2.0 ** rng.integers(-14, 1, (256, 256)))
    assert TileSample((2, 2)).stride == 2  # So the second tile is not in it.
    fast = jax.jit(lambda *own: cast.CAST.fast(*own, fmt=E4M3, both_ways=True, interpret=True))
    for bad in (3000, np.nan, -np.inf):
        x[5:8, 130] = bad
        amax, (overflows, underflows) = jax.device_get(fast(x, np.float32(1))[1:3])
        assert amax == (3000 if bad == 3000 else np.inf) and overflows == 3
        lost = (reference.quantized(np.nan_to_num(x, nan=1), 1, reference.E4M3) == 0).sum()
        assert underflows != lost and underflows == pytest.approx(lost, rel=0.03)


@pytest.mark.parametrize("grid", [(1, 1), (8, 8), (64, 32), (1151, 6), (3, 448), (512, 1)])
def test_every_row_of_tiles_is_sampled_and_weighs_the_same(grid):
    sample = TileSample(grid)
    counted = np.indices(grid).sum(0) % sample.stride == 0
    statistics = np.float32([0, 0, 7])[:, None, None] * counted
    np.testing.assert_allclose(jax.jit(sample.by_row)(statistics)[2], 7 * grid[1], rtol=1e-6)
    assert counted.any(0).all() and counted.sum() >= min(counted.size, 64)
