"""The slot engine, against the trainer's model run on each whole text."""

import jax
import numpy as np
import pytest

from benchmarks.uncached import float32_logits
from fp8train.config.model import ModelConfig
from fp8train.decoding.engine import Engine
from fp8train.decoding.sampling import Sampling
from fp8train.decoding.scheduler import Request, decode
from fp8train.inference.runner import Runner
from fp8train.inference.source import open_source
from fp8train.kernels.lowering import Lowering
from fp8train.models import kv_cache, ring
from fp8train.models.mixers.attention import Attention, Variant
from fp8train.models.transformer import TransformerBlueprint
from fp8train.parallel.devices import local_mesh
from fp8train.precision.recipes.wide import Wide
from tests.pretrained import write_model


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Its first layer sees everything, and its second the last four tokens."""
    return open_source(str(write_model(tmp_path_factory.mktemp("model") / "m", "qwen2")))


def requests_of(lengths):
    rng = np.random.default_rng(0)
    return [Request(rng.integers(256, size=n).tolist(), count) for n, count in lengths]


def run(engine, source, requests):
    weights = engine.decoder.load(*source.load(engine.layout, False))
    return sum(1 for _ in decode(engine, weights, requests))


@pytest.mark.parametrize(("mesh", "slots"), [((1, 1), 3), ((2, 2), 2)])
def test_cached_decoding_gives_the_uncached_tokens(monkeypatch, source, mesh, slots):
    """Whatever the other slots hold. The ring is shorter than some texts, and wraps many times."""
    capacity = 12
    requests = requests_of([(1, 20), (9, 3), (17, 9), (2, 1), (12, 14), (5, 16), (16, 2), (7, 8)])
    engine = Engine(
        TransformerBlueprint(source.model, Wide(dtype="float32")),
        local_mesh(mesh),
        slots=slots,
        capacity=12,
    )
    assert run(engine, source, requests) > 2 * capacity

    # A ring of 12 is a window of 12, which a model with one window cannot say for its first layer.
    def windows(cls, config, layer):
        return Variant((capacity, 4)[layer], config.ropes[layer])

    monkeypatch.setattr(Attention, "variant", classmethod(windows))
    logits = float32_logits(source, 32)
    for request in requests:
        found = logits([*request.prompt, *request.tokens])[len(request.prompt) - 1 : -1]
        assert request.tokens == found.argmax(-1).tolist()
        assert len(request.tokens) == request.max_tokens
        losses = np.log(np.exp(found).sum(-1)) - found.max(-1)
        np.testing.assert_allclose(request.losses, losses, atol=2e-5)
    assert engine.prefill._cache_size() == 1  # One bucket holds all these prompts.


def test_a_draw_depends_on_its_request_and_not_on_its_slot(source):
    def tokens(slots):
        requests = requests_of([(1, 6), (1, 9), (1, 4)])
        requests[2].prompt = requests[0].prompt
        engine, weights = Runner(source, "fp32").engine(slots, 16, None, sampling=Sampling(3.0))
        list(decode(engine, weights, requests))
        return [request.tokens for request in requests]

    alone = tokens(1)
    assert alone == tokens(2)
    assert alone[0][:4] != alone[2]


def test_the_fp8_cache_is_half_the_bytes_and_within_a_rounding_of_each_value():
    model = ModelConfig(layers=2, width=256, heads=2).resolved(256)
    bf16, fp8 = (
        Engine(
            TransformerBlueprint(model, Wide()),
            local_mesh((1, 1)),
            slots=3,
            capacity=10,
            cache_dtype=dtype,
        )
        for dtype in (None, ring.FP8)
    )
    vectors = 2 * 2 * 3 * 2 * 10  # layers, keys and values, slots, heads, tokens
    assert (bf16.cache_bytes, fp8.cache_bytes) == (vectors * 256, vectors * (128 + 4))

    x = np.random.default_rng(0).uniform(0.1, 1, (1, 3, 2, 8)).astype(np.float32)
    x *= np.float32([1e-20, 1, 1e20])[None, :, None, None]
    stored = jax.jit(lambda x: kv_cache.Cached.of(x, ring.FP8, Lowering.CPU))(x)
    error = np.abs(np.float32(stored.numbers()) * stored.scale_inv / x.swapaxes(1, 2) - 1)
    assert 2**-6 < error.max() <= 2**-4


@pytest.mark.parametrize("lowering", [Lowering.CPU, Lowering.NATIVE])
def test_attention_over_an_fp8_cache_is_that_over_its_rounded_values(lowering):
    rng = np.random.default_rng(0)
    q, k, v = (rng.normal(size=s).astype("f") for s in [(2, 1, 3, 2, 8), *[(2, 5, 3, 8)] * 2])
    visible = np.array([[1, 1, 0, 1, 0], [0, 1, 1, 1, 1]], bool)
    layer = jax.jit(lambda: kv_cache.KVCache.of(k, v, ring.FP8, lowering))()
    found = jax.jit(lambda layer: layer.attend(jax.numpy.asarray(q), visible, lowering))(layer)
    k, v = (np.float64(stored.numbers()) * np.float64(stored.scale_inv) for stored in layer)
    weights = np.exp(np.einsum("bhgd,bhkd->bhgk", q[:, 0], k) / 8**0.5) * visible[:, None, None]
    np.testing.assert_allclose(found[:, 0], weights / weights.sum(-1)[..., None] @ v, atol=1e-5)


@pytest.mark.parametrize("tied", [False, True])
def test_the_head_is_held_as_its_dot_takes_it(tmp_path, tied):
    """A transpose of it at each step would nearly halve a CPU's speed."""
    source = open_source(str(write_model(tmp_path / "m", tie_word_embeddings=tied)))
    engine = Engine(
        TransformerBlueprint(source.model, Wide()), local_mesh((1, 1)), slots=8, capacity=4
    )
    weights = engine.decoder.load(*source.load(engine.layout, False))
    vocab, width = source.model.vocab_size, source.model.width
    x = np.ones((8, width), np.float32)
    compiled = jax.jit(engine.decoder.logits).lower(weights, x).compile().as_text()
    assert f"[{vocab},{width}]" in compiled and f"[{width},{vocab}]" not in compiled
