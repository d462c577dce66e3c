"""What our kernels compile to for an H100, and the reader of that code against `ptxas`."""

import re

import jax
import jax.numpy as jnp
import pytest

from fp8train.costs.rates import BEST_OWN_RATE
from fp8train.kernels import block_cast, block_gemm, cast, flash, gemm_jobs, swiglu
from fp8train.kernels.rows import RowGrid
from fp8train.numerics.formats import E4M3
from fp8train.tools.verify.hlo import instructions
from fp8train.tools.verify.machine_code import MachineCode
from fp8train.tools.verify.sass import Sass
from tests.kernels.common import compiled_for_h100


def rows_of(function, *arrays):
    compiled = compiled_for_h100(function, *(jax.ShapeDtypeStruct(*array) for array in arrays))
    found = list(instructions(compiled.as_text()))
    code = MachineCode.of(compiled, found)
    for sass in code.kernels.values():  # The casts count on it, and no interpreter can show it.
        assert sass.count(r"V?[FH]MNMX") == sass.count(r"V?[FH]MNMX\S*\.NAN")
    return {row["name"]: row for row in code.report(found)}


@pytest.mark.slow
def test_the_casts_take_few_instructions_and_spill_nothing(cuda_extra):
    def casts(x, halves, scale):
        blocks = {"ways": block_cast.BOTH, "interpret": False}
        return (
            cast.CAST.fast(x, scale, fmt=E4M3, both_ways=True, interpret=False),
            cast.CAST.in_blocks.fast(x, **blocks),
            swiglu.BACKWARD_CAST.in_blocks.fast(halves, x, **blocks),
        )

    rows = rows_of(casts, ((8192, 4096), "bfloat16"), ((8192, 8192), "bfloat16"), ((), "float32"))
    assert 6 < rows["cast_both_ways"]["instructions_per_element"] <= 12
    assert 12 < rows["cast_in_blocks"]["instructions_per_element"] <= 25
    assert [row["spill_bytes"] for row in rows.values()] == [0] * 3


@pytest.mark.slow
def test_the_gemms_and_attention_spill_nothing_and_have_their_structure(cuda_extra):
    def every(x, scales, weights, steps, q, k, reach):
        how, ends = {"dtype": jnp.bfloat16, "interpret": False}, reach[0, :4]
        y, pullback = jax.vjp(lambda q, k: flash.attention(q, k, k, reach, False), q, k)
        return (
            block_gemm.project(x, scales, weights, steps, ends, **how),
            block_gemm.weight_gradient(x, scales, x, scales, ends, **how),
            pullback(y),
        )

    rows = rows_of(
        every,
        *(((4096, 4096), E4M3.dtype), ((32, 4096), "f4")),
        *(((4, 1536, 4096), E4M3.dtype), ((4, 12, 32), "f4")),
        *(((1, 4096, heads, 128), "bfloat16") for heads in (32, 8)),
        ((1, 4096), "int32"),
    )
    assert set(rows) == {*gemm_jobs.NAMES, *flash.MATMULS}
    assert {(row["spill_bytes"], row["rate"]) for row in rows.values()} == {(0, BEST_OWN_RATE)}


def test_registers_and_spills_are_those_that_ptxas_reports(cuda_extra, monkeypatch, capfd):
    def greedy(x):
        rows = RowGrid(*x.shape, 2, False)

        def body(ref, out):
            def visit(row, sums):
                return [x * rows.load(ref, row, at) for x, at in zip(sums, rows.tiles, strict=True)]

            sums = rows.fold(visit, [rows.zeros(at.size) + 1 for at in rows.tiles])
            for at, total in zip(rows.tiles, sums, strict=True):
                out[rows.frame.block_index(0), at] = total

        return rows.launch("greedy", body, [x], [((rows.blocks, rows.width), "f4")])

    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
    with jax._src.config.enable_compilation_cache(False):
        row = rows_of(greedy, ((99, 300 * 128), "float32"))["greedy"]
    said = "".join(capfd.readouterr())
    assert row["spill_bytes"] == int(re.search(r"(\d+) bytes spill stores", said)[1]) > 0
    assert row["registers"] == int(re.search(r"Used (\d+) registers", said)[1])


def test_executed_instructions_against_a_count_on_paper():
    def code(*lines):
        return "".join(x + "\n" if x.endswith(":") else f"  /*0000*/ {x} ;\n" for x in lines)

    text = "EIATTR_REGCOUNT .word 0x20\n.text.kernel:\n" + code(
        *["MOV R0, R1"] * 3,
        *(".L_x_0:", "MOV R0, R1"),
        *(".L_x_1:", "SYNCS.TRYWAIT P0, [R1]", "@!P0 BRA `(.L_x_1)"),  # a wait, in the outer loop
        *(".L_x_2:", ".L_x_9:", "STL.64 [R1], R2", "@P1 BRA `(.L_x_3)", *["FMUL R0, R0, R0"] * 100),
        *(".L_x_3:", "@P2 BRA `(.L_x_2)", "@P3 BRA `(.L_x_0)", "EXIT"),
        *(".L_x_4:", "BRA `(.L_x_4)", "NOP"),
    )
    found = Sass(text)
    assert (found.registers, found.spill_bytes, found.depth("FMUL")) == (32, 8, 2)
    assert found.executed((5, 7), taken=0.25) == 4 + 5 * (4 + 7 * (3 + 25))
    assert found.apart("FMUL") and not found.apart("FMUL", "SYNCS") and not found.apart("EXIT")
