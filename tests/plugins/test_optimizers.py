"""Any Optax transformation's state is stored by its tree path, and comes back whole."""

import shutil

import jax
import numpy as np
import optax
import pytest

import fp8train
from fp8train.kernels.lowering import Lowering
from fp8train.models.stored import Parameter
from fp8train.optim.orthogonal import orthogonalized
from fp8train.runs.checkpoint.assembly import Assembly
from fp8train.runs.checkpoint.items import stored_shapes
from tests.helpers import batch_for, small_program, through_the_host, train_steps

ODD = {
    "factored": lambda rate: optax.adafactor(rate, min_dim_size_to_factor=2),
    "with a random key": lambda rate: optax.noisy_sgd(rate, key=0),
    "with a boolean": lambda rate: optax.apply_if_finite(optax.adam(rate, mu_dtype="bfloat16"), 3),
}


def program_with(build, *settings):
    fp8train.register_optimizer("odd", lambda config, schedule: build(schedule))
    return small_program("optimizer.name=odd", "precision=fp32", "model.layers=1", *settings)


def bits(state):
    def one(x):
        key = jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
        return x.dtype, np.asarray(jax.random.key_data(x) if key else x).tobytes()

    return list(map(one, jax.tree.leaves(state[:3])))


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * (x != "factored")) for x in ODD]
)
def test_an_odd_state_comes_back_whole(name):
    program = program_with(ODD[name], "mesh=2x1")
    state = train_steps(program, 2)[0]
    assert bits(through_the_host(program, state)) == bits(state) != bits(program.init())


def test_a_moment_is_sharded_and_stored_like_its_weight():
    program = program_with(optax.lion, "mesh=2x2")
    stored = stored_shapes(program)
    assert {f"0.mu.{name}": x for name, x in stored["weights"].items()}.items() < stored[
        "optimizer"
    ].items()
    assert program.shardings.optimizer[0].mu == program.shardings.weights


def test_a_first_state_that_copies_the_weights_copies_the_loaded_ones():
    program = program_with(lambda rate: optax.contrib.schedule_free(optax.sgd(rate), rate))
    ones = Assembly(program)(
        lambda shapes: jax.tree.map(lambda x: np.ones(x.shape, x.dtype), shapes), ["weights"]
    )
    assert all((x == 1).all() for x in ones.optimizer.z.values())


def test_the_rate_follows_the_runs_step_past_skipped_ones():
    settings = ["optimizer.clip_norm=null", "optimizer.warmup_steps=10", "optimizer.lr=1"]
    program = program_with(optax.sgd, *settings)
    state = program.init()
    counters = state.counters._replace(step=state.counters.step + 6)  # Optax's own count is 0.
    before = jax.device_get(state.weights)
    after, _, metrics = program.step(state._replace(counters=counters), {}, batch_for(program))
    moved = optax.tree.norm(optax.tree.sub(after.weights, before))
    assert float(metrics.lr) == pytest.approx(0.7)
    assert float(moved) == pytest.approx(0.7 * float(metrics.grad_norm), rel=1e-4)


@pytest.mark.slow
def test_another_optimizers_state_is_not_taken_for_ones_own(cli, tiny, tmp_path):
    """Though its arrays have the names of AdamW's."""
    fp8train.register_optimizer("odd", lambda config, schedule: optax.scale_by_adam(0.5, 0.5))
    assert cli(*tiny, "steps=2", "run_dir=a").code == 0
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    assert "starts anew" not in cli(*tiny, "steps=3", "run_dir=a").err
    assert "so odd starts anew" in cli(*tiny, "steps=3", "run_dir=b", "optimizer.name=odd").err


def test_muon_orthogonalizes_a_matrix_that_declares_only_its_role():
    x = np.random.default_rng(0).standard_normal((1, 8, 32), np.float32)
    x *= np.geomspace(1, 0.05, 8, dtype=np.float32)[None, :, None]
    parameter = Parameter.of("layers.own.table", x.shape, role="matrix")
    unit = orthogonalized(jax.numpy.asarray(x), parameter, 5, Lowering.CPU)
    singular = np.linalg.svd(np.asarray(unit)[0], compute_uv=False)
    assert singular.max() < 2 * singular.min()
