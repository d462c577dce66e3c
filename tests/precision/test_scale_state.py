"""Each known way to corrupt delayed scaling's state, and the right value in its place."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

import fp8train
from fp8train.numerics.observation import summarize
from fp8train.parallel.devices import local_mesh
from tests import reference

WEIGHT = 0.5


def new_layer(**settings):
    """A layer whose kernel is `WEIGHT` times the identity."""
    recipe = fp8train.DelayedScaling(dtype="float32", **{"history": 4} | settings)
    kernel = lambda key, shape, dtype: WEIGHT * jnp.eye(4)  # noqa: E731
    return fp8train.Linear(4, 4, recipe=recipe, kernel_init=kernel, rngs=nnx.Rngs(0))


def peaked(amax, rows=8):
    """A tensor whose amax is in its last row alone."""
    return jnp.full((rows, 4), amax / 8, jnp.float32).at[-1, -1].set(-amax)


def one_use(layer, x, g):
    """A loss whose gradient at the layer's output is `g`."""
    return (layer(x) * g).sum()


@nnx.jit(static_argnums=1)
def step(model, loss, *args):
    _, grads, observations = fp8train.value_and_grad(loss)(model, *args)
    fp8train.update_scales(model, observations)
    return grads, observations


def assert_one_step_saw(layer, x_amax, g_amax):
    amaxes = [reference.binned(amax) for amax in (x_amax, WEIGHT, g_amax)]
    state = layer.scale_state()
    np.testing.assert_array_equal(state["history"], [[amax, 0, 0, 0] for amax in amaxes])
    np.testing.assert_array_equal(
        state["scale"], list(map(reference.scale, amaxes, reference.FORMATS))
    )


@pytest.mark.parametrize(("margin", "history"), [(0, 4), (3, 1)])
@settings(max_examples=20)
@given(st.lists(st.tuples(*[st.floats(2.0**-40, 2.0**40, width=32)] * 2), min_size=6, max_size=8))
def test_scales_follow_the_recipe_in_numpy(margin, history, amaxes):
    layer, seen = new_layer(margin=margin, history=history), []
    for x_amax, g_amax in amaxes:
        step(layer, one_use, peaked(x_amax), peaked(g_amax))
        seen.append([reference.binned(amax) for amax in (x_amax, WEIGHT, g_amax)])
        window = np.max(seen[-history:], axis=0)
        want = [
            reference.scale(a, f, margin) for a, f in zip(window, reference.FORMATS, strict=True)
        ]
        np.testing.assert_array_equal(layer.scale_state()["scale"], want)


def test_a_scale_is_delayed_so_a_sudden_rise_is_clipped_and_counted():
    layer = new_layer()
    step(layer, one_use, peaked(1.0), peaked(1.0))
    assert layer(peaked(4.0))[-1, -1] == pytest.approx(-WEIGHT)
    _, observations = step(layer, one_use, peaked(4.0), peaked(1e-12))
    summary = summarize(observations[""])
    np.testing.assert_array_equal(summary.overflows, [1, 0, 0])
    np.testing.assert_array_equal(summary.underflows, [0, 0, 32])


def reused(layer, xs, gs):
    return sum(one_use(layer, x, g) for x, g in zip(xs, gs, strict=True))


def scanned(layer, xs, gs):
    return jax.lax.scan(lambda total, xg: (total + one_use(layer, *xg), None), 0.0, (xs, gs))[0]


def mapped(layer, xs, gs):
    return jax.vmap(lambda x, g: one_use(layer, x, g))(xs, gs).sum()


def rematerialized(layer, xs, gs):
    return jax.checkpoint(reused)(layer, xs, gs)


def sharded(layer, xs, gs):
    rows = jax.NamedSharding(local_mesh((4, 2)), jax.P(None, "data", "model"))
    return reused(layer, *jax.lax.with_sharding_constraint((xs, gs), rows))


def shard_mapped(layer, xs, gs):
    rows = jax.P(None, "data")
    return jax.shard_map(
        lambda layer, xs, gs: jax.lax.psum(reused(layer, xs, gs), "data"),
        mesh=local_mesh((4, 1)),
        in_specs=(jax.P(), rows, rows),
        out_specs=jax.P(),
    )(layer, xs, gs)


