"""The mixers by themselves, and in models on a mesh. These need no `transformers`."""

import json
import re
from pathlib import Path

import jax
import numpy as np
import pytest

from fp8train.kernels import attention, delta_rule, flash
from fp8train.kernels.lowering import Lowering
from fp8train.models.transformer import stored_parts
from tests.helpers import SMALL, prose, read_metrics, small_config, small_program
from tests.models.test_packed import random_weights, row

_EXPERTS = "experts=4 experts_per_token=2 expert_width=16 shared_width=16 balance_loss=0"
MODELS = {
    "deltanet": "mixers=[deltanet,attention] deltanet_heads=2 deltanet_value_heads=4 kv_heads=2 "
    "attention_gate=true attention_sinks=true rope_dims=4 qk_norm=true qk_norm_whole=true",
    "latent": f"mixers=[latent] q_rank=16 value_dim=6 {_EXPERTS} dense_layers=[0] mlp_bias=true "
    "sigmoid_router=true expert_groups=2 groups_per_token=1 shared_gate=true",
    "gemma": "layers=3 mixers=[global_attention,attention,global_attention] shared_kv_layers=1 "
    "global_head_dim=16 global_kv_heads=2 global_keys_as_values=true value_norm=true "
    "sliding_window=5 layer_embedding_width=4 shared_kv_double_mlp=true logit_cap=5",
}


def settings(name):
    return [f"model.{setting}" for setting in MODELS[name].split()]


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_packed_rows_on_a_mesh_agree_with_single_documents_on_one_device(name):
    common = ["precision=fp32", *settings(name), "unroll=false"]
    plain = small_program(*common, "seq_len=40", "mesh=1x1")
    packed = small_program(*common, "seq_len=88", "batch_size=4", "mesh=4x2", "data.pack=true")
    documents = np.random.default_rng(0).integers(256, size=(8, 41), dtype=np.int32)
    pairs = documents.reshape(4, 2, -1).tolist()  # The second spans two of DeltaNet's chunks.
    rows = np.stack([row((a, 1), (b, 1), length=89, filler=7) for a, b in pairs])
    weights = random_weights(plain)

    def passes(program, rows):
        run = program.jit(lambda weights, batch: program.gradients(weights, {}, batch)[:2])
        terms, grads = jax.device_get(run(weights, program.place(rows)))
        return grads | {"loss": terms["loss"]}

    found, wanted = passes(packed, rows), passes(plain, documents)
    for key, x in wanted.items():
        assert np.abs(x).max() > 1e-4, key
        np.testing.assert_allclose(found[key], x, atol=1e-4 * min(np.abs(x).max(), 1), err_msg=key)


@pytest.mark.parametrize("name", MODELS)
def test_a_config_counts_the_matrices_that_its_model_has(name):
    model = small_config(*settings(name)).model
    parts = (part for part in stored_parts(model).values() if part.role in ("matrix", "table"))
    assert model.matrix_parameters == sum(np.prod(part.layers + part.shape) for part in parts)


@pytest.mark.parametrize("name", MODELS)
def test_each_projection_has_adapters_whose_product_has_its_shape(name):
    skeleton = small_program(*settings(name), "lora.rank=3").skeleton
    stored = jax.eval_shape(skeleton.split, skeleton.weight_shapes)
    for part in (part for part in skeleton.parts.values() if part.role == "matrix"):
        a, b = (stored[part.name + end].shape for end in (".lora_a", ".lora_b"))
        assert a[:-1] + b[2 + part.by_expert :] == part.layers + part.shape, part.name


