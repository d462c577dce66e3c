"""Grouped-query attention with RoPE, and its KV cache."""

from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array

from fp8train.config.model import ModelConfig
from fp8train.config.rope import Rope
from fp8train.kernels.attention import Keys, Queries, Sinks, blockwise_attention
from fp8train.kernels.rope import HEAD_SIZES
from fp8train.models import ring
from fp8train.models.kv_cache import KVCache
from fp8train.models.layers import RMSNorm, normalized
from fp8train.models.mixer import LayerBuilder, Mixer, register_mixer
from fp8train.models.packed import Places
from fp8train.models.rotary import rotate, rotations
from fp8train.models.stored import Stored
from fp8train.parallel.layout import Axes
from fp8train.precision.experts.exchange import Stream
from fp8train.precision.fused import rotated_matmul


class Variant(NamedTuple):
    """What differs between the layers of attention."""

    window: int | None
    rope: Rope
    lends: bool = False  # its keys and values, to later layers
    borrows: bool = False


class Projected(NamedTuple):
    """What attention makes of each token."""

    q: Queries
    k: Keys
    v: Keys
    gate: Queries | None = None


class Attention(Mixer):
    """Causal attention, over all earlier tokens of a document or over a sliding window."""

    recurrent: ClassVar[bool] = False
    cache_axes: ClassVar[Axes] = ("batch", "heads")

    @classmethod
    def variant(cls, config: ModelConfig, layer: int) -> Variant:
        mixers, first = config.layer_mixers, config.layers - (config.shared_kv_layers or 0)
        own = mixers[layer]
        lends = layer < first and own in mixers[first:] and own not in mixers[layer + 1 : first]
        window = config.sliding_window if config.slides[layer] else None
        return Variant(window, config.ropes[layer], lends, layer >= first)

    @staticmethod
    def sizes(config: ModelConfig) -> tuple[int | None, int | None, str]:
        """Return the count of key heads, their size, and what is projected beside the queries."""
        return config.kv_heads, config.head_dim, "kv"

    def __init__(self, layer: LayerBuilder) -> None:
        self.config, (self.window, self.rope, self.lends, borrows) = layer.config, layer.variant
        config, self.backend = layer.config, layer.backend.for_small_dots()
        heads, dim, others = self.sizes(config)
        assert heads and dim
        self.heads, self.dim, self.group = heads, dim, config.heads // heads
        # Attention divides its scores by the root of `head_dim`. The queries make up the rest.
        self.query_gain = (dim / (config.query_scalar or dim)) ** 0.5
        # Each key head lies beside its value and its queries, so a shard holds whole groups.
        # A query's gate follows it.
        slots, axes = self.group * (1 + config.attention_gate), ("heads", None, None)
        own = [("query", slots)] if borrows else [("q", slots), *((name, 1) for name in others)]
        shape, parts = (heads, sum(dict(own).values()), dim), Stored(tuple(own), -2, inputs=1)
        self.first = "query" if borrows else "qkv"
        setattr(self, self.first, layer.from_stream(shape, axes, config.qkv_bias, parts))
        parts = Stored((("out", self.group),), axis=-3, inputs=2)
        self.out = layer.to_stream((heads, self.group, dim), axes, config.out_bias, parts)
        widths = (config.heads * dim, heads * dim) if config.qk_norm_whole else (dim, dim)
        self.q_norm = nnx.data(RMSNorm(widths[0], config) if config.qk_norm else None)
        self.k_norm = nnx.data(
            RMSNorm(widths[1], config) if config.qk_norm and not borrows else None
        )
        sinks = nnx.Param(jnp.zeros(config.heads), role="bias") if config.attention_sinks else None
        self.sinks = nnx.data(sinks)

    def project(self, x: Stream, norm: RMSNorm, places: Places) -> tuple[Projected, Stream]:
        layer, gain, config = getattr(self, self.first), norm.gain, self.config
        with jax.named_scope(self.first):
            if layer.fusible and norm.prologue and self._only_rotates:
                tables, held = rotations(x, places, self.dim, self.rope), layer.held(places.real)
                q, k, v, x = rotated_matmul(layer.matmul(), norm.prologue, (x, gain), held, *tables)
                return Projected(q, k, v), x
            qkv, x = layer.project(x, norm.prologue, gain, places.real)
        slots, gate = self.group * (1 + config.attention_gate), None
        q, *others = jnp.split(qkv, list(range(slots, qkv.shape[3])), axis=3)
        if config.attention_gate:
            q, gate = jnp.unstack(q.reshape(*q.shape[:3], self.group, 2, -1), axis=4)
        q = self._grown(
            rotate(self._normed(q, self.q_norm), places, self.rope, self.query_gain), places
        )
        if not others:
            k, v = places.lent
            return Projected(q, k, v, gate), x
        k = rotate(self._normed(others[0], self.k_norm).squeeze(3), places, self.rope)
        v = others[-1].squeeze(3)
        v = normalized(v, config.norm_eps, 1).astype(v.dtype) if config.value_norm else v
        return Projected(q, k, v, gate), x

    def lend(self, projected: Projected) -> tuple[Keys, Keys] | None:
        return (projected.k, projected.v) if self.lends else None

    def mix(self, projected: Projected, places: Places) -> Queries:
        window = binding(self.window, projected.q)
        mixed = self.backend.attend(*projected[:3], places.positions, window, self._sinks)
        return _gated(mixed, projected.gate)

    def output(self, mixed: Queries, places: Places) -> Stream:
        with jax.named_scope("out"):
            return self.out.project(mixed, None, None, places.real)[0]

    def new_cache(self, slots: int, capacity: int, dtype: DTypeLike) -> KVCache:
        zeros = jnp.zeros((slots, capacity, self.heads, self.dim))
        return KVCache.of(zeros, zeros, jnp.dtype(dtype), self.backend.lowering)

    def prefill(
        self, projected: Projected, places: Places, cache: KVCache
    ) -> tuple[Queries, KVCache]:
        (q, k, v, gate), lowering = projected, self.backend.lowering
        kept = KVCache.of(k[:, -cache.capacity :], v[:, -cache.capacity :], cache.dtype, lowering)
        reach = cache.reach(places.positions, self.window)
        return _gated(blockwise_attention(q, k, v, lowering, reach, None, self._sinks), gate), kept

    def insert(self, cache: KVCache, prompt: KVCache, slot: Array, cursor: Array) -> KVCache:
        return cache.with_prompt(prompt, slot, cursor)

    def decode(
        self, projected: Projected, places: Places, cache: KVCache
    ) -> tuple[Queries, KVCache]:
        (q, k, v, gate), lowering, cursor = projected, self.backend.lowering, places.cursor
        assert cursor is not None
        cache = cache.with_token(k, v, cursor, lowering)
        reach = cache.reach(places.positions, self.window)
        visible = ring.ages(cache.capacity, cursor)[None] <= reach
        return _gated(cache.attend(q, visible, lowering, self._sinks), gate), cache

    @property
    def _only_rotates(self) -> bool:
        """Whether RoPE on whole heads is all that follows the projection. A kernel then serves."""
        config, whole = self.config, self.rope.dims in (None, self.dim) and self.dim in HEAD_SIZES
        extras = (config.qk_norm, config.attention_gate, config.value_norm, config.query_growth)
        three = self.first == "qkv" and self.sizes(config)[2] == "kv"
        return whole and three and self.query_gain == 1 and not any(extras)

    @property
    def _sinks(self) -> Sinks:
        return None if self.sinks is None else self.sinks[...].reshape(self.heads, self.group)

    def _normed(self, x: Queries, norm: RMSNorm | None) -> Queries:
        if norm is None or not self.config.qk_norm_whole:
            return x if norm is None else norm(x)
        gain = norm.gain.reshape(1, 1, *x.shape[2:])
        return (normalized(x, self.config.norm_eps, 3) * gain).astype(x.dtype)

    def _grown(self, q: Queries, places: Places) -> Queries:
        """Scale each query by its position, as Llama 4 does."""
        if not (self.config.query_growth and self.config.query_growth_span):
            return q
        spans = (places.positions_in(q) // self.config.query_growth_span).astype(jnp.float32)
        gains = 1 + self.config.query_growth * jnp.log1p(spans)
        return (q.astype(jnp.float32) * gains[:, :, None, None, None]).astype(q.dtype)


def binding(window: int | None, q: Queries) -> int | None:
    """Return how many earlier tokens a window shows, or None if it hides none in these rows."""
    return window - 1 if window and window < q.shape[1] else None


def _gated(mixed: Queries, gate: Queries | None) -> Queries:
    if gate is None:
        return mixed
    wide = jax.checkpoint(
        lambda x, z: x.astype("f4") * jax.nn.sigmoid(z.astype("f4")), prevent_cse=False
    )
    return wide(mixed, gate).astype(mixed.dtype)


register_mixer("attention", Attention)