USES = (
    jnp.stack([peaked(a) for a in (3.1, 5.3, 2.0)]),
    jnp.stack([peaked(a) for a in (0.7, 0.1, 0.2)]),
)


@pytest.mark.parametrize("loss", [reused, scanned, mapped, rematerialized, sharded, shard_mapped])
def test_many_uses_give_one_update_with_the_largest_amax(loss):
    layer = new_layer()
    _, observations = step(layer, loss, *USES)
    assert_one_step_saw(layer, 5.3, 0.7)
    assert summarize(observations[""]).elements[0] == USES[0].size


def test_accumulated_microbatches_give_one_update_with_the_largest_amax():
    layer = new_layer()
    each = [
        nnx.jit(fp8train.value_and_grad(one_use))(layer, x, g)[2]
        for x, g in zip(*USES, strict=True)
    ]
    fp8train.update_scales(layer, jax.tree.map(lambda *parts: sum(parts), *each))
    assert_one_step_saw(layer, 5.3, 0.7)


def test_stacked_layers_keep_their_own_scales():
    stack = nnx.vmap(lambda _: new_layer())(jnp.arange(3))

    def loss(stack, xs, gs):
        return jax.lax.scan(
            lambda total, each: (total + one_use(*each), None), 0.0, (stack, xs, gs)
        )[0]

    step(stack, loss, *USES)
    for index, amaxes in enumerate([(3.1, 0.7), (5.3, 0.1), (2.0, 0.2)]):
        assert_one_step_saw(jax.tree.map(lambda x, index=index: x[index], stack), *amaxes)


def test_a_branch_not_taken_keeps_its_state():
    def loss(layer, taken, x):
        return jax.lax.cond(taken, lambda: one_use(layer, x, peaked(0.7)), x.sum)

    layer = new_layer()
    step(layer, loss, True, peaked(3.1))
    step(layer, loss, False, peaked(900.0))
    assert_one_step_saw(layer, 3.1, 0.7)


def test_clipping_and_decay_never_reach_the_scales():
    layer = new_layer()
    harsh = optax.chain(optax.clip_by_global_norm(1e-9), optax.adamw(1.0, weight_decay=0.5))
    optimizer = nnx.Optimizer(layer, harsh, wrt=nnx.Param)
    grads, _ = step(layer, one_use, peaked(3.1), peaked(0.7))
    optimizer.update(layer, grads)
    assert list(grads) == ["kernel"]
    assert_one_step_saw(layer, 3.1, 0.7)


@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_an_infinity_shows_in_the_gradient_and_freezes_no_scale(bad):
    layer = new_layer(history=1024)
    step(layer, one_use, peaked(1.0), peaked(1.0))
    grads, _ = step(layer, one_use, peaked(1.0).at[0, 0].set(bad), peaked(1.0))
    assert not jnp.isfinite(grads["kernel"][...]).all()
    assert layer.scale_state()["scale"][0] == 448
    step(layer, one_use, peaked(4.0), peaked(1.0))
    assert layer.scale_state()["scale"][0] == 112


def test_a_zero_tensor_keeps_the_old_scale_even_past_the_window():
    layer = new_layer(history=1)
    step(layer, one_use, peaked(2.0), peaked(1.0))
    for _ in range(2):
        step(layer, one_use, peaked(0.0), peaked(0.0))
    np.testing.assert_array_equal(layer.scale_state()["scale"], [224, 896, 57344])


@pytest.mark.parametrize("amax", [0.0, 1e-44, 2e-38, 1e-36])
def test_a_zero_or_tiny_tensor_gives_nothing_infinite(amax):
    layer = new_layer()
    for _ in range(2):
        grads, _ = step(layer, one_use, peaked(amax), peaked(amax))
        assert all(
            jnp.isfinite(x).all() for x in jax.tree.leaves((grads, layer, layer(peaked(amax))))
        )


def test_the_first_step_takes_its_scales_from_the_tensors_at_hand():
    x, g = peaked(3000.0), peaked(1e-6)  # A scale of 1 would clip the one and lose the other.
    grads, _ = step(new_layer(), one_use, x, g)
    np.testing.assert_allclose(grads["kernel"][...], x.T @ g, rtol=1e-5)
