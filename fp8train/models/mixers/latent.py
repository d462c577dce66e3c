"""Multi-head latent attention (DeepSeek-V2, 2024): all keys and values come from one small vector.

Training expands that latent into heads. Decoding caches it as it is, and moves the expansion onto
the query and the result.
"""

from dataclasses import replace
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from fp8train.config.model import ModelConfig
from fp8train.config.rope import Rope, yarn_gain
from fp8train.kernels.attention import Keys, Queries, attention_weights, blockwise_attention
from fp8train.models import ring
from fp8train.models.kv_cache import KVCache
from fp8train.models.layers import RMSNorm
from fp8train.models.mixer import BY_HEAD, LayerBuilder, Mixer, register_mixer
from fp8train.models.mixers.attention import binding
from fp8train.models.packed import Places
from fp8train.models.rotary import rotate
from fp8train.models.stored import Stored
from fp8train.parallel.layout import constrain
from fp8train.precision.experts.exchange import Stream

_EPS = 1e-6  # of both latents' norms, as in `transformers`


class Latents(NamedTuple):
    """What latent attention makes of each token."""

    q: Keys
    latent: Float[Array, "batch seq 1 rank"]
    rotated: Float[Array, "batch seq 1 rope"]  # the end of every head's key


class Latent(Mixer):
    """Its `KVCache` has one head: `Latents.rotated` as the keys, and the latent as the values."""

    recurrent: ClassVar[bool] = False

    @classmethod
    def variant(cls, config: ModelConfig, layer: int) -> tuple[int | None, Rope]:
        return config.sliding_window if config.slides[layer] else None, config.ropes[layer]

    def __init__(self, layer: LayerBuilder) -> None:
        config, (self.window, self.rope) = layer.config, layer.variant
        assert config.head_dim and config.rope_dims and config.value_dim and config.kv_rank
        self.backend, self.interleaved = layer.backend.for_small_dots(), config.rope_interleaved
        heads, dim, self.rank = config.heads, config.head_dim, config.kv_rank
        self.rope_dims, self.still = config.rope_dims, dim - config.rope_dims
        self.query_gain = (dim / (config.query_scalar or dim)) ** 0.5
        if (scaling := config.rope_scaling) and scaling.mscale_all_dim:
            self.query_gain *= yarn_gain(scaling.factor, scaling.mscale_all_dim) ** 2

        own = {"q_down": config.q_rank or 0, "kv_down": self.rank + self.rope_dims}
        parts = Stored(tuple((name, size) for name, size in own.items() if size), -1, inputs=1)
        self.down = layer.from_stream((1, sum(own.values())), (None, None), config.qkv_bias, parts)
        plain = replace(config, norm_eps=_EPS)
        self.q_norm = nnx.data(RMSNorm(config.q_rank, plain) if config.q_rank else None)
        if config.q_rank:
            self.q_up = layer.to_heads(config.q_rank, heads, dim)
        else:
            self.q = layer.from_stream((heads, dim), ("heads", None))
        self.kv_norm = RMSNorm(self.rank, plain)
        self.kv_up = layer.to_heads(self.rank, heads, self.still + config.value_dim)
        self.out = layer.to_stream((heads, config.value_dim), ("heads", None), config.out_bias)

    def project(self, x: Stream, norm: RMSNorm, places: Places) -> tuple[Latents, Stream]:
        with jax.named_scope("down"):
            down, x = self.down.project(x, norm.prologue, norm.gain, places.real)
        end = down.shape[-1] - self.rope_dims
        of_queries, latent, rotated = jnp.split(down[:, :, 0], [end - self.rank, end], axis=-1)
        if (own := self.q_norm) is None:
            with jax.named_scope("q"):
                q, x = self.q.project(x, norm.prologue, norm.gain, places.real)
        else:
            with jax.named_scope("q_up"):
                q, _ = self.q_up.project(of_queries, own.prologue, own.gain, places.real)
        still, turning = jnp.split(q, [self.still], axis=-1)
        if self.query_gain != 1:
            still = (still.astype(jnp.float32) * self.query_gain).astype(q.dtype)
        q = jnp.concatenate([still, self._rotate(turning, places, self.query_gain)], axis=-1)
        rotated = self._rotate(rotated[:, :, None], places)
        return Latents(q, self.kv_norm(latent)[:, :, None], rotated), x

    def mix(self, projected: Latents, places: Places) -> Keys:
        q, k, v = self._expanded(projected, places)
        return self.backend.attend(q, k, v, places.positions, binding(self.window, q)).squeeze(3)

    def output(self, mixed: Keys, places: Places) -> Stream:
        with jax.named_scope("out"):
            return self.out.project(mixed, None, None, places.real)[0]

    def new_cache(self, slots: int, capacity: int, dtype: DTypeLike) -> KVCache:
        rotated, latent = (jnp.zeros((slots, capacity, 1, n)) for n in (self.rope_dims, self.rank))
        return KVCache.of(rotated, latent, jnp.dtype(dtype), self.backend.lowering)

    def prefill(self, projected: Latents, places: Places, cache: KVCache) -> tuple[Keys, KVCache]:
        lowering, reach = self.backend.lowering, cache.reach(places.positions, self.window)
        rotated, latent = (x[:, -cache.capacity :] for x in (projected.rotated, projected.latent))
        mixed = blockwise_attention(*self._expanded(projected, places), lowering, reach)
        return mixed.squeeze(3), KVCache.of(rotated, latent, cache.dtype, lowering)

    def insert(self, cache: KVCache, prompt: KVCache, slot: Array, cursor: Array) -> KVCache:
        return cache.with_prompt(prompt, slot, cursor)

    def decode(self, projected: Latents, places: Places, cache: KVCache) -> tuple[Keys, KVCache]:
        (q, latent, rotated), lowering, cursor = projected, self.backend.lowering, places.cursor
        assert cursor is not None
        cache = cache.with_token(rotated, latent, cursor, lowering)
        reach = cache.reach(places.positions, self.window)
        visible = ring.ages(cache.capacity, cursor)[None] <= reach

        def dot(subscripts: str, *sides: Array) -> Array:
            precision = "highest" if q.dtype == jnp.float32 else None
            sides = tuple(lowering.operand(x.astype(q.dtype)) for x in sides)
            return jnp.einsum(subscripts, *sides, precision=precision, preferred_element_type="f4")

        to_keys, to_values = jnp.split(self.kv_up.matrix(), [self.still], axis=-1)
        still, turning = jnp.split(q, [self.still], axis=-1)
        absorbed = dot("bohd,rhd->bohr", still, to_keys)
        scores = sum(
            cached.unscaled(dot("bohd,bokd->bohk", queries, cached.numbers()))
            for queries, cached in ((turning, cache.keys), (absorbed, cache.values))
        )
        scores = jnp.where(visible[:, None, None], scores * q.shape[-1] ** -0.5, -jnp.inf)
        weights = cache.values.unscaled(attention_weights(scores, None))
        mixed = dot("bohk,bokr->bohr", weights, cache.values.numbers())
        return dot("bohr,rhd->bohd", mixed, to_values).astype(q.dtype), cache

    def _expanded(self, projected: Latents, places: Places) -> tuple[Queries, Keys, Keys]:
        """Return each head's queries, keys and values."""
        q, latent, rotated = projected
        with jax.named_scope("kv_up"):
            both, _ = self.kv_up.project(latent.squeeze(2), None, None, places.real)
        still, v = jnp.split(both, [self.still], axis=-1)
        shared = constrain(jnp.broadcast_to(rotated, (*q.shape[:3], self.rope_dims)), BY_HEAD)
        return q[:, :, :, None], jnp.concatenate([still, shared], axis=-1), v

    def _rotate(self, x: Keys, places: Places, gain: float = 1.0) -> Keys:
        if self.interleaved:  # Queries and keys are reordered alike, so they need not be put back.
            x = x.reshape(*x.shape[:-1], -1, 2).swapaxes(-1, -2).reshape(x.shape)
        return rotate(x, places, self.rope, gain)


register_mixer("latent", Latent)
