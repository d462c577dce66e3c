"""`Sampler`: draws answers from a training state, on its own mesh and in its own rounding."""

import collections
import hashlib
from collections.abc import Sequence

import numpy as np

from fp8train.config.objectives import GRPOConfig
from fp8train.decoding.engine import Engine, capacity_for
from fp8train.decoding.loan import Loan
from fp8train.decoding.rollout import Rollout, Sample
from fp8train.runs.state import TrainState
from fp8train.training.step import Program

_SLOTS = 64  # on each shard of the batch


def slot_count(settings: GRPOConfig, batch_size: int, shards: int) -> int:
    """Return how many samples are decoded at a time."""
    wanted = min(settings.slots or _SLOTS * shards, batch_size)
    return wanted + -wanted % shards


class Sampler:
    """Holds the programs that sample. Weights and caches exist only during a call."""

    def __init__(self, program: Program, settings: GRPOConfig, max_tokens: int) -> None:
        config, blueprint, mesh = program.config, program.objective.blueprint, program.layout.mesh
        slots = slot_count(settings, config.batch_size, mesh.size // mesh.shape["model"])
        capacity = capacity_for(blueprint.config, config.seq_len, config.seq_len)
        engine = Engine(blueprint, mesh, slots=slots, capacity=capacity, strict=True)
        shapes, self._seed = program.state_shapes, config.seed
        own = engine.decoder.skeleton
        arrays = {name: shapes.model_arrays[name] for name in own.parameters | own.frozen}
        self.loan = Loan(engine.decoder, arrays, shapes.scales)
        self.rollout = Rollout(engine, max_tokens, settings.temperature)

    def __call__(
        self,
        state: TrainState,
        prompts: Sequence[list[int]],
        count: int,
        step: int,
        stops: Sequence[int],
    ) -> list[Sample]:
        """Draw `count` samples of each prompt, as the seed, the step and the prompt decide."""
        drawn, streams = collections.Counter[bytes](), []
        for prompt in prompts:
            text = np.array(prompt, "<i4").tobytes()  # One that comes twice gets further samples.
            streams.append([_stream(text, drawn[text] + nth) for nth in range(count)])
            drawn[text] += count
        with self.loan(state.weights, state.base, state.scales) as weights:
            return self.rollout(weights, prompts, streams, (self._seed, step), stops)


def _stream(prompt: bytes, nth: int) -> int:
    digest = hashlib.blake2b(prompt + nth.to_bytes(4, "little"), digest_size=4).digest()
    return int.from_bytes(digest, "little") >> 1
