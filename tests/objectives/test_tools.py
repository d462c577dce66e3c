"""What DPO and distillation hold in memory, and how the tools serve the objectives."""

import json
import types

import pytest

from fp8train.errors import Failure
from fp8train.models import loss as head
from fp8train.tools.compare.trial import _train_pairs
from fp8train.training.objective import SECOND
from tests.helpers import equations, small_program
from tests.pretrained import write_model

DISTILL = ["objective=distill", "objective.teacher=teacher", "objective.teacher_weights=fp8"]


@pytest.fixture
def teacher(cli, tmp_path):
    write_model(tmp_path / "teacher", "llama2", hidden_size=64, intermediate_size=96)


def test_dpo_holds_no_second_model():
    for own in ([], ["lora.rank=2"]):
        dpo, plain = small_program("objective=dpo", *own), small_program(*own)
        assert dpo.state_shapes.model_arrays.keys() == plain.state_shapes.model_arrays.keys()


def test_a_teacher_takes_a_byte_a_weight_and_all_logits_never_exist_at_once(teacher, monkeypatch):
    monkeypatch.setattr(head, "CHUNK", 2**13)
    program = small_program(*DISTILL, "precision=fp32", "batch_size=32")
    state = program.state_shapes
    kernels = [x for n, x in state.base.items() if n.startswith(SECOND) and n.endswith(".kernel")]
    assert [x.values.dtype.itemsize for x in kernels] == [1] * 4

    passes = program.jit(lambda arrays, batch: program.gradients(arrays, {}, batch)[:2])
    jaxpr = passes.trace(state.model_arrays, program.batch_shape).jaxpr
    made = (x.aval for eqn in equations(jaxpr.jaxpr) for x in eqn.outvars)
    logits = [x.size // x.shape[-1] for x in made if x.ndim == 3 and x.shape[-1] in (256, 272)]
    assert 0 < max(logits) <= 32 * 16 // 4


@pytest.mark.slow
def test_plan_and_verify_count_the_teacher(cli, teacher, cuda_extra, step_alone):
    def ask(command, *own):
        sizes = ["model.layers=1", "model.width=32", "batch_size=2", "seq_len=16", "mesh=1x1"]
        outcome = cli(
            command, *sizes, "kernels=xla", "model.remat=none", "accumulate=1", *own, "--json"
        )
        assert outcome.code == 0, outcome.err
        return json.loads(outcome.out)

    matrices, tables = 2 * (4 * 64 * 64 + 3 * 64 * 96), 2 * 64 * 272
    plain, taught = (ask("plan", *own)["candidates"][0] for own in (["objective=dpo"], DISTILL))
    added = taught["memory"]["weights"] - plain["memory"]["weights"]
    assert added == pytest.approx(matrices + 2 * tables, rel=0.05)
    (flops,) = (x["flops"] for x in ask("verify", *DISTILL)["matmuls"] if x["site"] == "teacher")
    assert flops == 2 * 2 * 16 * (matrices + tables // 2 + 2 * 2 * 16 * 64)


def test_compare_takes_a_lower_reward_for_harm():
    def judged(baseline, recipe):
        def pair(seed):
            return {"seed": seed, "baseline": baseline, "recipe": recipe + seed / 1000}

        return _train_pairs(types.SimpleNamespace(pair=pair), 3, 0.01)[1]

    found = judged(-0.8, -0.601)  # Under GRPO, a validation loss is the negative of a reward.
    assert found.verdict == "worse" and found.gap == pytest.approx(0.25, rel=0.01)
    with pytest.raises(Failure, match="earned no reward"):
        judged(0, 0)
