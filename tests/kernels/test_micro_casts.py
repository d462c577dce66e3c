"""The casts to MXFP8 and NVFP4, bit for bit against NumPy: interpreted, and compiled for a B200."""

import functools

import jax
import ml_dtypes
import numpy as np
import pytest
import scipy.linalg

from fp8train.kernels import cast, fp4_cast, lines, micro_cast, norm, rope, swiglu
from fp8train.kernels.block_cast import BOTH
from fp8train.kernels.fp4_cast import Scheme
from fp8train.kernels.microblocks import MicroBlocks
from fp8train.numerics import formats
from fp8train.numerics.hadamard import SIGNS
from fp8train.runs.settings import load_config
from fp8train.tools.verify.hlo import instructions
from fp8train.tools.verify.machine_code import MachineCode
from fp8train.tools.verify.target import compile_only_mesh
from tests.kernels.common import (
    DETECTOR,
    arrays,
    assert_no_race,
    for_another_card,
    gated,
    needs_layouts,
    normed,
    ropes_arrays,
    run,
    swiglus_gradient,
    unrotated,
)

BF16, E4M3, E2M1 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn
GRID = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6])
SEEDS = np.uint32([3, 2**32 - 9])
ROTATED, AT_RANDOM = Scheme(formats.E2M1, True), Scheme(formats.E2M1, True, True)
FORWARD = Scheme(formats.E4M3)
both_paths = pytest.mark.parametrize(
    "how", [True, pytest.param(None, marks=pytest.mark.slow)], ids=["kernel", "reference"]
)


def laid_out(scales):
    """Each byte goes to the offset that cuBLAS's manual gives for its row and its column."""
    row, column = np.indices(scales.shape)
    tile = row // 128 * (scales.shape[1] // 4) + column // 4
    found = np.zeros(scales.size, np.uint8)
    found[tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + column % 4] = scales.view(np.uint8)
    return found


def mxfp8(x):
    blocks = np.float64(x).reshape(len(x), -1, 32)
    amax = np.abs(blocks).max(-1, keepdims=True)
    exponents = np.ceil(np.log2(np.where(amax > 0, amax, 448) / 448))
    values = np.float32(blocks / 2**exponents).astype(E4M3).reshape(x.shape)
    return values.view(np.uint8), laid_out(np.uint8(exponents[..., 0] + 127))


def nvfp4(x, outer, noise=None, divides=True):
    """Returns the bytes of the values and of the scales, and the matrix that they stand for.

    Unless it `divides`, it multiplies by a float32 reciprocal, as Transformer Engine does.
    """
    blocks = np.float64(x).reshape(len(x), -1, 16)
    amax = np.abs(blocks).max(-1, keepdims=True)
    scales = np.float32(amax / 6 / outer).clip(max=448).astype(E4M3)
    steps = np.float64(scales) * outer
    divisors = np.where(steps == 0, np.inf, steps)
    y = blocks / divisors if divides else np.float32(blocks) * np.float32(1 / divisors)
    y = np.float64(y).clip(-6, 6)
    if noise is not None:
        below = np.searchsorted(GRID, np.abs(y), "right").clip(max=7) - 1
        share = (np.abs(y) - GRID[below]) / np.diff(GRID)[below]
        y = np.copysign(GRID[below + (share + noise / 2**32 >= 1)], y)
    codes = np.float32(y).astype(E2M1).reshape(x.shape)
    matrix = (np.float64(codes).reshape(blocks.shape) * steps).reshape(x.shape)
    codes = codes.view(np.uint8)
    return codes[:, ::2] | codes[:, 1::2] << 4, laid_out(scales[..., 0]), matrix


def murmur(x):
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    return x ^ x >> 16


