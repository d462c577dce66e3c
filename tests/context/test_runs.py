"""The "context" axis in a run: its settings, its shards, and the results of one device."""

import json

import jax
import numpy as np
import pytest

from fp8train.config.mesh import MeshShape, WholeRows
from fp8train.data import flags
from fp8train.decoding.engine import Engine, capacity_for
from fp8train.errors import UsageError
from fp8train.parallel.placement import shard_bytes
from fp8train.runs.settings import load_config
from fp8train.training import fitting
from fp8train.training.drivers.sampler import slots_for
from tests.helpers import SMALL, prose, read_metrics, small_program, through_the_host, train_steps


def test_weights_are_sharded_as_along_data():
    sizes = [
        shard_bytes(small_program("model=tiny_moe", f"mesh={mesh}").state_shapes)
        for mesh in ("{data:2,context:4}", "8x1", "2x1")
    ]
    assert sizes[0] == sizes[1] < sizes[2] / 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("seq_len=130", r'seq_len=130 does not split over the 4 .* "context" .* Use 128 or 132\.'),
        ("seq_len=3", r"Use 4\.$"),
        ("precision=scalify", 'scalify has no scales for what crosses the mesh axis "context"'),
        ("model=mlp", "model=mlp has no rows to split"),
    ],
)
def test_what_the_axis_cannot_split_is_refused(settings, message):
    with pytest.raises(UsageError, match=message):
        load_config(["mesh={data:2,context:4}", settings])


def test_a_decoder_splits_its_slots_and_weights_along_the_axis_and_no_text():
    rules, mesh = WholeRows(batch=("data",), hidden=("data",)), MeshShape(data=2, context=4).axes
    assert rules.split("batch", 16, mesh) == rules.split("hidden", 16, mesh) == ("data", "context")
    assert rules.split("batch", 2, mesh) == ("data",) and rules.split("length", 16, mesh) == ()


def test_the_samplers_caches_are_as_small_as_it_counts_them():
    program = small_program("objective=grpo", "objective.group=2", "mesh={data:2,context:4}")
    mesh, blueprint = program.layout.mesh, program.objective.blueprint
    slots, counted = slots_for(program.config, program.skeleton, mesh.shape)
    engine = Engine(blueprint, mesh, slots=slots, capacity=capacity_for(blueprint.config, 16, 16))
    assert shard_bytes(engine.state_shapes.layers) == counted


def test_a_microbatch_is_sized_by_a_devices_own_tokens():
    config = load_config(["mesh={context:4}", "batch_size=auto", "seq_len=4096"])
    mesh = config.mesh_shape.axes
    fitted = fitting.in_microbatches(fitting.assumed(config, mesh), mesh)
    assert (fitted.batch_size, fitted.accumulate) == (8, 2)


def test_a_length_that_is_auto_suits_the_axis():
    least = ["batch_size=1", "model.remat=full"]  # Only shorter rows can save more memory.
    config = load_config(["mesh={context:3}", "seq_len=auto", "model.context=1000", *least])
    assert fitting.row_length(config, 10**9, 500).seq_len == 513
    longest = fitting.row_length(config, 10**9, 5000)
    assert longest.seq_len == 999
    assert fitting.smaller(longest, {}).seq_len == 384


@pytest.mark.slow
def test_twenty_steps_of_every_mixer_on_packed_rows_agree_with_one_device():
    model = "model=tiny_latent model.layers=3 model.mixers=[deltanet,latent,attention] "
    model += "model.kv_heads=1 model.heads=2 model.sliding_window=5 model.attention_sinks=true "
    model += "model.experts=4 model.experts_per_token=2 model.dense_layers=[0,1]"
    entries = np.frombuffer(prose(20 * 8 * 33).encode(), np.uint8).astype(np.int32)
    entries[np.random.default_rng(0).random(len(entries)) < 0.06] |= flags.FIRST | flags.UNSCORED

    def losses(*settings):
        own = ["precision=fp32", "seq_len=32", "data.pack=true", *model.split(), *settings]
        program = small_program(*own)
        state, window = program.init(), program.empty_window()
        for rows in entries.reshape(20, -1):
            state, window, metrics = program.step(state, window, program.place(rows))
            yield float(metrics.loss)

    wanted = list(losses())
    assert wanted[-1] < wanted[0] - 1
    split = losses("mesh={data:2,context:4}", "model.remat=attention")
    np.testing.assert_allclose(list(split), wanted, atol=1e-4)


@pytest.mark.slow
def test_a_run_evaluates_and_resumes_with_and_without_the_axis(cli, corpus):
    run = [*SMALL, "model.layers=1", "precision=fp32", f"data.path={corpus}", "log.every=1"]
    run += ["eval.every=2", "optimizer.schedule=constant", "optimizer.warmup_steps=0"]
    legs = [("whole", "1x1", 6), ("run", "1x1", 2), ("run", "{context:4}", 4), ("run", "1x1", 6)]
    for name, mesh, steps in legs:
        outcome = cli("train", *run, f"run_dir={name}", f"mesh={mesh}", f"steps={steps}")
        assert outcome.code == 0, outcome.err
    assert "resumed at step 4" in outcome.out
    for key, count in (("loss", 6), ("val_loss", 3)):
        got, want = ([x[key] for x in read_metrics(name) if key in x] for name in ("run", "whole"))
        assert len(got) >= count and got == pytest.approx(want, abs=1e-5)
    scored = ["eval", "run", "--data", corpus, "--seq-len", "30", "--json", "--mesh"]
    whole, split = (json.loads(cli(*scored, mesh).out)["loss"] for mesh in ("1x1", "{context:4}"))
    assert split == pytest.approx(whole, abs=1e-5)


@pytest.mark.slow
def test_a_compact_state_trains_and_is_saved_as_along_data():
    settings = ["model.layers=1", "precision=fp32", "optimizer.compact=true"]
    split, whole = (small_program(*settings, f"mesh={x}") for x in ("{data:2,context:2}", "4x1"))
    assert shard_bytes(split.state_shapes) == shard_bytes(whole.state_shapes)
    (state, losses), wanted = train_steps(split, 12), train_steps(whole, 12)[1]
    np.testing.assert_allclose(losses, wanted, atol=0.002 * (wanted[0] - wanted[-1]))
    jax.tree.map(np.testing.assert_array_equal, through_the_host(split, state)[:3], state[:3])
