"""`optimizer.compact` follows the full state, in under half of its memory."""

import functools
import json
import re
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

import fp8train
from fp8train.config.schema import MuonConfig, OptimizerConfig
from fp8train.errors import UsageError
from fp8train.models.stored import Parameter, Stored
from fp8train.numerics.compact import joined
from fp8train.optim.compact import Compact
from fp8train.optim.compact_state import Moment, spread
from fp8train.optim.optimizer import ModelInfo
from fp8train.parallel.placement import shard_bytes
from fp8train.precision.recipes.wide import Wide
from fp8train.runs.checkpoint.items import stored_shapes
from fp8train.runs.checkpoint.manifest import read_manifest
from fp8train.runs.checkpoint.restore import load
from fp8train.runs.settings import load_config
from fp8train.tools.verify.report import compile_step
from fp8train.training.abstract import AbstractProgram
from fp8train.training.inputs import without_data
from tests.helpers import (
    ROOT,
    batch_for,
    check_that_a_bad_step_is_skipped,
    curve,
    read_metrics,
    run_command,
    small_program,
    through_the_host,
    train_steps,
)
from tests.inference.test_bad_input import refused

pytestmark = pytest.mark.usefixtures("shared_programs")
ON = "optimizer.compact=true"
NAME, SHAPE = "layers.w.kernel", (1, 64, 64)


def updated(config, first, gradients, rate):
    """One matrix's weight and state after a compact updater has met these gradients."""
    parameter = Parameter.of(NAME, SHAPE, (), Stored(inputs=1), "matrix")
    updater = Compact(config, Wide(), ModelInfo({NAME: parameter}), {})

    def step(held, own):
        grads = {NAME: own[1].astype(jnp.bfloat16)}
        how = {"draw": own[0], "grad_norm": updater.norm(grads), "rate": rate}
        return updater.update(held, grads, None, **how), None

    draws = np.arange(len(gradients), dtype=np.uint32)
    weights, state = jax.lax.scan(step, updater.init({NAME: first}), (draws, gradients))[0]
    return np.float64(joined(weights[NAME], state.low[NAME])), state.moments


def adamw_in_numpy(config, weight, gradients, rate):
    weight, mu, nu = np.float64(weight), 0, 0
    for count, g in enumerate(np.float64(gradients), 1):
        g = g * min(1, config.clip_norm / np.linalg.norm(g))
        mu, nu = config.b1 * mu + (1 - config.b1) * g, config.b2 * nu + (1 - config.b2) * g * g
        root = np.sqrt(nu / (1 - config.b2**count)) + config.eps
        weight = weight - rate * (mu / (1 - config.b1**count) / root + config.weight_decay * weight)
    return weight, mu, nu


