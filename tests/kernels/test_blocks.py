"""The block-scaled casts and GEMMs against NumPy: interpreted, checked for races, and compiled."""

import functools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from fp8train import compat
from fp8train.kernels import block_cast, block_gemm, cast, combine, gemm_jobs, norm, rope, swiglu
from fp8train.kernels.choice import Call
from fp8train.kernels.trials.choosing import Judge
from fp8train.tools.verify.hlo import instructions
from tests.kernels.common import (
    DETECTOR,
    arrays,
    assert_no_race,
    compiled_for_h100,
    count_kernels,
    gated,
    h100,
    needs_layouts,
    normed,
    ropes_arrays,
    run,
    swiglus_gradient,
    unrotated,
)

E4M3 = ml_dtypes.float8_e4m3fn
S = jax.ShapeDtypeStruct


def quantized(x):
    """Along the last axis, in runs of 128: the values, and the scales as runs x rows."""
    runs = np.float64(x).reshape(len(x), -1, 128)
    amax = np.abs(runs).max(-1, keepdims=True)
    scales = 2.0 ** np.ceil(np.log2(np.where(amax > 0, amax, 448) / 448))
    return np.float32(runs / scales).astype(E4M3).reshape(x.shape), np.float32(scales[..., 0].T)


def restored(values, scales):
    return np.float64(values) * np.repeat(scales.T, 128, axis=1)


def casts(x, y):
    """Each kernel with its arrays, its options, and what it casts."""
    column, wide = np.abs(y[:, :1]) + 1, np.float64(x)
    values, scales = quantized(x)
    slopes = swiglus_gradient(wide, y, y[::-1] * column)
    rotations = ropes_arrays(x, y, 64)
    return {
        "cast": (cast.CAST.in_blocks, [x], {}, wide),
        "recast": (block_cast.RECAST, [values, scales.T], {}, restored(values, scales)),
        "norm": (norm.CAST.in_blocks, [x, y[0]], {"eps": 1e-5}, normed(wide, y[0])),
        "swiglu": (swiglu.CAST.in_blocks, [np.hstack([x, y]), column], {}, gated(wide, y) * column),
        "swiglu's gradient": (
            swiglu.BACKWARD_CAST.in_blocks,
            [np.hstack([x, y]), y[::-1], column],
            {},
            slopes,
        ),
        "rope's gradient": (
            rope.BACKWARD_CAST.in_blocks,
            rotations,
            {},
            unrotated(*map(np.float64, rotations)),
        ),
    }


CASTS = list(casts(*arrays((128, 128))))


