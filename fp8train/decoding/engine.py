"""The slot engine: prefill a prompt, insert it into a slot, generate a token for all slots.

The three operations are those of Google's JetStream.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from fp8train.config.mesh import Rules
from fp8train.decoding.decoder import Decoder, DecoderWeights
from fp8train.decoding.sampling import Sampling
from fp8train.models.loss import cross_entropy
from fp8train.models.mixer import Mixer
from fp8train.models.packed import Places
from fp8train.models.stored import sharded
from fp8train.models.transformer import TransformerBlueprint
from fp8train.parallel.layout import Axes, Layout, constrain

RULES = Rules(batch=("data",), heads=("model",), mlp=("model",), vocab=("model",))
"""Slots on "data", and heads on "model". No weight has to be gathered for a token."""

SMALLEST_BUCKET = 16
IDLE = -1  # as a slot's position
FREE = -1  # as a slot's next token: the engine chooses it


class State(NamedTuple):
    """The caches of all slots."""

    layers: list[Any]  # each mixer's own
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
        blueprint: TransformerBlueprint,
        mesh: Mesh,
        *,
        slots: int,
        capacity: int,
        cache_dtype: DTypeLike | None = None,
        sampling: Sampling = Sampling(),  # noqa: B008
        seed: int = 0,
        rules: Rules = RULES,
    ) -> None:
        self.slots, self.capacity, scaling = slots, capacity, blueprint.config.rope_scaling
        # Under LongRoPE, the position at which all of a text turns otherwise, and is read again.
        self.turning_point = scaling.original_context if scaling and scaling.long_factor else None
        wide = "float32" if blueprint.recipe.dtype == "float32" else "bfloat16"
        self._dtype, self._sampling, self._seed = jnp.dtype(cache_dtype or wide), sampling, seed
        self.layout = layout = Layout(mesh, rules)
        self.decoder = Decoder(blueprint, layout, slots)
        # One prompt is not split over "data". `jit` keeps traces, so it gets a decoder of its own.
        alone = Layout(mesh, replace(rules, batch=()))
        self._prefiller = Decoder(blueprint, alone, slots)

        def cache_shapes(mixer: Mixer) -> Any:
            cache = jax.eval_shape(lambda: mixer.new_cache(slots, capacity, self._dtype))
            return _with_axes(functools.partial(sharded, layout), mixer, cache)

        cursor: Any = sharded(layout, jnp.int32(0), ())
        self.state_shapes = State(list(map(cache_shapes, self.decoder.mixers)), cursor)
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

    def admit(
        self, weights: DecoderWeights, state: State, prompt: Sequence[int], slot: int
    ) -> State:
        """Put all of `prompt` but its last token into `slot`. That one is the next step's input."""
        length = len(prompt) - 1
        if not (length or any(mixer.recurrent for mixer in self.decoder.mixers)):
            return state
        padded = np.pad(np.array(prompt[:-1], np.int32), (bucket(length) - length, 0))
        return self.insert(state, self.prefill(weights, padded, length), slot)

    def _prefill(
        self, weights: DecoderWeights, tokens: Int[Array, "bucket"], length: Int[Array, ""]
    ) -> list[Any]:
        """Return each layer's cache of a prompt of `length`, which is padded on the left."""
        positions = (jnp.arange(len(tokens)) - (len(tokens) - length))[None]
        lengths, layers = jnp.full_like(positions, length + 1), []  # with the next step's token
        places = Places(jnp.maximum(positions, 0), positions >= 0, lengths=lengths)

        def mix(index: int, mixer: Mixer, projected: Any) -> Array:
            empty = mixer.new_cache(1, self.capacity, self._dtype)
            mixed, cache = mixer.prefill(projected, places, empty)
            layers.append(_with_axes(constrain, mixer, cache))
            return mixed

        self._prefiller.run(weights, tokens[None], places, mix)
        return layers

    def _insert(self, state: State, prefix: list[Any], slot: Int[Array, ""]) -> State:
        each = zip(self.decoder.mixers, state.layers, prefix, strict=True)
        layers = [own.insert(x, new, slot, state.cursor) for own, x, new in each]
        return State(layers, state.cursor)

    def _generate(
        self, weights: DecoderWeights, state: State, feed: Any
    ) -> tuple[State, tuple[Int[Array, "slots"], Float[Array, "slots"]]]:
        """Choose each slot's next token. Returns the next state, the tokens and their losses."""
        positions = jnp.maximum(feed.positions, 0)[:, None]
        places = Places(positions, (feed.positions != IDLE)[:, None], cursor=state.cursor)
        layers = list(state.layers)

        def mix(index: int, mixer: Mixer, projected: Any) -> Array:
            mixed, cache = mixer.decode(projected, places, layers[index])
            layers[index] = _with_axes(constrain, mixer, cache)
            return mixed

        x = self.decoder.run(weights, feed.tokens[:, None], places, mix)
        logits = self.decoder.logits(weights, x[:, 0])
        # A draw depends on the text and the place in it, and not on the slot or the step.
        fold = jax.vmap(jax.random.fold_in)
        seeds = jnp.broadcast_to(jax.random.key(self._seed), self.slots)
        chosen = self._sampling.choose(logits, fold(fold(seeds, feed.streams), positions[:, 0]))
        tokens = jnp.where(feed.forced == FREE, chosen, feed.forced)
        losses = cross_entropy(logits[:, None], tokens[:, None])[:, 0]
        return State(layers, (state.cursor + 1) % self.capacity), (tokens, losses)


def _with_axes(function: Callable[[Any, Axes], Any], mixer: Mixer, cache: Any) -> Any:
    """Map `function` over the arrays of a mixer's cache, each with its logical axes."""
    axes = mixer.cache_axes
    return jax.tree.map(lambda x: function(x, (*axes, *[None] * x.ndim)[: x.ndim]), cache)


def bucket(length: int) -> int:
    """Return the length to which a prompt is padded. Each bucket is one compile.

    >>> [bucket(n) for n in (1, 16, 17, 100, 5000)]
    [16, 16, 32, 128, 8192]
    """
    return max(1 << (length - 1).bit_length(), SMALLEST_BUCKET)