def noisy_gradients(steps, decades=1.5):
    """A trend under noise. Neighbours differ by powers of ten, and one row wakes up halfway."""
    rng = np.random.default_rng(0)
    gradients = rng.standard_normal((steps, *SHAPE)) + 0.5 * rng.standard_normal(SHAPE)
    gradients *= 10 ** rng.uniform(-decades, 0, SHAPE)
    gradients[: steps // 2, 0, 0] = 0
    return np.float32(gradients.astype(jnp.bfloat16))


@pytest.mark.parametrize("b2", [0.95, 0.999])
def test_steps_far_below_a_bfloat16s_spacing_add_up_as_in_float64(b2):
    config, gradients = OptimizerConfig(lr=1e-5, b2=b2), noisy_gradients(400)
    first = np.float32(np.random.default_rng(1).uniform(0.1, 0.5, SHAPE).astype(jnp.bfloat16))
    found, moments = updated(config, first, gradients, 1e-5)
    wanted, mu, nu = adamw_in_numpy(config, first, gradients, 1e-5)
    found, wanted = found - first, wanted - first
    assert np.vdot(found, wanted) / np.vdot(wanted, wanted) == pytest.approx(1, abs=0.02)
    assert np.linalg.norm(found - wanted) < 0.07 * np.linalg.norm(wanted)
    assert np.linalg.norm((found - wanted)[0, 0]) < 0.09 * np.linalg.norm(wanted[0, 0])
    assert np.mean(moments.nu[NAME].wide() / nu) == pytest.approx(1, abs=0.02)
    # Four mantissa bits add about 1.8% a step, which b1 = 0.9 lets grow to 4.2%.
    assert np.mean((moments.mu[NAME].wide() - mu) ** 2 / nu) < 0.06**2 * np.mean(mu**2 / nu)


def test_a_weight_whose_gradients_are_far_below_its_neighbours_is_slowed_and_not_shaken():
    config, gradients = OptimizerConfig(lr=1e-3, weight_decay=0), noisy_gradients(400, decades=6)
    first, sizes = np.zeros(SHAPE, "f4"), np.abs(gradients).mean(0)
    found = updated(config, first, gradients, 1e-3)[0]
    wanted = adamw_in_numpy(config, first, gradients, 1e-3)[0]
    for size in 10.0 ** np.arange(-6, 0):
        ours, theirs = (x[(size < sizes) & (sizes < 10 * size)] for x in (found, wanted))
        share = np.vdot(ours, theirs) / np.vdot(theirs, theirs)
        assert (0.95 if size > 0.005 else 0) < share < 1.05
        assert np.linalg.norm(ours - share * theirs) < 0.3 * np.linalg.norm(theirs)


@pytest.mark.parametrize("config", [OptimizerConfig(lr=1), MuonConfig(lr=1, name="muon")])
def test_the_bounds_hold_a_gradient_that_never_changes(config):
    """The moment then meets its bound, so a wrong rule for the bounds would saturate it."""
    gradients = np.broadcast_to(noisy_gradients(2)[1] / 100, (100, *SHAPE))
    mu = updated(config, np.zeros(SHAPE, "f4"), gradients, 1e-3)[1].mu[NAME]
    wanted = gradients[0] * ((1 - 0.95**100) / 0.05 if config.name == "muon" else 1)
    assert np.mean(mu.wide() / wanted) == pytest.approx(1, abs=0.01)
    assert np.max(np.abs(wanted) / np.float32(spread(mu.bounds, SHAPE))) == pytest.approx(
        1, abs=0.1
    )


@pytest.mark.parametrize("model", ["llama_8b", "qwen3_5_9b", "gpt_oss_20b"])
def test_a_parameter_takes_seven_bytes_and_a_checkpoint_five(model):
    program = AbstractProgram.on_one_device(without_data(load_config([f"model={model}", ON])))
    state = program.state_shapes
    count = sum(x.size for x in state.weights.values())
    assert 7.125 < shard_bytes([state, state.weights]) / count < 7.14
    assert shard_bytes(stored_shapes(program)) == shard_bytes(state._replace(counters=None))


@pytest.mark.parametrize(
    "settings",
    [
        ["precision=fp8", "mesh=1x1"],
        pytest.param(["precision=bf16", "mesh=2x2", "accumulate=2"], marks=pytest.mark.slow),
        pytest.param(
            ["model=tiny_moe", "optimizer=muon", "mesh={data:2,expert:2}"], marks=pytest.mark.slow
        ),
        pytest.param(["kernels=pallas", "model.layers=1", "optimizer=sgd"], marks=pytest.mark.slow),
    ],
    ids=" ".join,
)
def test_the_losses_follow_the_full_states_and_a_save_changes_nothing(settings):
    program = small_program(*settings, ON)
    (state, ours), wanted = train_steps(program, 12), train_steps(small_program(*settings), 12)[1]
    np.testing.assert_allclose(ours, wanted, atol=0.03 * (wanted[0] - wanted[-1]))
    for name, x in state.weights.items():
        narrow = program.skeleton.parameters[name].role in ("matrix", "table")
        assert x.dtype == (jnp.bfloat16 if narrow else jnp.float32), name
    jax.tree.map(np.testing.assert_array_equal, through_the_host(program, state)[:3], state[:3])


@pytest.mark.slow
def test_a_deltanets_gradients_are_the_full_states_in_16_bits():
    """Its losses cannot tell: within 12 steps, `bf16` and `fp32` already differ by 0.04."""
    settings = ["model=tiny_hybrid", "model.layers=4", "precision=bf16"]
    compact, full = small_program(*settings, ON), small_program(*settings)
    state = compact.init()

    def gradients(program, weights):
        run = program.layout.jit(functools.partial(program.gradients, probing=False))
        return run(weights, state.scales, batch_for(program))[1]

    ours = gradients(compact, state.weights)
    for name, x in gradients(full, jax.tree.map(np.float32, state.weights)).items():
        assert ours[name].dtype == state.weights[name].dtype
        assert np.linalg.norm(np.float32(ours[name]) - x) < 2**-7 * np.linalg.norm(x), name


def test_a_step_that_is_not_finite_changes_nothing():
    check_that_a_bad_step_is_skipped(small_program("precision=fp8", "mesh=1x1", ON))


@pytest.mark.parametrize("other", ["precision=scalify", "optimizer.offload=true"])
def test_what_holds_the_state_in_another_way_is_refused(cli, other):
    refused(cli("train", ON, other), "optimizer.compact", "scalify" if "sc" in other else "offload")


def test_an_optimizer_with_unknown_moments_is_refused():
    with pytest.raises(UsageError, match=r"the optimizer lion\. Drop optimizer\.compact"):
        Compact.check(OptimizerConfig(lr=0.1, name="lion"))


@pytest.fixture(scope="module")
def command(tiny):
    return [*tiny, "model.width=32"]


@pytest.fixture(scope="module")
def run(command, tmp_path_factory):
    folder = tmp_path_factory.mktemp("compact") / "run"
    outcome = run_command(*command, ON, "steps=6", f"run_dir={folder}")
    assert outcome.code == 0 and "its state is compact" in outcome.out, outcome.err
    return folder


def loaded(checkpoint, *settings):
    return load(checkpoint, small_program("model.layers=1", "precision=fp32", *settings))[0]


@pytest.mark.slow
def test_a_resume_is_exact(cli, command, run):
    copy = shutil.copytree(run, Path("copy").absolute())
    shutil.rmtree(copy / "checkpoints/6")
    (copy / "summary.json").unlink()
    assert cli(*command, ON, "steps=6", f"run_dir={copy}").code == 0
    ours, theirs = (read_manifest(x / "checkpoints/6") for x in (copy, run))
    assert curve(copy) == curve(run) and ours == theirs and ours.format_version == 2


@pytest.mark.slow
def test_a_checkpoint_converts_both_ways_on_another_mesh(cli, command, run, notices):
    def unpacked(state):
        weights = state.weights | {n: joined(state.weights[n], x) for n, x in state[1].low.items()}
        wide = lambda x: x.wide() if isinstance(x, Moment) else x  # noqa: E731
        return weights, jax.tree.map(wide, state[1].moments, is_leaf=lambda x: type(x) is Moment)

    wanted = unpacked(loaded(run / "checkpoints/6", ON, "mesh=2x2"))
    full = loaded(run / "checkpoints/6", "mesh=2x2")
    jax.tree.map(np.testing.assert_array_equal, full[:2], wanted)

    assert cli(*command, "steps=8", f"branch_from={run}", "run_dir=full").code == 0
    saved = Path("full/checkpoints/8").absolute()
    assert read_manifest(saved).format_version == 1
    full, (weights, moments) = loaded(saved), unpacked(loaded(saved, ON, "mesh=2x2"))
    for name, x in full.weights.items():
        np.testing.assert_allclose(weights[name], x, rtol=2**-16)
        for ours, theirs in zip(moments[1:], full.optimizer[1:], strict=True):
            least = 2**-9 * np.abs(theirs[name]).max()
            np.testing.assert_allclose(ours[name], theirs[name], rtol=2**-5, atol=least)
    assert moments.count == 8 and not notices


@pytest.mark.slow
def test_others_read_the_weights_that_the_model_ran_with(cli, command, run, corpus):
    weights = loaded(run / "checkpoints/6", ON).weights
    assert cli("export", run, "--out", "model", "--dtype", "float32").code == 0
    exported = load_file("model/model.safetensors")["model.embed_tokens.weight"]
    np.testing.assert_array_equal(exported, np.float32(weights["embedding"]))
    tuned = [*command, ON, "steps=2", "eval.prompt=the"]
    assert cli(*tuned, f"init_from={run}", "lora.rank=2", "run_dir=lora").code == 0
    assert cli(*tuned, f"init_from={run}", "run_dir=again").code == 0
    assert read_metrics("lora")[0]["loss"] == pytest.approx(read_metrics("again")[0]["loss"], 1e-3)
    assert cli("export", "lora", "--adapter", "--out", "adapter").code == 0


@pytest.mark.slow
def test_a_stored_run_of_format_2_goes_on(cli, tmp_path):
    """Never regenerate this run: users hold its like."""
    shutil.copytree(ROOT / "tests/fixtures/format_2", tmp_path, dirs_exist_ok=True)
    outcome = cli("train", *Path("overrides.txt").read_text().split(), "run_dir=run")
    assert (outcome.code, outcome.err) == (0, "")
    later = json.loads(Path("later_losses.json").read_text())
    np.testing.assert_allclose([x["loss"] for x in read_metrics("run")[4:]], later, atol=3e-3)


@pytest.mark.slow
def test_compare_gives_the_baseline_the_full_state(command, tmp_path):
    settings = {"baseline": "fp32", "seeds": 3, "steps": 6, "run_dir": tmp_path}
    with pytest.raises(UsageError, match="nothing to compare"):
        fp8train.compare(*command[1:], ON, compact_baseline=True, **settings)
    result = fp8train.compare(*command[1:], ON, **settings)
    assert result["verdict"] == "safe" and result["gap"] != 0
    arms = (tmp_path / f"{arm}_seed0/checkpoints/6" for arm in ("recipe", "baseline"))
    assert [read_manifest(x).compact for x in arms] == [True, False]


@pytest.mark.slow
def test_on_an_h100_one_kernel_updates_each_weight_and_sends_nothing(cuda_extra):
    settings = ["model.width=1024", "model.layers=2", "mesh=2x2", "precision=bf16", "kernels=xla"]
    program, step = compile_step(without_data(load_config([*settings, ON])))
    lines = step.as_text().partition("\nENTRY")[2].splitlines()
    for name in program.state_shapes.optimizer.low:
        own = rf"(%\S+) = .* parameter\(.*(?:low|mu|nu)\[\W*{re.escape(name)}\W*\](?!.bounds)"
        held = {found[1] for x in lines if (found := re.search(own, x))}
        operands = [held & set(re.findall(r"%[\w.-]+", x.partition(" = ")[2])) for x in lines]
        assert len(held) == 3 and [x for x in operands if x] == [held], name
    sent = [x for x in lines if re.search(r" (all-|collective-|reduce-scatter|async-)\S*\(", x)]
    assert sent and not [x for x in sent if "/optimizer/" in x]