@pytest.mark.parametrize("alike", [False, True])
def test_the_chunks_follow_the_delta_rule_token_by_token(alike):
    """Keys that are `alike`, and never decay, are the worst case for a chunk's triangular solve."""
    rng, (rows, length, heads, group) = np.random.default_rng(0), (2, 150, 2, 2)
    q, k = rng.normal(size=(2, rows, length, heads, 6)) + 30 * alike
    q, k = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in (q, k))
    v = rng.normal(size=(rows, length, heads, group, 5))
    rate, decay = rng.uniform(0.9 * alike, 1, v.shape[:-1]), -rng.exponential(size=v.shape[:-1])
    decay *= 0.1 * (not alike)
    starts = np.stack([np.isin(np.arange(length), own) for own in ([0, 5, 6, 64, 100], [0])])

    wanted, state = np.zeros(v.shape), np.zeros((rows, heads, group, 6, 5))
    for b, t, h, g in np.ndindex(rate.shape):
        own = state[b, h, g] * np.exp(decay[b, t, h, g]) * (not starts[b, t])
        own += np.outer(k[b, t, h], rate[b, t, h, g] * (v[b, t, h, g] - k[b, t, h] @ own))
        wanted[b, t, h, g], state[b, h, g] = q[b, t, h] @ own, own

    tokens = delta_rule.Updates(*map(np.float32, (q, k, v, decay, rate)), starts)
    mixed, last = jax.jit(delta_rule.in_chunks, static_argnums=1)(tokens, Lowering.CPU)
    np.testing.assert_allclose(mixed, wanted, atol=2e-5)
    np.testing.assert_allclose(last, state, atol=2e-5)


@pytest.mark.parametrize("window", [None, 3])
def test_blocks_take_only_the_keys_that_they_need(monkeypatch, window):
    rng, length = np.random.default_rng(0), 300
    q, k, v = (np.float32(rng.normal(size=(1, length, 1, *x))) for x in [(2, 4), (4,), (3,)])
    monkeypatch.setattr(attention, "BLOCK", 32)
    monkeypatch.setattr(attention, "_STRETCHED_ABOVE", 64)
    sinks, behind = np.float32([[0.5, -1]]), np.arange(length)[:, None] - np.arange(length)
    weights = np.exp(np.einsum("qgd,kd->qgk", q[0, :, 0], k[0, :, 0]) / 2)
    weights *= ((behind >= 0) & (behind <= (window or length)))[:, None]
    wanted = weights @ v[0, :, 0] / (weights.sum(-1) + np.exp(sinks))[..., None]
    v[0, -1] = np.nan  # It would spread to each block that multiplied it, even by zero.
    mixed = attention.blockwise_attention(q, k, v, Lowering.CPU, None, window, sinks)
    np.testing.assert_allclose(mixed[0, :224, 0], wanted[:224], atol=1e-5)


def test_our_kernel_takes_sinks_in_both_passes():
    rng, reach = np.random.default_rng(0), np.int32(np.r_[:100, :60])[None]
    q, k, v, g = (np.float32(rng.normal(size=(1, 160, heads, 8))) for heads in (2, 1, 1, 2))

    def ours(q, k, v, sinks):
        return flash.attention(q, k, v, reach, True, sinks)

    def plain(q, k, v, sinks):
        how = (Lowering.CPU, reach, None, sinks[None])
        return attention.blockwise_attention(q[:, :, None], k, v, *how)[:, :, 0]

    def passes(function):
        mixed, pullback = jax.vjp(function, q, k, v, np.float32([2, -1]))
        return mixed, *pullback(g)

    for found, wanted in zip(*(jax.jit(passes, static_argnums=0)(f) for f in (ours, plain))):  # noqa: B905
        np.testing.assert_allclose(found, wanted, atol=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "how"),
    [
        ("latent", "precision=fp8 model.remat=full"),
        ("gemma", "precision=fp8_block lora.rank=2 optimizer=muon"),
    ],
)
def test_it_learns_in_fp8_and_its_cache_scores_as_its_rows_do(cli, corpus, name, how):
    short = [
        *SMALL,
        f"data.path={corpus}",
        "steps=30",
        "optimizer.lr=0.02",
        "mesh=1x1",
        "unroll=false",
    ]
    outcome = cli("train", *short, *settings(name), *how.split(), "run_dir=run")
    assert outcome.code == 0 and re.search(r"(\d+) of \1 projection matmuls in FP8", outcome.out)
    losses = [row["loss"] for row in read_metrics(Path("run"))]
    assert losses[-1] < losses[0] - 0.1  # Adapters can teach a random head only a little.
    Path("held.txt").write_text(prose(200))
    scores = (
        cli("eval", "run", "--data", "held.txt", "--json", *x) for x in ([], ["--cache=bf16"])
    )
    whole, cached = (json.loads(x.out)["loss"] for x in scores)
    assert cached == pytest.approx(whole, rel=0.01)