def noise_of(x, seed):
    blocks = np.arange(x.size // 16, dtype=np.uint32).reshape(len(x), -1, 1)
    return murmur(blocks + seed) * (murmur(np.arange(1, 17, dtype=np.uint32)) | 1)


def rotated(x):
    mix = scipy.linalg.hadamard(16) * SIGNS / 4
    return (mix @ np.float64(x).reshape(-1, 16, x.shape[1])).reshape(x.shape)


def assert_bytes(copy, values, scales):
    """The two zeros count as one."""

    def canonical(x):
        x = np.asarray(x).view(np.uint8)
        halves = np.stack([x & 15, x >> 4])
        return np.where(halves == 8, 0, halves) if copy.fmt is formats.E2M1 else x * (x != 128)

    np.testing.assert_array_equal(canonical(copy.values), canonical(values))
    np.testing.assert_array_equal(copy.scales.ravel(), scales)


def spread(rows=256, columns=384):
    """Its rows' sizes differ by up to 2^24, and one block is all zeros."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, columns)) * 2.0 ** rng.integers(-22, 3, (rows, 1))
    x[:32, :32] = 0
    return x.astype(BF16)


def level(rows=256, columns=128):
    """Any 16 of its values have an exact sum in float32."""
    x = np.random.default_rng(1).normal(size=(rows, columns))
    return (np.round(x * 256) / 256).astype(BF16)


@both_paths
def test_mxfp8_both_ways(how):
    x = spread()
    found = run(cast.CAST.in_microblocks, how, x, ways=BOTH)
    for copy, matrix in zip(found.copies, (x, x.T), strict=True):
        assert_bytes(copy, *mxfp8(matrix))
    lost = sum((mxfp8(y)[0] & 127 == 0).sum() - (y == 0).sum() for y in (x, x.T))
    exponents = sum(127 * y.size / 32 - mxfp8(y)[1].sum() for y in (x, x.T))
    amax, *sums = found.seen
    assert (amax.max(), *np.sum(sums, 1)) == (np.abs(x).max(), 0, lost, exponents) and lost


def producers():
    x, y = arrays((128, 256))
    wide, rotations = np.float64(x), ropes_arrays(x, y, 64)
    return {
        "norm": (norm.CAST, [x, y[0]], {"eps": 1e-5}, normed(wide, y[0])),
        "swiglu": (swiglu.CAST, [np.hstack([x, y])], {}, gated(wide, y)),
        "swiglu's gradient": (
            swiglu.BACKWARD_CAST,
            [np.hstack([x, y]), y[::-1]],
            {},
            swiglus_gradient(wide, y, y[::-1]),
        ),
        "rope's gradient": (
            rope.BACKWARD_CAST,
            rotations,
            {},
            unrotated(*map(np.float64, rotations)),
        ),
    }


@pytest.mark.slow
@pytest.mark.parametrize("name", producers())
def test_each_producer_is_surveyed_and_cast(name):
    kernel, given, options, want = producers()[name]
    made, amaxes = run(kernel.survey, True, *given, rotated=True, **options)
    np.testing.assert_allclose(made, want, rtol=1e-4, atol=1e-6)
    np.testing.assert_allclose(amaxes, [np.abs(y).max() for y in (want, rotated(want))], rtol=1e-5)
    found = run(kernel.in_microblocks, True, *given, ways=BOTH, **options)
    for copy, matrix in zip(found.copies, (made, made.T), strict=True):
        assert_bytes(copy, *mxfp8(matrix))


@pytest.mark.slow
def test_the_recast():
    values, scales = level(128, 256).astype(E4M3), np.float32([[0.25, 8]] * 128)
    x = np.float32(values) * scales.repeat(128, 1)
    found = run(micro_cast.RECAST, True, values, scales, ways=BOTH)
    for copy, matrix in zip(found.copies, (x, x.T), strict=True):
        assert_bytes(copy, *mxfp8(matrix))


@both_paths
def test_nvfp4_rows_and_their_mxfp8_columns(how):
    """Many of these values lie halfway between two results."""
    x, outer = spread(), 2.0**-7
    found = run(fp4_cast.CAST, how, x, np.float32([outer] * 2), SEEDS, scheme=FORWARD)
    *rows, rounded = nvfp4(x, outer)
    assert_bytes(found.copies[0], *rows)
    assert_bytes(found.copies[1], *mxfp8(rounded.T))
    blocks = np.abs(np.float64(x)).reshape(-1, 16).max(1)
    assert found.lost == (rows[1] == 0).sum() - (blocks == 0).sum() > 0


def assert_rotated_scheme(how, scheme):
    x, outer = level(), np.float32([2**-9, 2**-8])
    found = run(fp4_cast.CAST, how, x, outer, SEEDS, scheme=scheme)
    for copy, y, own, seed in zip(found.copies, (x, rotated(x).T), outer, SEEDS, strict=True):
        noise = noise_of(y, seed) if scheme.stochastic else None
        assert_bytes(copy, *nvfp4(y, own, noise, divides=y is x and noise is None)[:2])


@both_paths
@pytest.mark.parametrize("scheme", [ROTATED, AT_RANDOM], ids=["nearest", "at random"])
def test_nvfp4_with_the_transform(how, scheme):
    assert_rotated_scheme(how, scheme)


def test_the_gpus_random_rounding_is_the_interpreters():
    rng = np.random.default_rng(0)
    y = np.float32([*GRID, *rng.normal(size=99_999) * 2.0 ** rng.integers(-30, 2, 99_999)])
    noise = rng.integers(2**32, size=y.shape, dtype=np.uint32)
    got, want = lines.at_random_by_subnormals(y, noise), jax.jit(lines.at_random)(y, noise)
    np.testing.assert_array_equal(got.view(np.uint32), np.asarray(want).view(np.uint32))


def test_the_random_rounding_has_no_bias_and_its_errors_are_unrelated():
    block = [0.01, -0.3, 0.7, 1.2, -1.9, 2.4, 3.3, -4.1, 5.9, 6, 0, 1.5, 0.25, -0.25, 2.5, 5]
    x, scheme = np.tile(np.float32(block), (512, 64)), Scheme(None, stochastic=True)
    found = run(fp4_cast.CAST, True, x, np.ones(2, "f4"), SEEDS, scheme=scheme).copies[0]
    errors = np.float64(jax.jit(MicroBlocks.dequantized)(found) - x).reshape(-1, 16)
    chance = 4 / len(errors) ** 0.5
    assert (np.abs(errors.mean(0)) <= chance * errors.std(0)).all()
    errors = errors[:, errors.std(0) > 0]
    assert errors.shape[1] == 13
    with_the_next_block = np.corrcoef(np.hstack([errors[1:], errors[:-1]]).T)
    assert np.abs(with_the_next_block - np.eye(26)).max() < chance


@pytest.mark.slow
def test_nothing_hides_what_is_not_finite():
    x, at = level(128, 128), np.s_[[40, 99], [70, 3]]
    x[at] = np.nan, -np.inf
    mx = run(cast.CAST.in_microblocks, True, x, ways=BOTH)
    four = run(fp4_cast.CAST, True, x, np.ones(2, "f4"), SEEDS, scheme=FORWARD)
    for first, second in (mx.copies, four.copies):
        rows, columns = (np.asarray(jax.jit(MicroBlocks.dequantized)(y)) for y in (first, second))
        assert np.isnan([rows[at], columns.T[at]]).all()
    assert mx.seen[0] == run(cast.CAST.survey, True, x, rotated=False).amaxes[0] == np.inf


@needs_layouts
def test_the_gpus_own_copies_and_barriers_are_right_and_have_no_race():
    kernel, given, options, want = producers()["swiglu's gradient"]
    found = run(kernel.in_microblocks, DETECTOR, *given, ways=BOTH, **options)
    made, _ = run(kernel.survey, DETECTOR, *given, rotated=True, **options)
    np.testing.assert_allclose(made, want, rtol=1e-4, atol=1e-6)
    for copy, matrix in zip(found.copies, (made, made.T), strict=True):
        assert_bytes(copy, *mxfp8(matrix))
    assert_rotated_scheme(DETECTOR, AT_RANDOM)
    assert_no_race()


@pytest.mark.slow
@for_another_card
def test_on_a_b200_they_take_few_instructions_and_spill_nothing(cuda_extra):
    def casts(x, halves, outer, seeds):
        to_fp4 = functools.partial(fp4_cast.CAST.fast, x, outer, seeds, interpret=False)
        return (
            cast.CAST.in_microblocks.fast(x, ways=BOTH, interpret=False),
            swiglu.BACKWARD_CAST.survey.fast(halves, x, rotated=True, interpret=False),
            *(to_fp4(scheme=scheme) for scheme in (AT_RANDOM, FORWARD)),
        )

    card = compile_only_mesh(load_config(["hardware=b200"]).hardware, (1, 1))
    types = ((8192, 4096), BF16), ((8192, 8192), BF16), ((2,), "f4"), ((2,), "u4")
    given = [jax.ShapeDtypeStruct(*x, sharding=jax.NamedSharding(card, jax.P())) for x in types]
    compiled = jax.jit(casts).lower(*given).compile()
    found = list(instructions(compiled.as_text()))
    code = MachineCode.of(compiled, found)
    rows = {row["name"]: row for row in code.report(found)}
    assert [row["spill_bytes"] for row in rows.values()] == [0] * 4
    assert 6 < rows["cast_to_mxfp8"]["instructions_per_element"] <= 13
    assert 12 < rows["cast_to_nvfp4_rotated_at_random"]["instructions_per_element"] <= 25
    # The kernels count on both, and no interpreter can show them.
    for sass in code.kernels.values():
        assert sass.count(r"V?[FH]MNMX") == sass.count(r"V?[FH]MNMX\S*\.NAN")
        assert not sass.count(r"FMUL2\S*\.FTZ")
