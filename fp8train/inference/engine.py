"""The slot engine: prefill a prompt, insert it into a slot, generate a token for all slots.

The three operations are those of Google's JetStream.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from fp8train.config.lora import LoraConfig
from fp8train.config.mesh import Rules
from fp8train.config.model import ModelConfig
from fp8train.inference import cache, ring
from fp8train.inference.cache import LayerCache
from fp8train.inference.decoder import Decoder, Weights
from fp8train.inference.sampling import Sampling
from fp8train.kernels.attention import Keys, Queries, blockwise_attention
from fp8train.models.loss import cross_entropy
from fp8train.models.packed import Places
from fp8train.parallel.layout import Layout, constrain
from fp8train.precision.recipe import Recipe

RULES = Rules(batch=("data",), heads=("model",), mlp=("model",), vocab=("model",))
"""Slots on "data", and heads on "model". No weight has to be gathered for a token."""

SMALLEST_BUCKET = 16
IDLE = -1  # as a slot's position
FREE = -1  # as a slot's next token: the engine chooses it


class State(NamedTuple):
    layers: list[LayerCache]
    cursor: Int[Array, ""]  # the column of the ring that the next step writes


class Feed(NamedTuple):
    """What a step takes for each slot. The host keeps it, so freeing a slot costs nothing."""

    tokens: np.ndarray
    positions: np.ndarray  # of `tokens` in their texts, or IDLE
    streams: np.ndarray  # which random stream each draws from
    forced: np.ndarray  # the next token, to score a given text; or FREE

    @classmethod
    def idle(cls, slots: int) -> "Feed":
        return cls(*(np.full(slots, fill, np.int32) for fill in (0, IDLE, 0, FREE)))


class Engine:
    """Each slot attends to its own last `capacity` tokens. Older ones are overwritten."""

    def __init__(
        self,
        config: ModelConfig,
        recipe: Recipe,
        mesh: Mesh,
        *,
        slots: int,
        capacity: int,
        cache_dtype: DTypeLike | None = None,
        sampling: Sampling = Sampling(),  # noqa: B008
        seed: int = 0,
        rules: Rules = RULES,
        lora: LoraConfig | None = None,
    ) -> None:
        self.slots, self.capacity = slots, capacity
        self.cache_dtype = jnp.dtype(
            cache_dtype or (recipe.dtype if recipe.dtype == "float32" else ring.BF16)
        )
        self._config, self._sampling, self._seed = config, sampling, seed
        self.layout = layout = Layout(mesh, rules)
        self.decoder = Decoder(config, recipe, layout, slots, lora)
        # One prompt is not split over "data". `jit` keeps traces, so it gets a decoder of its own.
        alone = Layout(mesh, replace(rules, batch=()))
        self._prefiller = Decoder(config, recipe, alone, slots, lora)

        def placed(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            sharding = layout.sharding(cache.AXES if x.ndim else (), x.shape)
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

        self.state_shapes: State = jax.tree.map(placed, jax.eval_shape(self._blank))
        shardings = jax.tree.map(lambda x: x.sharding, self.state_shapes)
        self.prefill = alone.jit(self._prefill)
        self.insert = layout.jit(self._insert, out_shardings=shardings, donate_argnums=0)
        self.generate = layout.jit(
            self._generate, out_shardings=(shardings, layout.replicated), donate_argnums=1
        )

    def new_state(self) -> State:
        shapes = self.state_shapes
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype, device=x.sharding), shapes)

    @property
    def cache_bytes(self) -> int:
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(self.state_shapes.layers))

    def admit(self, weights: Weights, state: State, prompt: Sequence[int], slot: int) -> State:
        """Put all of `prompt` but its last token into `slot`. That one is the next step's input."""
        if len(prompt) == 1:
            return state
        length = len(prompt) - 1
        padded = np.pad(np.array(prompt[:-1], np.int32), (bucket(length) - length, 0))
        return self.insert(state, self.prefill(weights, padded, length), slot)

    def _store(self, k: Keys, v: Keys) -> LayerCache:
        return LayerCache.of(k, v, self.cache_dtype, self.decoder.lowering)

    def _blank(self) -> State:
        shape: Any = (self.slots, self.capacity, self._config.kv_heads, self._config.head_dim)
        layer = self._store(jnp.zeros(shape), jnp.zeros(shape))
        return State([layer] * self._config.layers, jnp.int32(0))

    def _prefill(
        self, weights: Weights, tokens: Int[Array, "bucket"], length: Int[Array, ""]
    ) -> list[LayerCache]:
        """The keys and values of a prompt of `length`, which is padded on the left."""
        positions = (jnp.arange(len(tokens)) - (len(tokens) - length))[None]
        places = Places(jnp.maximum(positions, 0), positions >= 0)
        limits, layers = self._config.reaches(self.capacity), []

        def mix(index: int, q: Queries, k: Keys, v: Keys) -> Queries:
            layers.append(self._store(k[:, -self.capacity :], v[:, -self.capacity :]))
            reach = jnp.minimum(jnp.maximum(positions, 0), limits[index])
            return blockwise_attention(q, k, v, self.decoder.lowering, reach)

        self._prefiller.run(weights, tokens[None], places, mix)
        return jax.tree.map(lambda x: constrain(x[0], cache.AXES[1:]), layers)

    def _insert(self, state: State, prefix: list[LayerCache], slot: Int[Array, ""]) -> State:
        def insert(whole: Array, prompt: Array) -> Array:
            return ring.insert_prompt(whole, prompt, slot, state.cursor)

        return state._replace(layers=jax.tree.map(insert, state.layers, prefix))

    def _generate(
        self, weights: Weights, state: State, feed: Any
    ) -> tuple[State, tuple[Int[Array, "slots"], Float[Array, "slots"]]]:
        """Each slot's next token, and its loss in nats."""
        positions = jnp.maximum(feed.positions, 0)[:, None]
        places = Places(positions, (feed.positions != IDLE)[:, None])
        limits, layers = self._config.reaches(self.capacity), list(state.layers)
        ages = ring.ages(self.capacity, state.cursor)[None]

        def write(whole: Array, token: Array) -> Array:
            return constrain(ring.write_token(whole, token, state.cursor), cache.AXES)

        def mix(index: int, q: Queries, k: Keys, v: Keys) -> Queries:
            layers[index] = jax.tree.map(write, layers[index], self._store(k, v))
            visible = ages <= jnp.minimum(positions, limits[index])
            return layers[index].attend(q, visible, self.decoder.lowering)

        x = self.decoder.run(weights, feed.tokens[:, None], places, mix)
        logits = self.decoder.logits(weights, x[:, 0])
        # A draw depends on the text and the place in it, and not on the slot or the step.
        fold = jax.vmap(jax.random.fold_in)
        seeds = jnp.broadcast_to(jax.random.key(self._seed), self.slots)
        chosen = self._sampling.choose(logits, fold(fold(seeds, feed.streams), positions[:, 0]))
        tokens = jnp.where(feed.forced == FREE, chosen, feed.forced)
        losses = cross_entropy(logits[:, None], tokens[:, None])[:, 0]
        return State(layers, (state.cursor + 1) % self.capacity), (tokens, losses)


def bucket(length: int) -> int:
    """The length to which a prompt is padded. Each bucket is one compile.

    >>> [bucket(n) for n in (1, 16, 17, 100, 5000)]
    [16, 16, 32, 128, 8192]
    """
    return max(1 << (length - 1).bit_length(), SMALLEST_BUCKET)
