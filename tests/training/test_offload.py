"""`optimizer.offload` changes where the optimizer's state lies, and no result."""

import json

import jax
import numpy as np
import optax
import pytest

from fp8train.config.schema import OptimizerConfig
from fp8train.errors import UsageError
from fp8train.optim.offload import Offloaded
from fp8train.parallel.memory import peak_bytes
from fp8train.runs.checkpoint.manifest import read_manifest
from fp8train.runs.settings import load_config
from fp8train.tools.verify.hlo import entry_of
from fp8train.tools.verify.report import compile_step, speed_of
from fp8train.training.inputs import without_data
from tests.helpers import (
    check_that_a_bad_step_is_skipped,
    read_metrics,
    small_program,
    train_steps,
)
from tests.inference.test_bad_input import refused
from tests.pretrained import as_json

pytestmark = pytest.mark.usefixtures("shared_programs")
ON = "optimizer.offload=true"
SPREAD = ["precision=fp32", "mesh=2x2", "accumulate=2"]


def test_the_same_losses():
    (_, plain), (state, moved) = (train_steps(small_program(*SPREAD, *x), 6) for x in ([], [ON]))
    np.testing.assert_allclose(moved, plain, rtol=1e-6)
    moments = jax.tree.leaves((state.optimizer.mu, state.optimizer.nu))
    assert {x.sharding.memory_kind for x in moments} == {"pinned_host"}
    assert int(state.optimizer.count) == 6


def test_a_step_that_is_not_finite_changes_nothing():
    check_that_a_bad_step_is_skipped(small_program(*SPREAD, ON))


@pytest.mark.slow
def test_a_checkpoint_is_the_same_either_way(cli, tiny, original, halfway):
    assert cli(*tiny, ON, "steps=6", f"run_dir={halfway}").code == 0
    assert cli(*tiny, "steps=6", f"run_dir={halfway}").out.endswith("Raise steps to go on.\n")
    assert cli(*tiny, "steps=8", f"run_dir={halfway}").code == 0
    assert cli(*tiny, "steps=8", f"branch_from={original}", "run_dir=plain").code == 0
    found, wanted = (read_metrics(run)[-1]["val_loss"] for run in (halfway, "plain"))
    assert found == pytest.approx(wanted, rel=1e-6)
    moved, plain = (read_manifest(run / "checkpoints/6").arrays for run in (halfway, original))
    assert moved["optimizer"].keys() == plain["optimizer"].keys()
    assert all(x["shape"] == plain["optimizer"][n]["shape"] for n, x in moved["optimizer"].items())


@pytest.mark.parametrize(
    ("optimizer", "works"),
    [
        (optax.lion(0.1), True),
        (optax.sgd(0.1, momentum=0.9), True),
        (optax.lamb(0.1), False),  # It takes each weight's norm.
        (optax.adafactor(0.1, min_dim_size_to_factor=2), False),
    ],
)
def test_an_optimizer_that_needs_whole_weights_is_refused(monkeypatch, optimizer, works):
    monkeypatch.setattr("fp8train.optim.optimizer.OPTIMIZERS.find", lambda *_: lambda *_: optimizer)
    config = OptimizerConfig(lr=0.1, offload=True)
    if works:
        return Offloaded.check(config)
    with pytest.raises(UsageError, match="a piece of a weight"):
        Offloaded.check(config)


def test_scalify_is_refused(cli):
    refused(cli("train", ON, "precision=scalify"), "optimizer.offload", "scalify")


@pytest.mark.slow
def test_plan_suggests_what_would_fit_and_counts_the_transfers(cli):
    settings = ["model=llama_8b", "batch_size=1", "seq_len=2048", "model.remat=full"]
    outcome = cli("plan", *settings, "--json")
    report = json.loads(outcome.out)
    compact, moved, adapted = report["remedies"]
    assert (compact["override"], compact["host_bytes"]) == ("optimizer.compact=true", 0)
    assert (moved["override"], adapted["override"]) == (ON, "lora.rank=16")
    assert outcome.code == 1 and ON in outcome.err and "lora.rank=16" in outcome.err
    assert moved["host_bytes"] == 16 * report["parameters"] and adapted["host_bytes"] == 0
    extra = moved["step_seconds"] - report["candidates"][0]["step_seconds"]
    assert extra == pytest.approx(moved["host_bytes"] / (0.82 * 64e9))
    on_an_l4 = json.loads(cli("plan", *settings, "hardware=l4", "--json").out)
    assert [x["override"] for x in on_an_l4["remedies"]] == ["lora.rank=16"]


@pytest.mark.slow
def test_an_h100_is_spared_the_states_size(cli, cuda_extra):
    settings = ["model=llama_1b", "model.remat=full", "batch_size=1", "seq_len=2048", "kernels=xla"]
    settings.append("precision=bf16")
    configs = (without_data(load_config([*settings, *x])) for x in ([], [ON]))
    steps = [compile_step(config) for config in configs]
    plain, moved = (peak_bytes(step) for _, step in steps)
    plans = [as_json("plan", *settings, *x) for x in ([], [ON])]
    before, after = (plan["candidates"][0]["peak_bytes"] for plan in plans)
    assert plain - moved > 0.95 * 8 * plans[0]["parameters"]
    assert before - after == pytest.approx(plain - moved, rel=0.1)
    schedule = speed_of(*steps[1], entry_of(steps[1][1].as_text()))["schedule"]
    assert schedule["step_seconds"] > plans[1]["candidates"][0]["host_seconds"] > 0.3
