"""Packed documents score as they would alone, and padding leaves no trace."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fp8train.data import flags
from fp8train.kernels import attention
from fp8train.kernels.lowering import Lowering
from fp8train.numerics.observation import summarize
from tests.helpers import small_program

FEATURES = [f"model.{name}=true" for name in ("qkv_bias", "out_bias", "mlp_bias", "qk_norm")]


def random_weights(program):
    rng = np.random.default_rng(0)
    shapes = program.skeleton.weight_shapes
    return {name: np.float32(0.3 * rng.normal(size=x.shape)) for name, x in shapes.items()}


def row(*documents, length=17, filler=0):
    """Each document is its tokens, and how many of them are its prompt."""
    entries = []
    for tokens, prompt in documents:
        marks = [flags.FIRST * (n == 0) | flags.UNSCORED * (n < prompt) for n in range(len(tokens))]
        entries += [token | mark for token, mark in zip(tokens, marks, strict=True)]
    return np.int32(entries + [flags.PADDING | filler] * (length - len(entries)))


A, B, C = ([5, 9, 2, 77, 3, 8, 1], 3), ([4, 4, 200, 6, 31, 12], 1), ([90, 3, 3], 2)


def test_a_packed_batch_has_the_loss_and_gradients_of_its_documents_alone():
    settings = ["precision=fp32", *FEATURES, "model.sliding_window=4"]
    packed, plain = (small_program(*settings, f"data.pack={on}") for on in ("true", "false"))
    weights = random_weights(plain)

    def alone(weights):
        rows = np.int32([tokens + [0] * (7 - len(tokens)) for tokens, _ in (A, B, C)])
        scores = plain.skeleton.assemble(weights, {})(rows).losses()
        return jnp.concatenate([scores[0, 2:6], scores[1, :5], scores[2, 1:2]]).mean()

    batch = np.stack([row(A, B), row(C)])[:, None]  # microbatches of 9 targets and of 1
    terms, grads, _ = jax.jit(lambda w: packed.gradients(w, {}, batch, probing=False))(weights)
    wanted, wanted_grads = jax.jit(jax.value_and_grad(alone))(weights)
    assert terms["loss"] == pytest.approx(float(wanted), rel=1e-6)
    for name, grad in grads.items():
        np.testing.assert_allclose(grad, wanted_grads[name], atol=2e-6, err_msg=name)


@pytest.mark.slow
@pytest.mark.parametrize("features", [FEATURES, []])
def test_padding_stays_out_of_the_fp8_statistics(features):
    program = small_program("precision=fp8", *features, "data.pack=true")
    weights = random_weights(program)
    weights["embedding"][255, 0] = 1e4  # After a norm, larger than any real token's features.
    scales = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), program.state_shapes.scales)

    @jax.jit
    def observe(row):
        seen = program.gradients(weights, scales, row[None, None], probing=True)[2]
        return {name: summarize(x) for name, x in seen.items()}

    tight, padded = observe(row(A, B, length=14)), observe(row(A, B, length=27, filler=255))
    for name, seen in padded.items():
        np.testing.assert_array_equal(seen.amax, tight[name].amax)
        np.testing.assert_array_equal(seen.elements, tight[name].elements)


def test_blocks_of_queries_respect_each_ones_reach(monkeypatch):
    rng = np.random.default_rng(0)
    q, k, v = (np.float32(rng.normal(size=(2, 11, 1, *tail))) for tail in [(1, 4), (4,), (4,)])
    reach = rng.integers(np.arange(11) + 1, size=(2, 11))
    monkeypatch.setattr(attention, "BLOCK", 4)
    mixed = jax.jit(lambda: attention.blockwise_attention(q, k, v, Lowering.CPU, reach))()
    for batch, index in np.ndindex(reach.shape):
        seen = slice(index - reach[batch, index], index + 1)
        weights = np.exp(k[batch, seen, 0] @ q[batch, index, 0, 0] / 2)
        wanted = weights @ v[batch, seen, 0] / weights.sum()
        np.testing.assert_allclose(mixed[batch, index, 0, 0], wanted, atol=1e-5)
