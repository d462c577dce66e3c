"""The slot engine: prefill a prompt, insert it into a slot, generate a token for all slots.

The three operations are those of Google's JetStream.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from fp8train.config.mesh import Rules, WholeRows
from fp8train.config.model import ModelConfig
from fp8train.decoding.decoder import Decoder, DecoderWeights
from fp8train.decoding.sampling import Sampling
from fp8train.models.loss import cross_entropy
from fp8train.models.mixer import Mixer
from fp8train.models.packed import Places
from fp8train.models.routing import Routes
from fp8train.models.stored import sharded
from fp8train.models.transformer import TransformerBlueprint
from fp8train.parallel.layout import Axes, Layout, constrain

RULES = WholeRows(batch=("data",), heads=("model",), mlp=("model",), vocab=("model",))
"""Slots on "data" and "context", and heads on "model". No weight has to be gathered for a token."""

SMALLEST_BUCKET = 16
_CAPACITY_STEP = 64  # Near lengths share a compiled program.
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
        strict: bool = False,  # see `Layout`
    ) -> None:
        self.slots, self.capacity, scaling = slots, capacity, blueprint.config.rope_scaling
        # Under LongRoPE, the position at which all of a text turns otherwise, and is read again.
        self.turning_point = scaling.original_context if scaling and scaling.long_factor else None
        wide = "float32" if blueprint.recipe.dtype == "float32" else "bfloat16"
        self._dtype, self._sampling, self._seed = jnp.dtype(cache_dtype or wide), sampling, seed
        self.layout = layout = Layout(mesh, rules, strict=strict)
        self.decoder = Decoder(blueprint, layout, slots)
        # One prompt is not split over "data". `jit` keeps traces, so it gets a decoder of its own.
        self.alone = alone = Layout(mesh, replace(rules, batch=()), strict=strict)
        self._prefiller = Decoder(blueprint, alone, slots)

        def cache_shapes(mixer: Mixer) -> Any:
            cache = jax.eval_shape(lambda: mixer.new_cache(slots, capacity, self._dtype))
            return with_axes(functools.partial(sharded, layout), mixer, cache)

        cursor: Any = sharded(layout, jnp.int32(0), ())
        self.state_shapes = State(list(map(cache_shapes, self.decoder.mixers)), cursor)
        shardings = jax.tree.map(lambda x: x.sharding, self.state_shapes)
        self.prefill = alone.jit(lambda *prompt: self.read_prompt(*prompt)[0])
        self.insert = layout.jit(self.with_prompt, out_shardings=shardings, donate_argnums=0)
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
        if not (prompt[1:] or any(mixer.recurrent for mixer in self.decoder.mixers)):
            return state
        return self.insert(state, self.prefill(weights, *padded(prompt)), slot)

    def read_prompt(
        self, weights: DecoderWeights, tokens: Int[Array, "bucket"], length: Int[Array, ""]
    ) -> tuple[list[Any], Routes]:
        """Return each layer's cache of a prompt, which is padded on the left, and its routes."""
        positions = (jnp.arange(len(tokens)) - (len(tokens) - length))[None]
        lengths, layers = jnp.full_like(positions, length + 1), []  # with the next step's token
        places = Places(jnp.maximum(positions, 0), positions >= 0, lengths=lengths)

        def mix(index: int, mixer: Mixer, projected: Any) -> Array:
            empty = mixer.new_cache(1, self.capacity, self._dtype)
            mixed, cache = mixer.prefill(projected, places, empty)
            layers.append(with_axes(constrain, mixer, cache))
            return mixed

        return layers, self._prefiller.run(weights, tokens[None], places, mix)[1]

    def with_prompt(self, state: State, prefix: list[Any], slot: Int[Array, ""]) -> State:
        """Put the caches that `read_prompt` gave into one slot."""
        each = zip(self.decoder.mixers, state.layers, prefix, strict=True)
        layers = [own.insert(x, new, slot, state.cursor) for own, x, new in each]
        return State(layers, state.cursor)

    def read_tokens(
        self, weights: DecoderWeights, state: State, tokens: Array, positions: Array
    ) -> tuple[State, Float[Array, "slots vocab"], Routes]:
        """Read one token of each slot. Returns the next state, the logits and the routes."""
        real, layers = (positions != IDLE)[:, None], list(state.layers)
        places = Places(jnp.maximum(positions, 0)[:, None], real, cursor=state.cursor)

        def mix(index: int, mixer: Mixer, projected: Any) -> Array:
            mixed, cache = mixer.decode(projected, places, layers[index])
            layers[index] = with_axes(constrain, mixer, cache)
            return mixed

        x, routes = self.decoder.run(weights, tokens[:, None], places, mix)
        state = State(layers, (state.cursor + 1) % self.capacity)
        return state, self.decoder.logits(weights, x[:, 0]), routes

    def _generate(
        self, weights: DecoderWeights, state: State, feed: Any
    ) -> tuple[State, tuple[Int[Array, "slots"], Float[Array, "slots"]]]:
        """Choose each slot's next token. Returns the next state, the tokens and their losses."""
        state, logits, _ = self.read_tokens(weights, state, feed.tokens, feed.positions)
        keys = keys_at(jax.random.key(self._seed), feed.streams, feed.positions)
        tokens = jnp.where(feed.forced == FREE, self._sampling.choose(logits, keys), feed.forced)
        return state, (tokens, cross_entropy(logits[:, None], tokens[:, None])[:, 0])


def keys_at(key: Array, streams: Int[Array, "slots"], positions: Int[Array, "slots"]) -> Array:
    """Return each slot's key. It depends on the text and the place in it, and not on the slot."""
    fold = jax.vmap(jax.random.fold_in)
    return fold(fold(jnp.broadcast_to(key, len(streams)), streams), jnp.maximum(positions, 0))


def padded(prompt: Sequence[int]) -> tuple[np.ndarray, int]:
    """Return all of a prompt but its last token, padded on the left; and that length."""
    length = len(prompt) - 1
    return np.pad(np.array(prompt[:-1], np.int32), (bucket(length) - length, 0)), length


def capacity_for(model: ModelConfig, context: int, longest: int) -> int:
    """Return the smallest ring capacity that holds all that `longest` tokens attend to."""
    return max(model.reaches(min(longest + -longest % _CAPACITY_STEP, context))) + 1


def batch_shards(mesh: Mapping[str, int]) -> int:
    """Count the parts into which a mesh splits the slots, under `RULES`."""
    return math.prod(mesh.values()) // mesh["model"]


def with_axes(function: Callable[[Any, Axes], Any], mixer: Mixer, cache: Any) -> Any:
    """Map `function` over the arrays of a mixer's cache, each with its logical axes."""
    axes = mixer.cache_axes
    return jax.tree.map(lambda x: function(x, (*axes, *[None] * x.ndim)[: x.ndim]), cache)


def bucket(length: int) -> int:
    """Return the length to which a prompt is padded. Each bucket is one compile.

    >>> [bucket(n) for n in (1, 16, 17, 100, 5000)]
    [16, 16, 32, 128, 8192]
    """
    return max(1 << (length - 1).bit_length(), SMALLEST_BUCKET)
