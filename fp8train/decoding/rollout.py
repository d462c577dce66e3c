"""Samples groups of answers for training. The loop over tokens runs on the devices.

The host steps in only where a slot has finished, to give it the next sample.
"""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from fp8train.decoding.decoder import DecoderWeights
from fp8train.decoding.engine import IDLE, Engine, State, keys_at, padded
from fp8train.decoding.sampling import Sampling
from fp8train.models.loss import tempered
from fp8train.models.stored import sharded


class Sample(NamedTuple):
    """One answer, with the stop token that ended it."""

    tokens: Any
    nats: Any  # each token's negative log-probability, at the temperature
    experts: Any  # for each token that was read, the prompt's too: those it took in each layer


class Slots(NamedTuple):
    """The samples that are under way."""

    caches: State
    tokens: Int[Array, "slots"]  # the next step's inputs
    positions: Int[Array, "slots"]  # of those, or IDLE
    streams: Int[Array, "slots"]
    counts: Int[Array, "slots"]  # of each one's tokens so far
    made: Sample  # of arrays that are slots x max_tokens


class Rollout:
    """Continues prompts with an `engine`, until a stop token or for `max_tokens`."""

    def __init__(self, engine: Engine, max_tokens: int, temperature: float) -> None:
        self.engine, self.max_tokens, self._temperature = engine, max_tokens, temperature
        layout, model = engine.layout, engine.decoder.blueprint.config

        def by_slot(dtype: str, *shape: Any) -> Any:
            like = jax.ShapeDtypeStruct((engine.slots, *shape), dtype)
            return sharded(layout, like, ("batch", *[None] * len(shape)))

        chosen = (max_tokens, model.layers, model.experts_per_token)
        experts = by_slot("int16", *chosen) if model.experts else None
        each = by_slot("int32")
        made = Sample(by_slot("int32", max_tokens), by_slot("float32", max_tokens), experts)
        self.shapes = Slots(engine.state_shapes, each, each, each, each, made)
        own, whole = jax.tree.map(lambda x: x.sharding, self.shapes), layout.replicated
        self._empty = layout.jit(self._new_slots, out_shardings=own)
        self.prefill = engine.alone.jit(engine.read_prompt, out_shardings=(None, whole))
        self._admit = layout.jit(self._with_prompt, out_shardings=own, donate_argnums=0)
        self.advance = layout.jit(self._advance, out_shardings=(own, whole), donate_argnums=1)
        self._take = layout.jit(
            lambda made, slot: jax.tree.map(lambda x: x[slot], made), out_shardings=whole
        )

    def __call__(
        self,
        weights: DecoderWeights,
        prompts: Sequence[Sequence[int]],
        streams: Sequence[Sequence[int]],
        key: tuple[int, int],
        stops: Sequence[int],
    ) -> list[Sample]:
        """Draw a sample of each prompt for each of its `streams`, in that order.

        A sample's random numbers follow from `key` and its stream alone.
        """
        numbered = ((n, stream) for n, own in enumerate(streams) for stream in own)
        waiting, running = collections.deque(enumerate(numbered)), dict[int, Any]()
        found: list[Any] = [None] * len(waiting)
        slots, read = self._empty(), -1
        arguments = np.array(key, np.uint32), np.array([*stops, -1], np.int32)
        while waiting or running:
            for slot in range(self.engine.slots):
                if waiting and slot not in running:
                    index, (number, stream) = waiting.popleft()
                    prompt = prompts[number]
                    if read != number:  # A group's samples come together, and share this.
                        read, (prefix, routes) = number, self.prefill(weights, *padded(prompt))
                    start = np.array([prompt[-1], len(prompt) - 1, stream], np.int32)
                    slots = self._admit(slots, prefix, slot, start)
                    running[slot] = index, len(prompt) - 1, routes
            busy = len(running) - 1 if waiting else 0
            slots, ended = self.advance(weights, slots, *arguments, busy)
            counts = np.asarray(ended).tolist()
            taken = {slot: self._take(slots.made, slot) for slot in running if counts[slot]}
            for slot, made in jax.device_get(taken).items():
                index, length, before = running.pop(slot)
                tokens, nats, experts = (x if x is None else x[: counts[slot]] for x in made)
                if experts is not None:
                    before = np.asarray(before)[0]
                    experts = np.concatenate([before[len(before) - length :], experts])
                found[index] = Sample(tokens, nats, experts)
        return found

    def _new_slots(self) -> Slots:
        zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), self.shapes)
        # The first samples then lie in the ring in their order, and are summed as a trainer's are.
        cursor = jnp.int32(max(self.engine.capacity - self.max_tokens, 0))
        caches = zeros.caches._replace(cursor=cursor)
        return zeros._replace(caches=caches, positions=zeros.positions + IDLE)

    def _with_prompt(self, slots: Slots, prefix: Any, slot: Array, start: Array) -> Slots:
        """Start a sample in `slot`, from its prompt's last token, its position and a stream."""
        starts = zip(("tokens", "positions", "streams", "counts"), (*start, 0), strict=True)
        own = {name: getattr(slots, name).at[slot].set(x) for name, x in starts}
        return slots._replace(caches=self.engine.with_prompt(slots.caches, prefix, slot), **own)

    def _advance(
        self, weights: DecoderWeights, slots: Slots, seeds: Array, stops: Array, busy: Array
    ) -> tuple[Slots, Int[Array, "slots"]]:
        """Decode until at most `busy` slots go on. Also returns the length of each ended sample."""
        key = jax.random.fold_in(jax.random.key(seeds[0]), seeds[1])

        def step(slots: Slots) -> Slots:
            caches, tokens, positions, streams, counts, made = slots
            caches, logits, routes = self.engine.read_tokens(weights, caches, tokens, positions)
            tokens = Sampling(self._temperature).choose(logits, keys_at(key, streams, positions))
            new = Sample(tokens[:, None], self._nats(logits, tokens), routes)
            real = positions != IDLE
            columns = jnp.where(real, counts, self.max_tokens)  # An idle slot's is past the end.
            made = jax.tree.map(lambda whole, x: _written(whole, columns, x), made, new)
            counts += real
            goes_on = real & (counts < self.max_tokens) & ~jnp.isin(tokens, stops)
            positions = jnp.where(goes_on, positions + 1, IDLE)
            return Slots(caches, tokens, positions, streams, counts, made)

        slots = jax.lax.while_loop(lambda x: (x.positions != IDLE).sum() > busy, step, slots)
        return slots, jnp.where(slots.positions == IDLE, slots.counts, 0)

    def _nats(self, logits: Float[Array, "slots vocab"], tokens: Array) -> Float[Array, "slots 1"]:
        logits = logits[:, None]
        sums = jax.nn.logsumexp(logits, axis=-1)
        return tempered(self._temperature)(logits, sums, tokens[:, None])["loss"]


@jax.vmap
def _written(row: Array, column: Array, entry: Array) -> Array:
    """Write each slot's one new entry in place. One that lies past the end is dropped."""
    return row.at[column].set(entry[0], mode="drop")
