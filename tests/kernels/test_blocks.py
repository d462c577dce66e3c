"""The block-scaled casts and GEMMs against NumPy: interpreted, checked for races, and compiled."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax._src.pallas.mosaic_gpu.interpret.gpu_callbacks import get_races
from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams

from fp8train import compat
from fp8train.kernels import block_cast, block_gemm, cast, combine, norm, rope, swiglu
from fp8train.kernels.choice import Call
from fp8train.kernels.trials.choosing import Judge
from fp8train.runs.settings import load_config
from fp8train.tools.verify.hlo import instructions
from fp8train.tools.verify.target import compile_only_mesh
from tests.kernels.test_casts import arrays, ropes_arrays, swiglus_gradient, unrotated

E4M3 = ml_dtypes.float8_e4m3fn
DETECTOR = InterpretGPUParams(detect_races=True)
needs_layouts = pytest.mark.skipif(
    jax.__version_info__ < (0, 12), reason="Mosaic's interpreter lacks layouts"
)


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
    silu = wide / (1 + np.exp(-wide))
    normed = wide / np.sqrt((wide**2).mean(-1, keepdims=True) + 1e-5) * y[0]
    slopes = np.hstack(swiglus_gradient(wide, y, y[::-1] * column))
    rotations = ropes_arrays(x, y, 64)
    return {
        "cast": (cast.CAST.in_blocks, [x], {}, wide),
        "recast": (block_cast.RECAST, [values, scales.T], {}, restored(values, scales)),
        "norm": (norm.CAST.in_blocks, [x, y[0]], {"eps": 1e-5}, normed),
        "swiglu": (swiglu.CAST.in_blocks, [np.hstack([x, y]), column], {}, silu * y * column),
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


CASTS = list(casts(*arrays((128, 384))))


def run(kernel, how, *given, **options):
    function = kernel.reference if how is None else kernel.fast
    options |= {} if how is None else {"interpret": how}
    return jax.device_get(jax.jit(lambda *own: function(*own, **options))(*given))


def assert_cast(name, how, rows=256):
    x, y = arrays((rows, 384))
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
        assert_cast(name, DETECTOR, rows=128)
    assert not get_races().races_found


@pytest.mark.parametrize(
    ("experts", "rows", "inputs", "outputs", "dtype"),
    [
        (32, 167_808, 2048, 1536, E4M3),
        (1, 8192, 4096, 28_672, E4M3),
        (8, 9088, 14_336, 4096, "bfloat16"),
    ],
)
def test_the_gemms_compile_for_an_h100_at_real_sizes(
    cuda_extra, experts, rows, inputs, outputs, dtype
):
    placed = jax.NamedSharding(compile_only_mesh(load_config().hardware, (1, 1)), jax.P())

    def operand(shape, scales):
        values = jax.ShapeDtypeStruct(shape, dtype, sharding=placed)
        return values, jax.ShapeDtypeStruct(
            scales, "f4", sharding=placed
        ) if dtype is E4M3 else None

    def both(x, weights, xt, gt):
        how, ends = {"dtype": jnp.bfloat16, "interpret": False}, jnp.arange(experts)
        return block_gemm.project(*x, *weights, ends, **how), block_gemm.weight_gradient(
            *xt, *gt, ends, **how
        )

    lowered = jax.jit(both).lower(
        operand((rows, inputs), (inputs // 128, rows)),
        operand((experts, outputs, inputs), (experts, outputs // 128, inputs // 128)),
        *(operand((n, rows), (rows // 128, n)) for n in (inputs, outputs)),
    )
    found = [x for x in instructions(lowered.compile().as_text()) if x.is_matmul]
    assert {x.kernel: x.flops for x in found} == dict.fromkeys(
        block_gemm.NAMES, 2 * rows * inputs * outputs
    )


def test_the_casts_and_the_sum_compile_for_an_h100(cuda_extra):
    device = compile_only_mesh(load_config().hardware, (1, 1)).devices.flat[0]

    def shape(x):
        return jax.ShapeDtypeStruct(x.shape, x.dtype)

    x, y = arrays((128, 384)).astype(jnp.bfloat16)
    calls = [Call(combine.COMBINE, (shape(x), shape(np.zeros((9, 8), np.int32))), ())]
    for name, (kernel, given, options, _) in casts(x, y).items():
        given = [np.float32(a) if a.size == 128 or a.ndim == 1 else a for a in given]
        ways = ("columns",) if name == "recast" else block_cast.BOTH
        calls.append(Call(kernel, tuple(map(shape, given)), (*options.items(), ("ways", ways))))
    assert {x.fault for x in Judge(device, runs=False).verdicts(calls).values()} == {None}


def test_compat_knows_whether_the_two_fp8_formats_mix(cuda_extra):
    device = compile_only_mesh(load_config().hardware, (1, 1)).devices.flat[0]
    a = jax.ShapeDtypeStruct((128, 128), jnp.float8_e5m2)
    b, ends = jax.ShapeDtypeStruct((1, 128, 128), E4M3), jax.ShapeDtypeStruct((1,), jnp.int32)
    call = Call(block_gemm.PROJECT, (a, None, b, None, ends), (("dtype", jnp.bfloat16),))
    failed = Judge(device, runs=False).verdicts([call])[call.kernel.name].fault
    assert bool(failed) != compat.mosaic_mixes_fp8_formats()
