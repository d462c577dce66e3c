"""Attention and the delta rule on split rows, against their textbook forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.context_balance import pairs_by_device
from fp8train.config.mesh import MeshShape, Rules
from fp8train.kernels import attention, delta_rule
from fp8train.kernels.attention_forms import MASKED_CUDNN, PALLAS, cudnn_attention
from fp8train.kernels.choice import Kernels
from fp8train.kernels.lowering import Lowering
from fp8train.parallel.context import delayed, per_part
from fp8train.parallel.devices import local_mesh
from fp8train.parallel.layout import Layout
from fp8train.precision.backend import Backend
from tests.kernels.test_flash import documents

RULES = Rules(batch=("data",), heads=("model",))


def layout_of(mesh):
    return Layout(local_mesh(MeshShape.parse(mesh)), RULES)


def with_gradients(function):
    def both(g, *arrays):
        result, pullback = jax.vjp(function, *arrays)
        return result, *pullback(g)

    return both


def textbook(q, k, v, sinks, reach):
    """Attention from the whole matrix of scores, with the sinks as one more column."""
    behind = np.arange(q.shape[1])[:, None] - np.arange(q.shape[1])
    visible = ((behind >= 0) & (behind <= reach[:, :, None]))[:, None, None]
    scores = jnp.einsum("bqhgd,bkhd->bhgqk", q, k) / q.shape[-1] ** 0.5
    weights = jnp.where(visible, jnp.exp(scores), 0)
    weights /= weights.sum(-1, keepdims=True) + jnp.exp(sinks)[None, :, :, None, None]
    return jnp.einsum("bhgqk,bkhd->bqhgd", weights, v)


@pytest.mark.parametrize(
    ("mesh", "heads", "group", "packed", "window", "form"),
    [
        ("{data:2,context:2,model:2}", 12, 1, True, None, None),  # by key head, one and then two
        ("{context:4}", 2, 4, False, 9, None),  # by both kinds of head, in two halves
        ("{context:8}", 2, 3, False, None, None),  # in four stripes
        ("{context:6}", 1, 2, True, 20, None),  # in three, and a row at a time
        pytest.param("{context:4}", 1, 2, True, None, PALLAS, marks=pytest.mark.slow),
    ],
)
def test_attention_and_its_gradients(mesh, heads, group, packed, window, form, monkeypatch):
    """The rows take several blocks of queries, and most of the meshes do not divide them."""
    monkeypatch.setattr(attention, "BLOCK", 8)
    rng, length = np.random.default_rng(0), 202
    shapes = [(heads, group, 4), (heads, group, 8), (heads, 8), (heads, 4)]
    arrays = [rng.normal(size=(2, length, *x)).astype("f4") for x in shapes]
    arrays.append(rng.normal(size=(heads, group)).astype("f4"))
    positions = documents(rng, 2, length, 40 if packed else 1e9)
    backend = Backend(Lowering.CPU, Kernels.INTERPRETED, (form,) if form else ())

    def split(q, k, v, sinks):
        return backend.attend(q, k, v, positions if packed else None, window, sinks)

    reach = np.minimum(positions, window or length)
    wanted = jax.jit(with_gradients(lambda *x: textbook(*x, reach)))(*arrays)
    for got, want in zip(layout_of(mesh).jit(with_gradients(split))(*arrays), wanted, strict=True):
        np.testing.assert_allclose(got, want, atol=3e-5)


def test_the_masks_that_cudnn_gets_for_a_stripe_and_the_inputs_of_its_trial():
    shapes = [(1, 96, 2, 2, 8), (1, 288, 2, 8), (1, 288, 2, 8), (1, 96)]
    q, k, v, reach = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes)
    (*sides, _, reach), _ = MASKED_CUDNN.trial_inputs(64, q, k, v, None, reach, window=None)
    q, k, v = (np.random.default_rng(n).normal(size=x.shape) for n, x in enumerate(sides))
    assert k.shape[1] == 3 * q.shape[1] == 3 * reach.shape[1] < 288

    def masked(q, k, v, mask, _):
        return jax.nn.dot_product_attention(q, k, v, mask=mask)

    whole = textbook(q.repeat(3, 1), k, v, np.full((2, 2), -np.inf), reach.repeat(3, 1))
    found = jax.jit(lambda *x: cudnn_attention(*x, None, reach, attend=masked))(q, k, v)
    np.testing.assert_allclose(found, whole[:, 2::3], atol=1e-5)


@pytest.mark.parametrize(("mean", "window"), [(1e9, None), (100, None), (1e9, 50)])
def test_no_device_has_more_scores_than_another(mean, window):
    """In consecutive parts, the last device of a plain row would have 1.9 times the mean."""
    positions = documents(np.random.default_rng(0), 1, 1024, mean)
    total = 2 * (np.minimum(positions, window or 1024) + 1).sum()
    pairs = pairs_by_device(8, 1, 2, positions, window)
    assert pairs.sum() == total and pairs.max() < 1.02 * pairs.mean()


def test_the_delta_rule_carries_its_state_across_devices():
    """Memories are long, so that the last device reads what the first one wrote."""
    rng, axes = np.random.default_rng(0), ("batch", "length", "heads", None, None)
    g, v, q, k = (rng.normal(size=(2, 400, 1, *x)) for x in [(2, 3), (2, 3), (4,), (4,)])
    decay, rate = (rng.uniform(0, most, (2, 400, 1, 2)) for most in (0.004, 0.02))
    arrays = [x.astype("f4") for x in (g, q, k / 2, v, -decay, rate)]
    starts = np.isin(np.arange(800).reshape(2, 400), [0, 400, 480, 650])

    def split(*arrays):
        def local(*own):
            return delta_rule.in_chunks(delta_rule.Updates(*own), Lowering.CPU, ("context",))[:1]

        given = [(x, axes[: x.ndim]) for x in (*arrays, starts)]
        return per_part(local, given, [(v.shape, axes)])[0]

    def by_token(*arrays):
        def one(state, token):
            return delta_rule.one_token(delta_rule.Updates(*token), state)[::-1]

        tokens = [x.swapaxes(0, 1)[:, :, None] for x in (*arrays, starts)]
        return jax.lax.scan(one, jnp.zeros((2, 1, 2, 4, 3)), tokens)[1][:, :, 0].swapaxes(0, 1)

    found = layout_of("{context:5}").jit(with_gradients(split))(*arrays)
    for got, want in zip(found, jax.jit(with_gradients(by_token))(*arrays), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-5 * np.abs(want).max())


@pytest.mark.parametrize("length", [8, 21])
def test_a_delay_reaches_across_parts_that_are_shorter_than_it(length):
    x = np.arange(1, 2 * length + 1).reshape(2, length)
    found = layout_of("{context:4}").jit(lambda x: delayed(x, ("batch", "length"), 3))(x)
    padded = np.pad(x, [(0, 0), (3, 0)])
    np.testing.assert_array_equal(found, [padded[:, n : n + length] for n in range(4)])
