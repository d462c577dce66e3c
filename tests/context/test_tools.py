"""The "context" axis in `plan`, and in a compile for H100s."""

import re

import pytest

from fp8train.config.mesh import MeshShape
from fp8train.errors import UsageError
from fp8train.parallel.memory import peak_bytes
from fp8train.runs.settings import load_config
from fp8train.tools.plan.request import read_request
from fp8train.tools.plan.search import Sketches, estimate
from fp8train.tools.verify.hlo import instructions
from fp8train.tools.verify.report import compile_step, read_program
from fp8train.training.inputs import without_data


def test_plan_tries_the_axis_for_long_rows_where_it_works():
    def tried(*overrides):
        found = read_request(["model=llama_1b", "batch_size=8", *overrides], 8).space.candidates(8)
        return {x.shape.context for x in found}, "attention" in {x.remat for x in found}

    assert tried("seq_len=8192") == ({1}, False)
    assert tried("seq_len=12288") == ({1, 2, 4}, True)
    assert tried("seq_len=12288", "precision=scalify")[0] == {1}


def test_plan_names_the_nearest_length_that_splits():
    with pytest.raises(UsageError, match=r'"context" the rows, .* or seq_len=131072, or a batch'):
        read_request(["model=llama_8b", "batch_size=1", "seq_len=131070"], 64)


@pytest.mark.slow
def test_plan_fits_rows_of_a_million_tokens_and_its_sketch_agrees():
    settings = ["model=llama_70b", "seq_len=1048576", "batch_size=8", "model.remat=attention"]
    space = read_request([*settings, "rules=fsdp_tp", "accumulate=1"], 512).space
    (split,) = (x for x in space.candidates(512) if x.shape == MeshShape(data=8, context=64))
    exact, sketched = estimate(space, split), estimate(space, split, Sketches(space, [split]))
    assert exact.fits and not exact.caveats
    # Each layer keeps its input and attention's result, in two bytes.
    assert exact.memory.activations == pytest.approx(80 * 16384 * 8192 * 4, rel=0.03)
    assert sketched.memory.peak == pytest.approx(exact.memory.peak, rel=0.05)
    assert sketched.seconds == pytest.approx(exact.seconds, rel=0.03)


@pytest.mark.slow
def test_stripes_on_h100s_share_the_work_and_hold_no_scores(cuda_extra):
    length, sizes = 32768, ["model.layers=1", "model.width=256", "model.heads=2", "batch_size=1"]
    settings = [*sizes, f"seq_len={length}", "mesh={context:4}", "model.remat=attention"]
    program, step = compile_step(without_data(load_config([*settings, "precision=bf16"])))
    report, found = read_program(program, hlo := step.as_text()), list(instructions(hlo))
    assert "attention in Pallas" in report["kernels"]
    # Two matmuls forward, with none repeated, and five backward, each on half of the scores.
    assert sum(x.flops for x in found if x.is_attention) == 7 * length**2 * 256 // 4
    assert peak_bytes(step) < length**2 // 4
    assert "attention's heads" in {x["carries"] for x in report["collectives"]}


@pytest.mark.slow
def test_the_shipped_llama_attends_beside_its_exchange(cuda_extra):
    _, step = compile_step(without_data(load_config(["experiment=llama_8b_128k"])))
    marks = {"all-to-all-start": "(", "all-to-all-done": ")"}
    order = "".join(
        "A" if x.is_attention else "M" if x.is_matmul else marks.get(x.opcode, "")
        for x in instructions(step.as_text())
    )
    # Each pass attends in two halves, and none is repeated.
    assert order.count("A") == 4 and len(re.findall(r"\(M*A[AM]*\)", order)) >= 3
    assert peak_bytes(step) < 36 * 2**30
