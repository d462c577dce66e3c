"""Grouped-query attention with RoPE, and its KV cache."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array

from fp8train.config.model import ModelConfig
from fp8train.config.rope import Rope
from fp8train.kernels.attention import Keys, Queries, blockwise_attention
from fp8train.kernels.rope import HEAD_SIZES
from fp8train.models import ring
from fp8train.models.kv_cache import KVCache
from fp8train.models.layers import RMSNorm, rotate, rotations
from fp8train.models.mixer import LayerBuilder, Mixer, register_mixer
from fp8train.models.packed import Places
from fp8train.models.stored import Stored
from fp8train.parallel.layout import Axes
from fp8train.precision.experts.exchange import Stream
from fp8train.precision.fused import rotated_matmul

QKV = tuple[Queries, Keys, Keys]


class Attention(Mixer):
    """Causal attention, over all earlier tokens of a document or over a sliding window."""

    recurrent: ClassVar[bool] = False
    cache_axes: ClassVar[Axes] = ("batch", "heads")

    @classmethod
    def variant(cls, config: ModelConfig, layer: int) -> tuple[int | None, Rope]:
        """Return the layer's sliding window and its RoPE."""
        return config.sliding_window if config.slides[layer] else None, config.ropes[layer]

    def __init__(self, layer: LayerBuilder) -> None:
        config, (self.window, self.rope) = layer.config, layer.variant
        self.backend = layer.backend.for_small_dots()
        assert config.kv_heads and config.head_dim
        self.heads, self.dim = heads, dim = config.kv_heads, config.head_dim
        # Attention divides its scores by the root of `head_dim`. The queries make up the rest.
        self.query_gain = (dim / (config.query_scalar or dim)) ** 0.5
        group, axes = config.heads // heads, ("heads", None, None)
        # Each key head lies beside its value and its queries, so a shard holds whole groups.
        parts = Stored((("q", group), ("k", 1), ("v", 1)), axis=-2, inputs=1)
        self.qkv = layer.from_stream((heads, group + 2, dim), axes, config.qkv_bias, parts)
        parts = Stored((("out", group),), axis=-3, inputs=2)
        self.out = layer.to_stream((heads, group, dim), axes, config.out_bias, parts)
        self.q_norm, self.k_norm = (
            nnx.data(RMSNorm(dim, config) if config.qk_norm else None) for _ in "qk"
        )

    def project(self, x: Stream, norm: RMSNorm, places: Places) -> tuple[QKV, Stream]:
        layer, gain, positions = self.qkv, norm.gain, places.positions_in(x)
        plain = self.q_norm is None and self.query_gain == 1 and self.dim in HEAD_SIZES
        with jax.named_scope("qkv"):
            if layer.fusible and plain:
                tables, held = rotations(positions, self.dim, self.rope), layer.held(places.real)
                q, k, v, x = rotated_matmul(layer.matmul(), norm.prologue, (x, gain), held, *tables)
                return (q, k, v), x
            qkv, x = layer.project(x, norm.prologue, gain, places.real)
        q, k, v = jnp.split(qkv, [qkv.shape[3] - 2, qkv.shape[3] - 1], axis=3)
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        q = rotate(q, positions, self.rope, self.query_gain)
        return (q, rotate(k.squeeze(3), positions, self.rope), v.squeeze(3)), x

    def mix(self, projected: QKV, places: Places) -> Queries:
        binds = self.window and self.window < projected[0].shape[1]
        return self.backend.attend(*projected, places.positions, self.window - 1 if binds else None)

    def output(self, mixed: Queries, places: Places) -> Stream:
        with jax.named_scope("out"):
            return self.out.project(mixed, None, None, places.real)[0]

    def new_cache(self, slots: int, capacity: int, dtype: DTypeLike) -> KVCache:
        zeros = jnp.zeros((slots, capacity, self.heads, self.dim))
        return KVCache.of(zeros, zeros, jnp.dtype(dtype), self.backend.lowering)

    def prefill(self, projected: QKV, places: Places, cache: KVCache) -> tuple[Queries, KVCache]:
        (q, k, v), lowering = projected, self.backend.lowering
        kept = KVCache.of(k[:, -cache.capacity :], v[:, -cache.capacity :], cache.dtype, lowering)
        return blockwise_attention(q, k, v, lowering, self._reach(places, cache)), kept

    def insert(self, cache: KVCache, prompt: KVCache, slot: Array, cursor: Array) -> KVCache:
        return jax.tree.map(
            lambda x, own: ring.insert_prompt(x, own[0], slot, cursor), cache, prompt
        )

    def decode(self, projected: QKV, places: Places, cache: KVCache) -> tuple[Queries, KVCache]:
        (q, k, v), lowering, cursor = projected, self.backend.lowering, places.cursor
        assert cursor is not None
        token = KVCache.of(k, v, cache.dtype, lowering)
        cache = jax.tree.map(lambda x, own: ring.write_token(x, own, cursor), cache, token)
        visible = ring.ages(cache.capacity, cursor)[None] <= self._reach(places, cache)
        return cache.attend(q, visible, lowering), cache

    def _reach(self, places: Places, cache: KVCache) -> Array:
        """Return how many earlier tokens each one attends to."""
        assert places.positions is not None
        return jnp.minimum(places.positions, min(self.window or cache.capacity, cache.capacity) - 1)


register_mixer("attention", Attention)
