import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from fp8train.config.schema import OptimizerConfig
from fp8train.models.stored import Parameter
from fp8train.optim.optimizer import ModelInfo, apply_gradients, transformation
from fp8train.optim.schedule import schedule_for
from fp8train.runs.state import is_calibrated
from tests import reference
from tests.helpers import batch_for, small_program, started, train_steps

FP8_IN_FLOAT32 = ["precision.dtype=float32", "precision.history=4"]


@pytest.fixture(scope="module")
def program():
    return small_program(*FP8_IN_FLOAT32)


@pytest.fixture(scope="module")
def spread_out():
    return small_program(*FP8_IN_FLOAT32, "mesh=4x2", "accumulate=2", "model.remat=full")


def test_the_state_is_born_sharded_and_the_step_takes_it_over(spread_out):
    state = started(spread_out)
    for arrays in (state.weights, state.optimizer.mu, state.optimizer.nu):
        kernel = arrays["layers.mlp.gate_up.kernel"]
        assert kernel.addressable_shards[0].data.size == kernel.size // 8
    spread_out.step(state, spread_out.empty_window(), batch_for(spread_out))
    assert all(x.is_deleted() for x in jax.tree.leaves(state))


def test_sharding_accumulation_and_remat_leave_the_scales_as_they_are(program, spread_out):
    def after_one_step(each):
        # The same scales go in, so that both programs round alike.
        scales = jax.device_put(jax.device_get(started(program).scales), each.shardings.scales)
        state = each.init()._replace(scales=scales)
        return jax.device_get(each.step(state, each.empty_window(), batch_for(each))[:2])

    (plain, plain_seen), (spread, spread_seen) = map(after_one_step, (program, spread_out))
    jax.tree.map(np.testing.assert_array_equal, spread.scales, plain.scales)
    for site, seen in spread_seen.items():
        np.testing.assert_array_equal(seen.elements[:, ::2], plain_seen[site].elements[:, ::2])
    assert (plain.scales["layers.mlp.down.scales.history"][..., 2:] == 0).all()


def test_calibration_sets_every_scale_before_the_first_step(program):
    assert not is_calibrated(program.init())
    state = started(program)
    assert is_calibrated(state)
    for layer, kernel in enumerate(np.asarray(state.weights["layers.mlp.down.kernel"])):
        want = reference.scale(reference.binned(np.abs(kernel).max()), reference.E4M3)
        assert state.scales["layers.mlp.down.scales.scale"][layer, 1] == want


def test_fp8_stays_close_to_float32_and_rounds_more_than_bfloat16(program):
    both = (program, small_program("precision=fp32"))
    fp8, wide = (np.array(train_steps(p, 10)[1]) for p in both)
    assert 1e-4 < np.abs(fp8 - wide).max() < 0.05
    # Adam's first moment after one step is a tenth of the gradient. E5M2 alone costs it 5%.
    name = "layers.attention.qkv.kernel"
    fp8, wide = (np.asarray(train_steps(p, 1)[0].optimizer.mu[name]) for p in both)
    assert 0.04 < np.linalg.norm(fp8 - wide) / np.linalg.norm(wide) < 0.4


def test_a_step_that_is_not_finite_changes_nothing_and_is_counted(program):
    state = started(program)
    sound = np.array(state.weights["head"])
    state.weights["head"] = jax.device_put(sound * np.inf, program.shardings.weights["head"])
    window, before = program.empty_window(), jax.tree.map(np.array, state[:3])
    for count in (1, 2):
        state, window, metrics = program.step(state, window, batch_for(program))
        assert (metrics.skipped, metrics.skipped_in_a_row) == (count, count)
    jax.tree.map(np.testing.assert_array_equal, state[:3], before)

    state.weights["head"] = jax.device_put(sound, program.shardings.weights["head"])
    state, _, metrics = program.step(state, window, batch_for(program))
    assert (state.counters.step, metrics.skipped, metrics.skipped_in_a_row) == (3, 2, 0)
    assert not np.array_equal(state.weights["head"], sound)


def test_the_update_is_optaxs_clipped_adamw():
    config = OptimizerConfig(lr=0.01, weight_decay=0.3, clip_norm=2.0)
    rng = np.random.default_rng(0)
    ours = theirs = {"kernel": jnp.ones((3, 3)), "norm.weight": jnp.ones(3)}
    decayed = {"kernel": True, "norm.weight": False}
    roles = {"kernel": "matrix", "norm.weight": "gain"}
    model = ModelInfo(
        {name: Parameter.of(name, x.shape, role=roles[name]) for name, x in ours.items()}
    )
    adamw = optax.chain(
        optax.clip_by_global_norm(2.0), optax.adamw(0.01, b2=0.95, weight_decay=0.3, mask=decayed)
    )
    moments, their_state = transformation(config).init(ours), adamw.init(theirs)
    for size in (0.1, 10.0, 0.1):
        grads = {name: jnp.float32(size * rng.normal(size=w.shape)) for name, w in ours.items()}
        ours, moments = apply_gradients(
            config, ours, moments, grads, grad_norm=optax.tree.norm(grads), rate=0.01, model=model
        )
        updates, their_state = adamw.update(grads, their_state, theirs)
        theirs = optax.apply_updates(theirs, updates)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-6), ours, theirs)


@pytest.mark.parametrize(
    ("settings", "steps", "want"),
    [
        ({"schedule": "constant", "warmup_steps": 2}, 4, [4, 8, 8, 8]),
        ({"schedule": "cosine", "warmup_steps": 2, "min_lr": 0}, 5, [4, 8, 8, 6, 2]),
        ({"schedule": "cosine", "decay_steps": 2, "min_lr": 2}, 4, [8, 5, 2, 2]),
        ({"schedule": "wsd", "decay_steps": 4, "min_lr": 0}, 6, [8, 8, 8, 6, 4, 2]),
        ({"schedule": "wsd"}, 1, [8]),
    ],
)
def test_schedules(settings, steps, want):
    config = OptimizerConfig(lr=8.0, **settings).resolved(steps)
    np.testing.assert_allclose(schedule_for(config, steps)(jnp.arange(steps)), want, 1e-6)
