"""The slot engine, against the trainer's model run on each whole text."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from benchmarks.uncached import float32_logits
from fp8train.analysis.target import compile_only_mesh
from fp8train.config.compose import load_config
from fp8train.config.model import ModelConfig
from fp8train.decode import cache, ring
from fp8train.decode.engine import Engine, Feed
from fp8train.decode.in_place import cache_faults
from fp8train.decode.sampling import Sampling
from fp8train.decode.scheduler import Request, decode
from fp8train.inference.runner import Runner
from fp8train.inference.source import open_source
from fp8train.models import portable
from fp8train.precision.recipes.wide import Wide
from fp8train.sharding.devices import local_mesh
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
def test_cached_decoding_gives_the_uncached_tokens(source, mesh, slots):
    """Whatever the other slots hold. The ring is shorter than some texts, and wraps many times."""
    capacity = 12
    requests = requests_of([(1, 20), (9, 3), (17, 9), (2, 1), (12, 14), (5, 16), (16, 2), (7, 8)])
    engine = Engine(source.model, Wide(dtype="float32"), local_mesh(mesh), slots=slots, capacity=12)
    assert run(engine, source, requests) > 2 * capacity

    # A ring of 12 is a window of 12, which a model with one window cannot say for its first layer.
    windows = type("Windows", (ModelConfig,), {"reaches": lambda self, length: [capacity - 1, 3]})
    logits = float32_logits(replace(source, model=windows(**vars(source.model))), 32)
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
        Engine(model, Wide(), local_mesh((1, 1)), slots=3, capacity=10, cache_dtype=dtype)
        for dtype in (None, ring.FP8)
    )
    vectors = 2 * 2 * 3 * 2 * 10  # layers, keys and values, slots, heads, tokens
    assert (bf16.cache_bytes, fp8.cache_bytes) == (vectors * 256, vectors * (128 + 4))

    x = np.random.default_rng(0).uniform(0.1, 1, (1, 3, 2, 8)).astype(np.float32)
    x *= np.float32([1e-20, 1, 1e20])[None, :, None, None]
    stored = jax.jit(lambda x: cache.Stored.of(x, ring.FP8, fp8.decoder.lowering))(x)
    error = np.abs(np.float32(stored.numbers()) * stored.unscale / x.swapaxes(1, 2) - 1)
    assert 2**-6 < error.max() <= 2**-4


@pytest.mark.parametrize(("mesh", "dtype"), [((1, 8), ring.BF16), ((2, 4), ring.FP8)])
def test_a_full_size_cache_is_written_in_place_on_8_h100s(cuda_extra, mesh, dtype):
    model = ModelConfig(layers=1, width=256, heads=40, head_dim=128, mlp_width=256).resolved(256)
    devices = compile_only_mesh(load_config().hardware, mesh)
    engine = Engine(model, Wide(), devices, slots=96, capacity=2048, cache_dtype=dtype)
    state = engine.state_shapes

    # Weights as virtual devices hold them, described for the GPUs.
    here = Engine(model, Wide(), local_mesh(mesh), slots=96, capacity=1)
    zeros = lambda name, layer: np.zeros(portable.shapes(model)[name], np.float32)  # noqa: E731

    def described(x):
        sharding = jax.NamedSharding(devices, x.sharding.spec)
        return jax.ShapeDtypeStruct(x.shape, "bfloat16", sharding=sharding)

    weights = jax.tree.map(described, here.decoder.load(zeros, {}))
    assert state.layers[0].keys.data.shape == (96, 40, 2048, 128)

    def prompt(x):
        shape = (40, 1024, x.shape[-1])
        sharding = engine.layout.sharding(cache.AXES[1:], shape)
        return jax.ShapeDtypeStruct(shape, x.dtype, sharding=sharding)

    insert = engine.insert.lower(state, jax.tree.map(prompt, state.layers), 0)
    generate = engine.generate.lower(weights, state, Feed.idle(96))
    for lowered in (insert, generate):
        assert cache_faults(lowered.compile(), state.layers) == []
    undonated = engine.layout.jit(engine._insert).lower(
        state, jax.tree.map(prompt, state.layers), 0
    )
    assert {"copy", "not aliased"} <= set(cache_faults(undonated.compile(), state.layers))
