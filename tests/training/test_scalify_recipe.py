import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fp8train
from fp8train.runs.checkpoint.manifest import read_manifest
from tests.helpers import (
    SMALL,
    batch_for,
    curve,
    equations,
    read_metrics,
    scalars,
    small_program,
    through_the_host,
    train_steps,
)

pytestmark = pytest.mark.usefixtures("shared_programs")


@pytest.mark.parametrize(
    ("model", "e4m3", "e5m2"),
    [([], 4 * 2, 4), (["model=mlp", "seq_len=1"], 3 + 2, 3)],  # The MLP's last weight stays wide.
)
def test_the_gradients_jaxpr_rounds_on_both_passes_and_needs_no_fallback(model, e4m3, e5m2):
    program = small_program("precision=scalify", *model)

    def gradient(weights, batch):
        return program.gradients(weights, {}, batch, probing=False)

    shapes = (program.state_shapes.weights, program.batch_shape)
    jaxpr = jax.make_jaxpr(gradient)(program.skeleton.weight_shapes, shapes[1]).jaxpr
    formats = [
        e.params["fmt"].dtype for e in equations(jaxpr) if e.primitive.name == "fp8train_round"
    ]
    assert (formats.count(jnp.float8_e4m3fn), formats.count(jnp.float8_e5m2)) == (e4m3, e5m2)
    jax.eval_shape(fp8train.scalify(gradient, strict=True), *shapes)


@pytest.mark.slow
def test_a_sharded_run_in_float16_follows_float32():
    program = small_program("precision=scalify", "mesh=2x2", "accumulate=2", "model.remat=full")
    state, losses = train_steps(program, 20)
    for held in (state.weights, state.optimizer.mu, state.optimizer.nu):
        kernel = held["layers.mlp.gate_up.kernel"]
        assert kernel.dtype == jnp.float16
        assert kernel.data.addressable_shards[0].data.size == kernel.size // 4
        assert np.log2(float(kernel.scale)).is_integer()
    exact = small_program("precision=fp32")
    assert 1e-4 < np.abs(np.subtract(losses, train_steps(exact, 20)[1])).max() < 0.05
    # Adam's first moment after one step is a tenth of the gradient. E5M2 alone costs it 5%.
    moments = (train_steps(p, 1)[0].optimizer.mu for p in (program, exact))
    got, want = (
        np.asarray(fp8train.as_array(x["layers.attention.qkv.kernel"], "float32")) for x in moments
    )
    assert 0.04 < np.linalg.norm(got - want) / np.linalg.norm(want) < 0.4

    jax.tree.map(np.testing.assert_array_equal, through_the_host(program, state)[:3], state[:3])

    state.weights["head"].data = state.weights["head"].data * jnp.nan
    before = jax.tree.map(np.array, state[:3])
    state, _, metrics = program.step(state, program.empty_window(), batch_for(program))
    assert metrics.skipped == 1
    jax.tree.map(np.testing.assert_array_equal, state[:3], before)


def test_the_types_of_weights_and_moments_are_settings():
    settings = ["precision.weights=float32", "precision.scale_dtype=float8_e8m0fnu"]
    state = small_program("precision=scalify", "precision.moments=bfloat16", *settings).state_shapes
    weight, moment = state.weights["head"], state.optimizer.nu["head"]
    assert (weight.dtype, moment.dtype) == (jnp.float32, jnp.bfloat16)
    assert weight.scale.dtype == jnp.float8_e8m0fnu


@pytest.mark.slow
def test_it_logs_its_scales_and_resumes_bit_for_bit(cli, corpus, tmp_path):
    command = ["train", *SMALL, "model.layers=1", "precision=scalify", "mesh=1x1", "steps=8"]
    command += [f"data.path={corpus}", "log.every=1", "checkpoint.every=4"]
    assert cli(*command, "run_dir=whole").code == 0
    shutil.copytree("whole", "cut", ignore=shutil.ignore_patterns("8", "summary.json"))
    assert "resumed at step 4" in cli(*command, "run_dir=cut").out
    assert curve("cut") == curve("whole")
    ours, theirs = (read_manifest(tmp_path / run / "checkpoints/8") for run in ("cut", "whole"))
    assert ours.arrays == theirs.arrays
    assert "nu.embedding" in ours.arrays["scales"]

    tags = scalars(tmp_path / "whole")
    assert sum(tag.startswith("underflow/") for tag in tags) == 4 * 3
    amax, scale = (tags[f"{s}/mlp.down/input/layer_00"][-1].value for s in ("amax", "scale"))
    assert 128 <= amax * scale <= 256  # The gated input is rescaled to just below E4M3's 448.
    assert read_metrics("whole")[-1]["val_loss"] < read_metrics("whole")[0]["loss"]
