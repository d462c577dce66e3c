"""What our attention kernels share: the padding, the sinks, and which tiles meet each other.

Each query sees the keys from its own *first* one on. That serves packed documents and sliding
windows, with no mask in memory.
"""

import abc
import functools
import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from fp8train.kernels.attention import ATTENDED, key_at

TILE = 128
"""Rows are padded to a multiple of this many queries."""

NOTHING = -1e30
"""A running maximum before any key is seen. Infinity would give NaN."""


@dataclass(frozen=True)
class Passes(abc.ABC):
    """The two passes of attention at fixed sizes, on arrays of batch x length x (heads x dim).

    The log-sums and the deltas are float32, and batch x heads x length.
    """

    heads: int
    group: int
    dim: int
    stride: int  # keys for each query
    scale: float
    interpret: Any

    @staticmethod
    @abc.abstractmethod
    def padded(dim: int) -> int:
        """Return the size to which a head is padded."""

    @abc.abstractmethod
    def forward(self, q: Array, k: Array, v: Array, first: Array) -> tuple[Array, Array]:
        """Return the result, and the logarithm of each query's sum of weights."""

    @abc.abstractmethod
    def backward(
        self, q: Array, k: Array, v: Array, first: Array, g: Array, log_sums: Array, deltas: Array
    ) -> tuple[Array, Array, Array]:
        """Return the gradients of q, k and v. A delta is a result's dot with its gradient `g`."""

    @classmethod
    def attention(
        cls,
        q: Float[Array, "batch seq heads dim"],
        k: Float[Array, "batch keys kv_heads dim"],
        v: Float[Array, "batch keys kv_heads dim"],
        reach: Int[Array, "batch seq"],
        interpret: Any,
        sinks: Float[Array, "heads"] | None = None,
        **own: Any,
    ) -> Array:
        """Let each query attend to itself and to the `reach` tokens before it, and to any sink.

        `own` gives the fields that a subclass adds.
        """
        (_, length, heads, dim), stride = q.shape, k.shape[1] // q.shape[1]
        # Zeros fill the tiles. A query that is added so sees only itself.
        spare = [(0, 0), (0, -length % TILE), (0, 0), (0, cls.padded(dim) - dim)]
        of_keys = [spare[0], (0, spare[1][1] * stride), *spare[2:]]
        q, k, v = jnp.pad(q, spare), jnp.pad(k, of_keys), jnp.pad(v, of_keys)
        places = key_at(jnp.arange(q.shape[1])[None], stride)
        first = jnp.maximum(places - jnp.pad(reach, spare[:2]), 0)
        passes = cls(heads, heads // k.shape[2], q.shape[3], stride, dim**-0.5, interpret, **own)
        sinks = None if sinks is None else sinks.astype(jnp.float32)
        mixed = _attention(passes, *(lax.collapse(x, 2) for x in (q, k, v)), first, sinks)
        return mixed.reshape(q.shape)[:, :length, :, :dim]

    @property
    def to_exponent(self) -> float:
        """The factor that turns a score into an exponent. All logarithms are in base 2."""
        return self.scale * math.log2(math.e)

    def in_keys(self, queries: Any) -> Any:
        """Return how many keys lie beside so many queries. It serves counts of tiles too."""
        return queries if self.stride == 1 else queries * self.stride

    def head(self, index: Any) -> Any:
        return pl.ds(index * self.dim, self.dim)


def extremes(first: Int[Array, "batch seq"], span: int) -> tuple[Array, Array]:
    """Return the earliest and the latest first key of each `span` queries."""
    spans = first.reshape(len(first), -1, span)
    return spans.min(-1), spans.max(-1)


def stops(earliest: Int[Array, "batch spans"], tiles: int, size: int) -> Int[Array, "batch tiles"]:
    """Return, for each tile of `size` keys, the span of queries after the last one that sees it."""
    sees = earliest[:, None] < size * jnp.arange(1, tiles + 1)[None, :, None]
    return jnp.where(sees, jnp.arange(1, earliest.shape[1] + 1)[None, None], 0).max(-1)


def _forward(
    passes: Passes, q: Array, k: Array, v: Array, first: Array, sinks: Array | None
) -> tuple[Array, Any]:
    mixed, log_sums = (checkpoint_name(x, ATTENDED) for x in passes.forward(q, k, v, first))
    if sinks is not None:
        # A sink is a key whose value is zero. It only adds to the sums, so no kernel knows of it.
        without, log_sums = log_sums, jnp.logaddexp2(log_sums, _exponents(sinks))
        left = jnp.exp2(without - log_sums).swapaxes(1, 2)[..., None]
        by_head = mixed.reshape(*left.shape[:3], -1).astype(jnp.float32)
        mixed = (by_head * left).astype(q.dtype).reshape(q.shape)
    return mixed, (q, k, v, first, sinks, mixed, log_sums)


def _backward(passes: Passes, kept: Any, g: Array) -> tuple[Array, Array, Array, None, Any]:
    q, k, v, first, sinks, mixed, log_sums = kept
    products = g.astype(jnp.float32) * mixed.astype(jnp.float32)
    deltas = products.reshape(*g.shape[:2], passes.heads, -1).sum(-1).swapaxes(1, 2)
    dq, dk, dv = passes.backward(q, k, v, first, g, log_sums, deltas)
    if sinks is not None:
        sinks = -(jnp.exp2(_exponents(sinks) - log_sums) * deltas).sum((0, 2))
    return dq, dk, dv, None, sinks


def _exponents(sinks: Array) -> Float[Array, "1 heads 1"]:
    return sinks[None, :, None] * math.log2(math.e)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attention(passes: Passes, q: Array, k: Array, v: Array, first: Array, sinks: Any) -> Array:
    return _forward(passes, q, k, v, first, sinks)[0]


_attention.defvjp(_forward, _backward)