def assert_cast(name, how, rows=256, width=256):
    x, y = arrays((rows, width))
    x[3] = 0
    kernel, given, options, source = casts(x, y)[name]
    found = run(kernel, how, *given, ways=block_cast.BOTH, **options)
    zeros = 0
    for got, matrix in zip(found.copies, (source, source.T), strict=True):
        values, scales = quantized(matrix)
        np.testing.assert_array_equal(got.scale_inv, scales)
        assert (got.values != values).mean() <= (0 if "cast" in name else 1e-4)  # of ties
        zeros += ((values == 0) & (matrix != 0)).sum()
    amax, overflows, underflows, exponents = found.seen
    np.testing.assert_allclose(amax, np.abs(source).reshape(rows // 128, -1).max(1), rtol=1e-5)
    assert not overflows.any() and underflows.sum() == pytest.approx(zeros, abs=2) and zeros
    assert exponents.sum() == -sum(np.log2(x.scale_inv).sum() for x in found.copies)


@pytest.mark.parametrize("name", CASTS)
@pytest.mark.parametrize("how", [True, None], ids=["kernel", "reference"])
def test_casts(name, how):
    assert_cast(name, how)


def test_a_cast_hides_no_infinity():
    x = np.ones((128, 128), np.float32)
    x[5, 7] = np.inf
    found = run(cast.CAST.in_blocks, True, x, ways=("rows",))
    assert np.isnan(np.float32(found.copies[0].values)).sum() == 1 and found.seen[0] == np.inf


def assert_gemms(how, ends, tiles, width, scaled):
    """Rows past the last group are NaN, and must reach no result."""
    rng, ends = np.random.default_rng(0), np.int32(ends)
    x, g = (
        rng.normal(size=(tiles * 128, n)) * 2.0 ** rng.integers(-3, 4, (tiles * 128, 1))
        for n in (512, width)
    )
    weights = rng.normal(size=(len(ends), width, 512)).astype(E4M3 if scaled else jnp.bfloat16)
    steps = np.float32(2.0 ** rng.integers(-3, 4, (len(ends), width // 128, 4))) if scaled else None
    pairs = [quantized(m) if scaled else (m.astype(jnp.bfloat16), None) for m in (x, x.T, g.T)]
    a, at, gt = (restored(*pair) if scaled else np.float64(pair[0]) for pair in pairs)
    b = np.float64(weights) * (steps.repeat(128, 1).repeat(128, 2) if scaled else 1)
    spans = list(map(slice, 128 * np.r_[0, ends], 128 * ends))
    y = np.zeros((len(x), width))
    for group, span in enumerate(spans):
        y[span] = a[span] @ b[group].T
    for values in (pairs[0][0].T, pairs[1][0], pairs[2][0]):
        values[:, 128 * ends[-1] :] = np.nan
    found = [
        run(block_gemm.PROJECT, how, *pairs[0], weights, steps, ends, dtype=jnp.float32),
        run(block_gemm.WEIGHT_GRADIENT, how, *pairs[1], *pairs[2], ends, dtype=jnp.float32),
    ]
    for got, want in zip(found, (y, np.stack([at[:, s] @ gt[:, s].T for s in spans])), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-5 * np.abs(want).max())


@pytest.mark.parametrize("how", [True, None], ids=["kernel", "reference"])
@pytest.mark.parametrize(
    ("ends", "tiles", "width", "scaled"),
    [
        ([19], 19, 512, True),
        ([0, 3, 3, 4], 6, 128, True),
        ([1, 1, 3], 4, 256, False),
        ([0, 0], 1, 128, True),
    ],
)
def test_gemms_with_empty_and_uneven_groups(how, ends, tiles, width, scaled):
    assert_gemms(how, ends, tiles, width, scaled)


@pytest.mark.parametrize("how", [True, None, DETECTOR], ids=["kernel", "reference", "detector"])
def test_the_sum_over_experts(how):
    rng = np.random.default_rng(0)
    y, index = (
        np.float32(rng.normal(size=(9, 200))),
        np.int32(rng.integers(14, size=(7, 3))).clip(max=9),
    )
    want = np.vstack([y, np.zeros(200)])[index].sum(1)
    np.testing.assert_allclose(run(combine.COMBINE, how, y, index), want, atol=1e-6)


@needs_layouts
@pytest.mark.parametrize("name", ["gemms", *CASTS])
def test_the_gpus_own_copies_and_barriers_are_right_and_have_no_race(name):
    if name == "gemms":
        assert_gemms(DETECTOR, [0, 4, 5], 6, 256, True)
    else:
        assert_cast(name, DETECTOR, rows=128, width=128 if "gradient" in name else 256)
    assert_no_race()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("experts", "rows", "inputs", "outputs", "dtype"),
    [(1, 8192, 4096, 28_672, E4M3), (8, 9088, 14_336, 4096, "bfloat16")],
)
def test_the_gemms_compile_for_an_h100_at_real_sizes(
    cuda_extra, experts, rows, inputs, outputs, dtype
):
    """`test_machine_code.py` compiles them for experts in FP8."""

    def operand(shape, scales):
        return S(shape, dtype), S(scales, "f4") if dtype is E4M3 else None

    def both(x, weights, xt, gt):
        how, ends = {"dtype": jnp.bfloat16, "interpret": False}, jnp.arange(experts)
        y = block_gemm.project(*x, *weights, ends, **how)
        return y, block_gemm.weight_gradient(*xt, *gt, ends, **how)

    compiled = compiled_for_h100(
        both,
        operand((rows, inputs), (inputs // 128, rows)),
        operand((experts, outputs, inputs), (experts, outputs // 128, inputs // 128)),
        *(operand((n, rows), (rows // 128, n)) for n in (inputs, outputs)),
    )
    flops = {x.kernel: x.flops for x in instructions(compiled.as_text()) if x.is_matmul}
    assert flops == dict.fromkeys(gemm_jobs.NAMES, 2 * rows * inputs * outputs)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["recast", "norm", "swiglu", "rope's gradient"])
def test_the_casts_compile_for_an_h100(cuda_extra, name):
    """`test_machine_code.py` compiles the other two."""
    kernel, given, options, _ = casts(*arrays((128, 256)).astype(jnp.bfloat16))[name]
    given = [np.float32(a) if a.size == 128 or a.ndim == 1 else a for a in given]
    ways = ("columns",) if name == "recast" else block_cast.BOTH
    fast = functools.partial(kernel.fast, ways=ways, interpret=False, **options)
    assert count_kernels(compiled_for_h100(fast, *given)) == 1


def test_the_sum_over_experts_compiles_for_an_h100(cuda_extra):
    fast = functools.partial(combine.COMBINE.fast, interpret=False)
    assert count_kernels(compiled_for_h100(fast, S((128, 384), "bfloat16"), S((9, 8), "i4"))) == 1


def test_compat_knows_whether_the_two_fp8_formats_mix(cuda_extra):
    a = jax.ShapeDtypeStruct((128, 128), jnp.float8_e5m2)
    b, ends = jax.ShapeDtypeStruct((1, 128, 128), E4M3), jax.ShapeDtypeStruct((1,), jnp.int32)
    call = Call(block_gemm.PROJECT, (a, None, b, None, ends), (("dtype", jnp.bfloat16),))
    failed = Judge(h100().devices.flat[0], runs=False).verdicts([call])[call.kernel.name].fault
    assert bool(failed) != compat.mosaic_mixes_fp8_formats()
