"""One layer's keys and values, wide or in FP8, and attention over them."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Shaped

from fp8train.kernels.attention import Keys, Queries, Sinks, attention_weights
from fp8train.kernels.lowering import Lowering
from fp8train.models import ring
from fp8train.models.ring import CPU_HOLDERS, FP8
from fp8train.numerics.formats import E4M3
from fp8train.numerics.quantize import quantize, scale_for

_FROM_BITS = {bits: dtype for dtype, bits in CPU_HOLDERS.items()}


class Cached(NamedTuple):
    """One layer's cached keys, or its cached values.

    In FP8, each head of each token has a scale of its own, so no slot affects another.
    """

    data: Shaped[Array, "batch heads seq dim"]
    scale_inv: Float[Array, "batch heads seq 1"] | None

    @classmethod
    def of(cls, x: Keys, dtype: np.dtype, lowering: Lowering) -> "Cached":
        x, scale_inv = jnp.swapaxes(x, 1, 2), None
        if dtype == FP8:
            amax = jnp.abs(x.astype(jnp.float32)).max(axis=-1, keepdims=True)
            scale = scale_for(amax, E4M3.largest, margin=0)
            x, scale_inv = quantize(x, scale, E4M3), 1 / scale
        holder = CPU_HOLDERS.get(dtype, dtype) if lowering is Lowering.CPU else dtype
        return cls(x.astype(dtype).view(holder), scale_inv)

    def numbers(self) -> Float[Array, "batch heads seq dim"]:
        return self.data.view(_FROM_BITS.get(self.data.dtype, self.data.dtype))

    def unscaled(self, per_token: Float[Array, "batch heads group seq"]) -> Array:
        """Multiply scores or attention weights by each token's `scale_inv`, if there is one.

        A token's scale factors out of both dots, so the data goes into them as it is.
        """
        scales = self.scale_inv
        return per_token if scales is None else per_token * jnp.swapaxes(scales, 2, 3)


class KVCache(NamedTuple):
    """One layer's KV cache."""

    keys: Cached
    values: Cached

    @classmethod
    def of(cls, k: Keys, v: Keys, dtype: np.dtype, lowering: Lowering) -> "KVCache":
        return cls(Cached.of(k, dtype, lowering), Cached.of(v, dtype, lowering))

    @property
    def capacity(self) -> int:
        return self.keys.data.shape[2]

    @property
    def dtype(self) -> np.dtype:
        return _FROM_BITS.get(self.keys.data.dtype, self.keys.data.dtype)

    def reach(self, positions: Array | None, window: int | None) -> Array:
        """Return how many earlier tokens those at `positions` attend to."""
        assert positions is not None
        return jnp.minimum(positions, min(window or self.capacity, self.capacity) - 1)

    def with_prompt(self, prompt: "KVCache", slot: Array, cursor: Array) -> "KVCache":
        """Write the cache of one prompt into a slot."""
        return jax.tree.map(
            lambda x, own: ring.insert_prompt(x, own[0], slot, cursor), self, prompt
        )

    def with_token(self, k: Keys, v: Keys, cursor: Array, lowering: Lowering) -> "KVCache":
        """Write one new token of each slot."""
        token = KVCache.of(k, v, self.dtype, lowering)
        return jax.tree.map(lambda x, own: ring.write_token(x, own, cursor), self, token)

    def attend(
        self, q: Queries, visible: Bool[Array, "batch seq"], lowering: Lowering, sinks: Sinks = None
    ) -> Queries:
        """Attend to the `visible` tokens with one query a slot. The softmax is in float32."""
        keys, values = self.keys.numbers(), self.values.numbers()
        # A GEMM would first store a wide copy of an FP8 cache. A sum widens it as it reads.
        by_sums = keys.dtype == FP8 and lowering is not Lowering.CPU
        dtype = jnp.float32 if by_sums else lowering.operand(q).dtype
        queries, keys, values = (x.astype(dtype) for x in (q[:, 0], keys, values))
        dot = functools.partial(
            jnp.einsum,
            precision="highest" if q.dtype == jnp.float32 else None,
            preferred_element_type=jnp.float32,
        )

        if by_sums:
            scores = (queries[:, :, :, None] * keys[:, :, None]).sum(axis=-1)
        else:
            scores = dot("bhgd,bhkd->bhgk", queries, keys)
        scores = self.keys.unscaled(scores) * q.shape[-1] ** -0.5
        weights = attention_weights(jnp.where(visible[:, None, None], scores, -jnp.inf), sinks)
        # They are rounded as in training, even where the dot runs wider.
        weights = self.values.unscaled(weights).astype(dtype if by_sums else q.dtype).astype(dtype)
        if by_sums:  # One for each query of a group: for a single sum, XLA transposes the cache.
            each = jnp.unstack(weights, axis=2)
            mixed = jnp.stack([(w[..., None] * values).sum(axis=2) for w in each], axis=2)
        else:
            mixed = dot("bhgk,bhkd->bhgd", weights, values)
        return mixed[:, None].astype(q.dtype)
