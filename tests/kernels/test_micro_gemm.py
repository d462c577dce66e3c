"""Blackwell's grouped GEMMs against NumPy: interpreted, checked for races, and compiled."""

import functools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from fp8train import compat
from fp8train.costs.rates import BEST_OWN_RATE
from fp8train.kernels import gemm_jobs, micro_gemm
from fp8train.kernels.choice import Call
from fp8train.kernels.trials.trial import Attempt, Trial
from fp8train.runs.settings import load_config
from fp8train.tools.verify.hlo import instructions
from fp8train.tools.verify.machine_code import MachineCode
from fp8train.tools.verify.target import compile_only_mesh
from tests.kernels.common import DETECTOR, assert_no_race, for_another_card, needs_layouts, run

E4M3, E5M2, E2M1 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.float4_e2m1fn
KINDS = {  # The types of the operands, the values that share a scale, and whether one is overall.
    "mxfp8": (E4M3, E4M3, 32, False),
    "nvfp4": (E2M1, E2M1, 16, True),
    "fp8": (E5M2, E4M3, None, True),
    "bf16": (jnp.bfloat16, jnp.bfloat16, None, False),
}


def laid_out(scales):
    """Place the byte of each row and block as the PTX manual does."""
    *lead, rows, blocks = scales.shape
    found = np.zeros((*lead, rows // 128, blocks // 4, 32, 16), np.uint8)
    row, block = np.indices((rows, blocks))
    found[..., row // 128, block // 4, row % 32, row % 128 // 32 * 4 + block % 4] = scales
    return found


def operand(rng, shape, dtype, block):
    """Return random values, their scales, and the matrix that they stand for."""
    values = rng.normal(size=shape).astype(dtype)
    if not block:
        return values, None, np.float64(values)
    scales = 2 ** rng.uniform(-3, 3, (*shape[:-1], shape[-1] // block))
    scales = scales.astype(ml_dtypes.float8_e8m0fnu if block == 32 else E4M3)
    matrix = np.float64(values) * np.float64(scales).repeat(block, -1)
    if dtype is E2M1:
        values = values.view(np.uint8)[..., ::2] | values.view(np.uint8)[..., 1::2] << 4
    return values, laid_out(scales.view(np.uint8)), matrix


def assert_gemms(how, kind, ends, tiles, width, depth):
    """Rows past the last group are NaN, and must reach no result."""
    (left, right, block, overall), rng = KINDS[kind], np.random.default_rng(0)
    rows, ends = tiles * 128, np.int32(ends)
    x, xt = (operand(rng, shape, left, block) for shape in ((rows, depth), (depth, rows)))
    w, gt = (operand(rng, s, right, block) for s in ((len(ends), width, depth), (width, rows)))
    by_tile, by_group = (np.float32(rng.uniform(1, 2, n) ** overall) for n in (tiles, len(ends)))
    y, dw = np.zeros((rows, width)), np.zeros((len(ends), depth, width))
    for group, span in enumerate(map(slice, 128 * np.r_[0, ends], 128 * ends)):
        y[span] = x[2][span] @ w[2][group].T * by_tile.repeat(128)[span, None]
        dw[group] = xt[2][:, span] @ gt[2][:, span].T * by_group[group]
    for values in (x[0].T, xt[0], gt[0]) * (left is not E2M1):  # which has no NaN
        values[:, 128 * ends[-1] :] = np.nan
    for kernel, a, b, scale, want in (
        (micro_gemm.PROJECT, x, w, by_tile, y),
        (micro_gemm.WEIGHT_GRADIENT, xt, gt, by_group, dw),
    ):
        got = run(kernel, how, *a[:2], *b[:2], ends, scale if overall else None, dtype=jnp.float32)
        np.testing.assert_allclose(got, want, atol=1e-5 * np.abs(want).max(), equal_nan=False)


@pytest.mark.parametrize("how", [True, pytest.param(None, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "case",
    [
        ("mxfp8", [0, 3, 3, 4], 6, 512, 256),
        ("nvfp4", [1, 1, 3], 4, 256, 512),
        pytest.param(("nvfp4", [19], 19, 128, 384), marks=pytest.mark.slow),
        pytest.param(("fp8", [0, 2], 3, 384, 128), marks=pytest.mark.slow),
        pytest.param(("bf16", [1, 3], 4, 256, 256), marks=pytest.mark.slow),
    ],
    ids=lambda case: case[0],
)
def test_gemms_with_empty_and_uneven_groups(how, case):
    assert_gemms(how, *case)


@needs_layouts
def test_the_gpus_own_copies_and_barriers_are_right_and_have_no_race():
    """Two clusters each make several tiles, of which some are shared, empty, spare and missing.

    Mosaic's interpreter takes no block scales. They use the barriers of their values.
    """
    assert_gemms(DETECTOR, "fp8", [0, 5, 6], 7, 256, 384)
    assert_no_race()


def test_the_scales_of_blocks_of_128_become_those_of_mxfp8():
    exponents = np.random.default_rng(0).integers(-126, 127, (2, 3, 256))
    found = jax.jit(micro_gemm.from_blocks)(np.float32(2.0**exponents))
    np.testing.assert_array_equal(found, laid_out(exponents.swapaxes(1, 2).repeat(4, -1) + 127))


def calls(kind, experts, rows, inputs, outputs):
    """A projection with 16-bit results, and a weight gradient in float32."""
    (left, right, block, overall), array = KINDS[kind], jax.ShapeDtypeStruct

    def side(dtype, *shape):
        grid = block and (*shape[:-2], shape[-2] // 128, shape[-1] // block // 4, 32, 16)
        if dtype is E2M1:
            shape, dtype = (*shape[:-1], shape[-1] // 2), "uint8"
        return array(shape, dtype), grid and array(grid, "uint8")

    def call(kernel, a, b, count, dtype):
        shapes = (*a, *b, array((experts,), "int32"), array((count,), "f4") if overall else None)
        return Call(kernel, shapes, (("dtype", jnp.dtype(dtype)),))

    x, w = side(left, rows, inputs), side(right, experts, outputs, inputs)
    xt, gt = side(left, inputs, rows), side(right, outputs, rows)
    return [
        call(micro_gemm.PROJECT, x, w, rows // 128, "bfloat16"),
        call(micro_gemm.WEIGHT_GRADIENT, xt, gt, experts, "float32"),
    ]


@pytest.mark.slow
def test_the_check_on_the_card_passes_them():
    for call in (calls("nvfp4", 3, 4096, 256, 128)[0], calls("mxfp8", 3, 4096, 128, 128)[1]):
        assert Attempt(Trial(call, interpret=True), jax.devices()[0]).verdict().fault is None


@pytest.mark.slow
@for_another_card
def test_they_compile_for_a_b200_with_their_structure_and_no_spill(cuda_extra):
    """Qwen3-30B-A3B's sizes, and one that takes tiles of 128 columns."""
    every = [*calls("mxfp8", 128, 172_032, 2048, 1536), calls("nvfp4", 8, 9088, 768, 2048)[0]]
    unscaled = "fp8" if compat.mosaic_mixes_fp8_formats() else "bf16"
    every.append(calls(unscaled, 8, 9088, 4096, 384)[1])
    mesh = compile_only_mesh(load_config(["hardware=b200"]).hardware, (1, 1))
    placed = functools.partial(jax.ShapeDtypeStruct, sharding=jax.NamedSharding(mesh, jax.P()))

    def all_of_them(*arrays):
        pairs = zip(every, arrays, strict=True)
        return [x.kernel.fast(*own, **dict(x.options), interpret=False) for x, own in pairs]

    shapes = jax.tree.map(lambda x: placed(x.shape, x.dtype), [call.shapes for call in every])
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        compiled = jax.jit(all_of_them).lower(*shapes).compile()
    found = list(instructions(compiled.as_text()))
    rows = MachineCode.of(compiled, found).report(found)
    assert sorted(row["name"] for row in rows) == sorted(gemm_jobs.NAMES * 2)
    assert {(row["spill_bytes"], row["rate"]) for row in rows} == {(0, BEST_OWN_RATE)}
    flops = {(x.operands[0].dtype, x.flops) for x in found if x.is_own_gemm}
    assert flops > {("f8e4m3fn", 2 * 172_032 * 2048 * 1536), ("f4e2m1fn", 2 * 9088 * 768 * 2048)}
