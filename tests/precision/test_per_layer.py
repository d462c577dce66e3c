"""Rules that give layers and sites their own recipes, and whole runs in the stateless ones."""

import json
import shutil

import jax
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fp8train.errors import UsageError
from tests.helpers import SMALL, curve, read_metrics, scalars, small_program, train_steps

pytestmark = pytest.mark.usefixtures("shared_programs")
MIXED = "precision.per_layer=[{sites:down,precision:fp8_block},{layers:[0,-1],precision:bf16}]"


def test_a_later_rule_wins():
    found = small_program("model.layers=4", MIXED).skeleton.sites
    names = {site: [matmul.recipe.name for matmul in own.matmuls] for site, own in found.items()}
    assert names.pop("layers.mlp.down") == ["bfloat16", "block", "block", "bfloat16"]
    assert list(names.values()) == [["bfloat16", "delayed", "delayed", "bfloat16"]] * 3


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        ("{layers:2,precision:bf16}", "layers run from 0 to 1"),
        ("{sites:[down,mlp.dwn],precision:bf16}", "Did you mean mlp.down"),
        ("{layers:[],precision:bf16}", "matches nothing"),
        ("{layer:0,precision:bf16}", r"Did you mean precision.per_layer\[0\].layers"),
        ("{layers:0,precision:fp9}", "precision=fp9 is not known"),
        ("{layers:0,precision:scalify}", "no recipe for a layer"),
    ],
)
def test_a_rule_that_cannot_work_is_an_error(rule, cause):
    with pytest.raises(UsageError, match=cause):
        small_program(f"precision.per_layer=[{rule}]")


@pytest.mark.slow
def test_rules_that_cover_every_layer_give_their_recipes_run():
    rules = (
        "precision.per_layer=[{layers:0,precision:fp8_current},{layers:1,precision:fp8_current}]"
    )
    ruled, plain = (
        train_steps(small_program(*overrides), 2)[1]
        for overrides in (["precision=bf16", rules], ["precision=fp8_current"])
    )
    assert ruled == plain


@pytest.mark.slow
def test_tiles_lie_where_they_do_whatever_the_mesh():
    """No width here is a multiple of a tile, and so neither is any shard.

    Each of the two recipes has a weight that is split by its outputs, and one by its inputs.
    """
    odd = ["precision=fp8_block", "precision.dtype=float32", "model.layers=1", "model.width=72"]
    odd.append("precision.per_layer=[{sites:[gate_up,out],precision:{recipe:mx,dtype:float32}}]")
    (alone, _), (split, _) = (
        train_steps(small_program(*odd, "model.mlp_width=200", f"mesh={mesh}"), 1)
        for mesh in ("1x1", "4x2")
    )
    for got, want in zip(*(jax.tree.leaves(x.optimizer.mu) for x in (split, alone)), strict=True):
        got, want = np.asarray(got), np.asarray(want)
        assert np.linalg.norm(got - want) < 0.01 * np.linalg.norm(want)  # FP8's own error is 0.1.


@pytest.mark.slow
def test_a_mixed_run_logs_resumes_and_starts_a_run_in_another_recipe(cli, corpus, tmp_path):
    common = [*SMALL, "model.layers=3", f"data.path={corpus}", "mesh=1x1", "optimizer.lr=0.01"]
    common += ["steps=8", "checkpoint.every=4", "log.every=1", "diagnostics.every=4"]
    outcome = cli("train", *common, MIXED, "run_dir=mixed")
    assert "layer 1: delayed for attention.out, attention.qkv, mlp.gate_up; block" in outcome.out
    tags = scalars(tmp_path / "mixed")
    assert {tag[-2:] for tag in tags if tag.startswith(("error/", "amax/"))} == {"01"}
    assert [event.step for event in tags["outrun/mlp.down/input/layer_01"]] == [4, 8]
    # Rounding to three mantissa bits costs 2.7% of a normal tensor, and to two 5.3%.
    assert tags["error/mlp.down/weight/layer_01"][0].value == pytest.approx(0.027, abs=0.003)
    assert tags["error/mlp.gate_up/gradient/layer_01"][0].value == pytest.approx(0.053, abs=0.01)
    board = EventAccumulator(str(tmp_path / "mixed/tensorboard")).Reload()
    histogram = board.Histograms("exponents/attention.out/weight/layer_01")[0].histogram_value
    assert (histogram.num, histogram.max <= 1) == (32 * 32, True)

    shutil.copytree("mixed", "resumed", ignore=shutil.ignore_patterns("8", "summary.json"))
    assert cli("train", *common, MIXED, "run_dir=resumed", "diagnostics.every=0").code == 0
    assert curve("resumed") == curve("mixed")

    other = ["precision=mxfp8", "diagnostics.every=0", "init_from=mixed", "run_dir=mx"]
    assert cli("train", *common, *other).code == 0
    before = read_metrics("mixed")[-1]["val_loss"]
    assert read_metrics("mx")[0]["loss"] == pytest.approx(before, abs=0.15)


@pytest.mark.slow
@pytest.mark.usefixtures("cuda_extra", "step_alone", "untried_kernels")
def test_verify_says_what_an_h100_emulates(cli):
    rules = "precision.per_layer=[{sites:gate_up,precision:fp8_current},"
    rules += "{sites:down,precision:fp8_block},{sites:out,precision:mxfp8},"
    rules += "{sites:qkv,precision:nvfp4}]"
    outcome = cli("verify", "precision=bf16", rules, "model.layers=1", "--json")
    report = json.loads(outcome.out)
    emulated = {m["site"] for m in report["matmuls"] if "emulated" in m.get("reason", "")}
    native = [m["site"] for m in report["matmuls"] if m["dtype"].startswith("f8")]
    assert (outcome.code, len(report["failures"])) == (1, 6)
    assert emulated == {"attention.out", "attention.qkv"}
    assert sorted(native) == ["mlp.down"] * 3 + ["mlp.gate_up"] * 3
