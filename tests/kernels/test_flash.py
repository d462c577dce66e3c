"""Our flash attention against NumPy: interpreted, under the race detector, and compiled."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fp8train.kernels import flash
from fp8train.tools.verify.hlo import instructions
from tests.kernels.common import DETECTOR, assert_no_race, compiled_for_h100, needs_layouts

einsum = functools.partial(np.einsum, optimize=True)


def in_float64(q, k, v, g, reach):
    """The result and the three gradients, from the whole matrix of scores."""
    q, k, v, g = map(np.float64, (q, k, v, g))
    batch, length, heads, dim = q.shape
    group = heads // k.shape[2]
    k, v = k.repeat(group, 2), v.repeat(group, 2)
    behind = np.arange(length)[:, None] - np.arange(length)
    visible = (behind >= 0) & (behind <= reach[:, None, :, None])
    weights = np.where(visible, np.exp(einsum("bqhd,bkhd->bhqk", q, k) / dim**0.5), 0)
    weights /= weights.sum(-1, keepdims=True)
    slopes = einsum("bqhd,bkhd->bhqk", g, v)
    dscores = weights * (slopes - (weights * slopes).sum(-1, keepdims=True)) / dim**0.5
    by_key = (einsum("bhqk,bqhd->bkhd", a, b) for a, b in ((dscores, q), (weights, g)))
    return (
        einsum("bhqk,bkhd->bqhd", weights, v),
        einsum("bhqk,bkhd->bqhd", dscores, k),
        *(x.reshape(batch, length, -1, group, dim).sum(3) for x in by_key),
    )


def both_passes(interpret):
    def passes(q, k, v, g, reach):
        mixed, pullback = jax.vjp(lambda *qkv: flash.attention(*qkv, reach, interpret), q, k, v)
        return mixed, *pullback(g)

    return jax.jit(passes)


def of_a_stripe(passes, stride, q, k, v, g, reach):
    """Pair a stripe's results with those of all queries, where the others get no gradient."""
    own, only = np.s_[:, stride - 1 :: stride], np.zeros_like(g)
    only[own] = g[own]
    mixed, dq, dk, dv = in_float64(q, k, v, only, reach)
    found = passes(q[own], k, v, g[own], reach[own])
    return zip(found, (mixed[own], dq[own], dk, dv), strict=True)


def random_arrays(rng, batch, length, dim, dtype):
    shapes = [(batch, length, heads, dim) for heads in (4, 2, 2, 4)]
    return [rng.normal(size=shape).astype(dtype) for shape in shapes]


def documents(rng, batch, length, mean):
    index = np.arange(length)
    starts = np.where(rng.random((batch, length)) < 1 / mean, index, 0)
    return np.int32(index - np.maximum.accumulate(starts, axis=1))


@pytest.mark.parametrize("dim", [24, 128])
def test_documents_windows_and_any_reach_at_all(dim):
    rng, passes = np.random.default_rng(0), both_passes(True)
    arrays = random_arrays(rng, 2, 300, dim, np.float32)
    reaches = [documents(rng, 2, 300, mean) for mean in (1, 3, 40, 150, 1e9)]
    reaches += [np.full((2, 300), window, np.int32) for window in (1, 63, 64, 127, 128, 129, 1000)]
    for reach in (*reaches, rng.integers(200, size=(2, 300), dtype=np.int32)):
        for got, want in zip(passes(*arrays, reach), in_float64(*arrays, reach), strict=True):
            np.testing.assert_allclose(got, want, atol=2e-5)


@pytest.mark.parametrize(("stride", "dim"), [(3, 128), (4, 24)])
def test_a_stripe_of_the_queries(stride, dim):
    rng, passes = np.random.default_rng(0), both_passes(True)
    arrays = random_arrays(rng, 1, 150 * stride, dim, np.float32)
    for mean, window in ((1e9, 1000), (100, 1000), (1e9, 130), (1e9, 0)):
        reach = np.minimum(documents(rng, 1, 150 * stride, mean), window)
        for got, want in of_a_stripe(passes, stride, *arrays, reach):
            np.testing.assert_allclose(got, want, atol=2e-5)


def test_tiles_that_are_masked_whole_are_never_read():
    """A NaN in a tile that is multiplied would spread, even under a weight of zero."""
    arrays = random_arrays(np.random.default_rng(0), 1, 512, 128, np.float32)
    for x in arrays:
        x[:, 256:384] = np.nan
    reach = np.int32(np.r_[:256, :128, :128])[None]
    for found in both_passes(True)(*arrays, reach):
        finite = np.isfinite(found).all(axis=(0, 2, 3))
        assert finite.tolist() == [n // 128 != 2 for n in range(512)]


@needs_layouts
@pytest.mark.parametrize(("dim", "stride"), [(64, 1), (128, 1), (128, 2)])
def test_the_gpus_own_copies_barriers_and_dots_are_right_and_have_no_race(dim, stride, monkeypatch):
    """The third tile of queries has a tile of keys with no mask, and the last skips two."""
    # Each block starts its registers' names and its clock anew, and so would race with the last.
    names = itertools.count(-100, -1)
    memory = "jax._src.pallas.mosaic_gpu.interpret.shared_memory.GPUSharedMemory"
    monkeypatch.setattr(f"{memory}.get_next_wgmma_accumulator_id", lambda *_: next(names))
    rng = np.random.default_rng(0)
    arrays = random_arrays(rng, 1, 512, dim, jnp.bfloat16)
    arrays, reach = (
        [x[:, :, : x.shape[2] // 2] for x in arrays],
        np.int32(np.r_[:384, 10:60, :78])[None],
    )
    for got, want in of_a_stripe(both_passes(DETECTOR), stride, *arrays, reach):
        assert np.linalg.norm(np.float64(got) - want) < 1e-2 * np.linalg.norm(want)
    assert_no_race()


@pytest.mark.slow
def test_odd_sizes_in_float16_compile_for_an_h100(cuda_extra):
    """`test_machine_code.py` compiles it at a real size."""
    arrays = random_arrays(np.random.default_rng(0), 2, 100, 40, np.float16)
    compiled = compiled_for_h100(both_passes(False), *arrays, np.zeros((2, 100), np.int32))
    assert {x.kernel for x in instructions(compiled.as_text()) if x.is_matmul} == set(flash.MATMULS)
