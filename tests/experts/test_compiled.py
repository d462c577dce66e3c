"""What the compile for H100s shows of block scales and of experts, and `plan` against it."""

import pytest

from fp8train.costs.rates import BEST_OWN_RATE
from fp8train.parallel.memory import peak_bytes
from fp8train.runs.settings import load_config
from fp8train.tools.plan.request import read_request
from fp8train.tools.plan.search import estimate, rank
from fp8train.tools.verify.hlo import entry_of
from fp8train.tools.verify.report import compile_step, read_program, speed_of
from fp8train.training.inputs import without_data
from tests.cli.test_tuned_path import check_machine_code

pytestmark = pytest.mark.slow


def compiled(*overrides):
    program, step = compile_step(without_data(load_config(overrides)))
    return read_program(program, step.as_text())


def gathers(report):
    found = (x for x in report["collectives"] if x["op"] == "all-gather")
    return {(x["carries"], x["dtype"]): x["bytes_over"] for x in found}


def planned(*overrides):
    space = read_request(["experiment=qwen3_30b_4k", "rules=fsdp_tp", *overrides]).space
    return estimate(space, *space.candidates(16))


def test_qwen3_on_sixteen_cards(cuda_extra):
    program, step = compile_step(without_data(load_config(["experiment=qwen3_30b_4k"])))
    report = read_program(program, hlo := step.as_text()) | speed_of(program, step, entry_of(hlo))
    assert not report["failures"] and "fallback" not in report["kernels"]
    found = [x for x in report["matmuls"] if "experts" in x["site"] and x["pass"] != "recompute"]
    routed = 6 * 512 * 4096 * 48 * 8 * 3 * 2048 * 768
    assert {x["dtype"] for x in found} == {"f8e4m3fn"} and len(found) == 6
    assert routed <= sum(x["flops"] for x in found) <= 1.3 * routed
    weights = 2 * 8 * 48 * (128 * 3 * 768 + 72 * 128) * 2048  # in both passes of each microbatch
    assert gathers(report)["block weights", "f8e4m3fn"] == {"data": weights}

    check_machine_code(report)
    assert {x["rate"] for x in report["machine_code"] if "rate" in x} == {BEST_OWN_RATE}
    schedule, plan = report["schedule"], planned()
    assert schedule["tokens_per_second"] >= 16 * 15_000 and schedule["bare_collective_share"] < 0.05
    assert plan.timing.seconds == pytest.approx(schedule["step_seconds"], rel=0.05)
    assert plan.fits and plan.memory.peak == pytest.approx(peak_bytes(step), rel=0.1)


def test_tokens_cross_an_expert_axis_in_fp8(cuda_extra):
    settings = ["mesh={data:4,expert:4}", "model.layers=2", "batch_size=16", "accumulate=1"]
    settings += ["seq_len=256", "model.vocab_size=256"]
    gathered = gathers(compiled("experiment=qwen3_30b_4k", *settings))
    tokens = 3 * 2 * (16 // 4) * 256 * 2048  # twice, and their gradients, from 4 devices
    assert gathered["routed tokens", "f8e4m3fn"] == {"expert": tokens}
    assert ("routed tokens", "bf16") not in gathered
    experts = 2 * 2 * (128 // 4) * 3 * 2048 * 768  # this device's, in both passes
    assert gathered["block weights", "f8e4m3fn"]["data"] == experts
    assert planned(*settings).timing.collective_bytes["all-gather"] == pytest.approx(
        sum(sum(x.values()) for x in gathered.values()), rel=0.1
    )


def test_block_scales_are_native_for_a_dense_model_under_tensor_parallelism(cuda_extra):
    settings = "model=llama_8b model.layers=1 precision=fp8_block mesh=4x2 seq_len=256"
    report = compiled(*settings.split())
    assert not report["failures"]
    assert sum(x["dtype"] == "f8e4m3fn" for x in report["matmuls"]) == 12  # None is recomputed.
    weights = {x["dtype"] for x in report["collectives"] if x["carries"] == "block weights"}
    assert "f8e4m3fn" in weights and "bf16" not in weights


def test_plan_searches_the_expert_axis():
    held = ["model.layers=2", "model.remat=dots", "accumulate=2", "rules=fsdp_tp", "seq_len=1024"]
    space = read_request(["model=mixtral_8x7b", "precision=fp8_block", *held], devices=4).space
    ranked = rank(space, space.candidates(4))
    assert {x.candidate.shape.expert for x in ranked} == {1, 2, 4}
    for sketched in (x for x in ranked if x.candidate.shape[1:] == (1, 1, 2)):
        exact = estimate(space, sketched.candidate)
        assert sketched.timing.seconds == pytest.approx(exact.timing.seconds, rel=0.15)
        assert sketched.memory.peak == pytest.approx(exact.memory.peak, rel=0.15)
