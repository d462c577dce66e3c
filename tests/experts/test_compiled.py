"""What the compile for H100s shows of block scales and of experts, and `plan` against it."""

import pytest

from fp8train.parallel.memory import peak_bytes
from fp8train.runs.settings import load_config
from fp8train.tools.plan.request import read_request
from fp8train.tools.plan.search import estimate, rank
from fp8train.tools.verify.report import compile_step, read_program
from fp8train.training.inputs import without_data

pytestmark = pytest.mark.slow


def compiled(*overrides):
    program, step = compile_step(without_data(load_config(overrides)))
    return read_program(program, step.as_text()), peak_bytes(step)


def test_qwen3_on_sixteen_cards(cuda_extra):
    report, peak = compiled("experiment=qwen3_30b_4k")
    assert not report["failures"] and "fallback" not in report["kernels"]
    found = [x for x in report["matmuls"] if "experts" in x["site"] and x["pass"] != "recompute"]
    routed = 6 * 512 * 4096 * 48 * 8 * 3 * 2048 * 768
    assert {x["dtype"] for x in found} == {"f8e4m3fn"} and len(found) == 6
    assert routed <= sum(x["flops"] for x in found) <= 1.3 * routed

    gathered = {
        (x["carries"], x["dtype"]): x["bytes_over"]
        for x in report["collectives"]
        if x["op"] == "all-gather"
    }
    tokens = 3 * 48 * (512 // 4) * 4096 * 2048  # twice, and their gradients, from 4 devices
    assert gathered["routed tokens", "f8e4m3fn"] == {"expert": tokens}
    assert ("routed tokens", "bf16") not in gathered
    experts = 2 * 8 * 48 * (128 // 4) * 3 * 2048 * 768  # this device's, in both passes
    assert gathered["block weights", "f8e4m3fn"]["data"] == experts

    space = read_request(["experiment=qwen3_30b_4k", "rules=fsdp_tp"]).space
    planned = estimate(space, *space.candidates(16))
    assert planned.fits and planned.memory.peak == pytest.approx(peak, rel=0.1)
    assert planned.timing.collective_bytes["all-gather"] == pytest.approx(
        sum(sum(x.values()) for x in gathered.values()), rel=0.1
    )


@pytest.mark.long
def test_block_scales_are_native_for_a_dense_model_and_only_on_our_kernels(cuda_extra):
    settings = [
        "model=llama_8b",
        "model.layers=1",
        "precision=fp8_block",
        "mesh=4x2",
        "seq_len=256",
    ]
    report = compiled(*settings)[0]
    assert not report["failures"]
    assert sum(x["dtype"] == "f8e4m3fn" for x in report["matmuls"]) == 12  # None is recomputed.
    weights = {x["dtype"] for x in report["collectives"] if x["carries"] == "block weights"}
    assert "f8e4m3fn" in weights and "bf16" not in weights
    assert len(compiled(*settings, "kernels=xla")[0]["failures"]) == 12


def test_plan_searches_the_expert_axis():
    held = ["model.layers=2", "model.remat=dots", "accumulate=2", "rules=fsdp_tp", "seq_len=1024"]
    space = read_request(["model=mixtral_8x7b", "precision=fp8_block", *held], devices=4).space
    ranked = rank(space, space.candidates(4))
    assert {x.candidate.shape.expert for x in ranked} == {1, 2, 4}
    for sketched in (x for x in ranked if x.candidate.shape[1:] == (1, 1, 2)):
        exact = estimate(space, sketched.candidate)
        assert sketched.timing.seconds == pytest.approx(exact.timing.seconds, rel=0.15)
        assert sketched.memory.peak == pytest.approx(exact.memory.peak, rel=0.15)
