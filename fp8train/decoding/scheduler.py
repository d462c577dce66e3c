"""Runs requests through an engine. A finished slot takes the next while the others go on."""

import collections
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import jax

from fp8train.decoding.decoder import DecoderWeights
from fp8train.decoding.engine import FREE, IDLE, Engine, Feed, bucket
from fp8train.errors import Failure


@dataclass
class Request:
    """A prompt to continue or to score, with the tokens and losses that it has so far."""

    prompt: Sequence[int]
    max_tokens: int
    stops: Callable[[list[int]], bool] = lambda tokens: False
    forced: Sequence[int] = ()  # the tokens to score, in place of those that the model would choose
    tokens: list[int] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    done: bool = False


def decode(engine: Engine, weights: DecoderWeights, requests: Sequence[Request]) -> Iterator[None]:
    """Generate the requests' tokens in place, and yield after each step.

    Each request draws from its own random stream.
    """
    waiting = collections.deque(enumerate(requests))
    running: dict[int, Request] = {}
    state, feed = engine.new_state(), Feed.idle(engine.slots)
    while waiting or running:
        for slot in range(engine.slots):
            if waiting and slot not in running:
                feed.streams[slot], request = waiting.popleft()
                state = engine.admit(weights, state, request.prompt, slot)
                feed.tokens[slot] = request.prompt[-1]
                feed.positions[slot] = len(request.prompt) - 1
                running[slot] = request
        for slot, request in running.items():
            feed.forced[slot] = request.forced[len(request.tokens)] if request.forced else FREE

        state, results = engine.generate(weights, state, feed)
        tokens, losses = (x.tolist() for x in jax.device_get(results))
        for slot, request in list(running.items()):
            # No mask hides a NaN in the cache from the slot's next request, so none may stay.
            if not math.isfinite(losses[slot]):
                raise Failure("the model's logits are not finite. Check its weights.")
            request.tokens.append(tokens[slot])
            request.losses.append(losses[slot])
            full = len(request.tokens) == request.max_tokens
            request.done = full or request.stops(request.tokens)
            feed.tokens[slot] = tokens[slot]
            feed.positions[slot] = IDLE if request.done else feed.positions[slot] + 1
            if request.done:
                del running[slot]
            elif feed.positions[slot] == engine.turning_point:
                state = engine.admit(weights, state, [*request.prompt, *request.tokens], slot)
        yield


def compile_for(engine: Engine, weights: DecoderWeights, requests: Sequence[Request]) -> None:
    """Run one token for each bucket that the requests need, so that `decode` compiles nothing."""
    prompts = sorted((request.prompt for request in requests), key=len)
    samples = {bucket(len(prompt) - 1): prompt for prompt in prompts}
    for _ in decode(engine, weights, [Request(p, 1) for p in samples.values() or [[0]]]):
        pass
