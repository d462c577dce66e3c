"""Gated DeltaNet, as in Qwen3.5: a short convolution, the gated delta rule, and a gated norm."""

import functools
from dataclasses import replace
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from fp8train.kernels import delta_rule
from fp8train.kernels.delta_rule import State, Updates, Values
from fp8train.models.layers import RMSNorm, normalized, wide_dot
from fp8train.models.mixer import BY_HEAD, LayerBuilder, Mixer, register_mixer
from fp8train.models.packed import Places
from fp8train.models.stored import Stored
from fp8train.parallel.context import context_axes, delayed, per_part
from fp8train.parallel.layout import Axes, constrain
from fp8train.precision.experts.exchange import Stream

Channels = Float[Array, "batch seq heads channels"]
"""For each key head: its query, its key, and the values of its group."""


class Tokens(NamedTuple):
    """What DeltaNet makes of each token."""

    qkv: Channels
    z: Float[Array, "batch seq heads values"]  # the gate of the result
    gates: Float[Array, "batch seq 2 heads group"]  # the logits of the decay, and of the rate


class Memory(NamedTuple):
    """DeltaNet's cache. Its size does not grow with the text."""

    state: State
    recent: Float[Array, "batch heads tokens channels"]  # what the convolution still needs


class DeltaNet(Mixer):
    """Both projections follow the recipe. The gates, the convolution and the state stay wide."""

    cache_axes: ClassVar[Axes] = ("batch", "heads")

    def __init__(self, layer: LayerBuilder) -> None:
        config, self.lowering = layer.config, layer.backend.for_small_dots().lowering
        heads, count, taps = (
            config.deltanet_heads,
            config.deltanet_value_heads,
            config.deltanet_conv,
        )
        assert heads and count and taps and config.deltanet_dim and config.deltanet_value_dim
        self.heads, self.group, self.taps = heads, count // heads, taps
        self.key_dim, self.value_dim = config.deltanet_dim, config.deltanet_value_dim
        self.dtype, self.remats = layer.recipe.dtype, config.remat == "none"
        sizes = {"q": self.key_dim, "k": self.key_dim, "v": self.group * self.value_dim}
        self.channels, axes = sum(sizes.values()), ("heads", None)
        parts = Stored((*sizes.items(), ("z", sizes["v"])), axis=-1, inputs=1)
        self.qkvz = layer.from_stream((heads, self.channels + sizes["v"]), axes, stored=parts)
        self.out = layer.to_stream((heads, sizes["v"]), axes)
        self.norm = RMSNorm(self.value_dim, replace(config, norm_offset=False))

        def uniform(shape: tuple[int, ...], *bounds: float) -> Array:
            return jax.random.uniform(layer.rngs.params(), shape, jnp.float32, *bounds)

        parts = Stored(tuple((f"{x}_conv", n) for x, n in sizes.items()), -1, inputs=1, depth=0)
        weights = uniform((taps, heads, self.channels), -(taps**-0.5), taps**-0.5)
        self.conv = nnx.Param(weights, role="gain", axes=(None, *axes), stored=parts)
        weights = nnx.initializers.normal(0.02)(layer.rngs.params(), (2, count, config.width))
        self.decay, self.rate = (nnx.Param(x, role="router", axes=(None, None)) for x in weights)
        # As in Mamba 2, the heads start with memories of about 1 to 1,000 tokens.
        self.decay_scale = nnx.Param(jnp.log(uniform((count,), 1, 16)), role="bias")
        steps = 10 ** uniform((count,), -3, -1)
        self.decay_bias = nnx.Param(jnp.log(jnp.expm1(steps)), role="bias")

    def project(self, x: Stream, norm: RMSNorm, places: Places) -> tuple[Tokens, Stream]:
        with jax.named_scope("qkvz"):
            both, x = self.qkvz.project(x, norm.prologue, norm.gain, places.real)
        with jax.named_scope("gates"):
            gates = wide_dot(norm(x), jnp.concatenate([self.decay[...], self.rate[...]]))
        gates = gates.reshape(*x.shape[:2], 2, self.heads, self.group)
        gates = constrain(gates, ("batch", "length", None, "heads", None))
        qkv, z = jnp.split(both, [self.channels], axis=-1)
        return Tokens(qkv, z, gates), x

    def mix(self, projected: Tokens, places: Places) -> Channels:
        def mixed(tokens: Tokens) -> Channels:
            if context_axes():
                return self._split_rows(tokens, places)
            return self._whole_rows(tokens, places)[0]

        # What the chunks' solutions would keep is several times the size of their inputs.
        return (jax.checkpoint(mixed) if self.remats else mixed)(projected)

    def output(self, mixed: Channels, places: Places) -> Stream:
        with jax.named_scope("out"):
            return self.out.project(mixed, None, None, places.real)[0]

    def new_cache(self, slots: int, capacity: int, dtype: DTypeLike) -> Memory:
        state = jnp.zeros((slots, self.heads, self.group, self.key_dim, self.value_dim))
        return Memory(state, jnp.zeros((slots, self.heads, self.taps - 1, self.channels)))

    def prefill(self, projected: Tokens, places: Places, cache: Memory) -> tuple[Channels, Memory]:
        mixed, state = self._whole_rows(projected, places)
        recent = self._after(cache.recent.swapaxes(1, 2), projected.qkv)[:, mixed.shape[1] :]
        return mixed, Memory(state, recent.swapaxes(1, 2).astype(jnp.float32))

    def decode(self, projected: Tokens, places: Places, cache: Memory) -> tuple[Channels, Memory]:
        channels = self._after(cache.recent.swapaxes(1, 2), projected.qkv)
        mixed, state = delta_rule.one_token(self._updates(projected, channels, places), cache.state)
        recent = channels[:, 1:].swapaxes(1, 2).astype(jnp.float32)
        return self._gated(mixed, projected.z), Memory(state, recent)

    def _whole_rows(self, tokens: Tokens, places: Places) -> tuple[Channels, State]:
        channels = jnp.pad(tokens.qkv, [(0, 0), (self.taps - 1, 0), (0, 0), (0, 0)])
        updates = self._updates(tokens, channels, places)
        with jax.named_scope("state"):
            mixed, state = delta_rule.in_chunks(updates, self.lowering)
        return self._gated(mixed, tokens.z), state

    def _split_rows(self, tokens: Tokens, places: Places) -> Channels:
        """Mix rows of which each device has a part. The tokens stay, and the states travel."""
        updates, across = self._updates(tokens, tokens.qkv, places, split=True), context_axes()

        def local(*own: Array) -> tuple[Values]:
            return delta_rule.in_chunks(Updates(*own), self.lowering, across)[:1]

        axes = (*BY_HEAD, None)
        with jax.named_scope("state"):
            arguments = [(x, axes[: x.ndim]) for x in updates]
            (mixed,) = per_part(local, arguments, [(updates.v.shape, axes)])
        return self._gated(mixed, tokens.z)

    def _after(self, earlier: Channels, new: Channels) -> Channels:
        return jnp.concatenate([earlier.astype(new.dtype), new], axis=1)

    def _updates(
        self, tokens: Tokens, channels: Channels, places: Places, *, split: bool = False
    ) -> Updates:
        """Convolve `channels`, which are the tokens' own behind `taps - 1` earlier ones.

        If the rows are `split`, those earlier ones are left out, and fetched from other devices.
        """
        (rows, length), positions = tokens.z.shape[:2], places.positions_in(tokens.z)

        @functools.partial(jax.checkpoint, prevent_cse=False)  # Only the narrow input is saved.
        def convolved(channels: Channels, weights: Array) -> tuple[Array, ...]:
            moved = delayed(channels, BY_HEAD, self.taps - 1) if split else None

            def tap(index: int) -> Array:
                own = moved[index] if moved else channels[:, index : index + length]
                own = own.astype(jnp.float32)
                inside = positions[:, :, None, None] >= self.taps - 1 - index  # its document
                return jnp.where(inside, own, 0) * weights[index][None, None]

            wide = constrain(jax.nn.silu(sum(map(tap, range(self.taps)))), BY_HEAD)
            q, k, v = jnp.split(wide, [self.key_dim, 2 * self.key_dim], axis=-1)
            q, k = (x * jax.lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + 1e-6) for x in (q, k))
            v = v.reshape(*v.shape[:3], self.group, self.value_dim)
            return tuple(x.astype(self.dtype) for x in (q * self.key_dim**-0.5, k, v))

        q, k, v = convolved(channels, self.conv[...])
        scale, bias = (
            x[...].reshape(1, 1, self.heads, -1) for x in (self.decay_scale, self.decay_bias)
        )
        decay, rate = jnp.unstack(tokens.gates, axis=2)
        decay = -jnp.exp(scale) * jax.nn.softplus(decay + bias)
        starts = jnp.broadcast_to(positions == 0, (rows, length))
        return Updates(q, k, v, decay, jax.nn.sigmoid(rate), starts)

    def _gated(self, mixed: Values, z: Array) -> Channels:
        @functools.partial(jax.checkpoint, prevent_cse=False)  # Only the narrow inputs are saved.
        def gated(mixed: Values, z: Array, gain: Array) -> Channels:
            normed = normalized(mixed, self.norm.prologue.eps, 1) * gain[None, None, None, None]
            return (normed.reshape(z.shape) * jax.nn.silu(z.astype(jnp.float32))).astype(self.dtype)

        return constrain(gated(mixed.astype(self.dtype), z, self.norm.gain), BY_HEAD)


register_mixer("deltanet", DeltaNet)
