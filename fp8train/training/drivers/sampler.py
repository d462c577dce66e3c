"""`Sampler`: draws answers from a training state, on its own mesh and in its own rounding."""

import collections
import functools
import hashlib
import math
from collections.abc import Mapping, Sequence

import jax
import numpy as np

from fp8train.config.model import ModelConfig
from fp8train.config.objectives import GRPOConfig
from fp8train.config.schema import Config
from fp8train.decoding.engine import RULES, Engine, batch_shards, capacity_for, with_axes
from fp8train.decoding.loan import Loan
from fp8train.decoding.rollout import Rollout, Sample
from fp8train.models.skeleton import Skeleton
from fp8train.parallel.layout import Axes
from fp8train.runs.state import TrainState
from fp8train.training.step import Program

_SLOTS = 64  # on each shard of the batch
_CACHE_SHARE = 1 / 3  # of a device's memory


def held(shape: tuple[int, ...], axes: Axes, mesh: Mapping[str, int]) -> float:
    """Count the elements of one of the sampler's arrays that a device holds."""
    named = zip(reversed(shape), reversed(axes), strict=False)
    splits = (RULES.split(axis, size, mesh) for size, axis in named if axis)
    return math.prod(shape) / math.prod(mesh[name] for some in splits for name in some)


def slots_for(config: Config, skeleton: Skeleton, mesh: Mapping[str, int]) -> tuple[int, float]:
    """Return how many samples are decoded at a time, and the bytes of a device's caches."""
    assert isinstance(config.objective, GRPOConfig) and isinstance(config.model, ModelConfig)
    shards, each = batch_shards(mesh), 0.0
    sizes = (shards, capacity_for(config.model, config.seq_len, config.seq_len))

    def held_bytes(x: jax.ShapeDtypeStruct, axes: Axes) -> float:
        return held(x.shape, axes, mesh) * x.dtype.itemsize

    for template, count in collections.Counter(skeleton.stack.templates).items():
        mixer = template.module.mixer
        new = functools.partial(mixer.new_cache, *sizes, skeleton.blueprint.recipe.dtype)
        each += count * sum(jax.tree.leaves(with_axes(held_bytes, mixer, jax.eval_shape(new))))
    room = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    fitting = max(int(_CACHE_SHARE * (room or config.hardware.memory_bytes) / each), 1)
    wanted = min(config.objective.slots or min(_SLOTS, fitting) * shards, config.batch_size)
    return wanted + -wanted % shards, -(-wanted // shards) * each


class Sampler:
    """Holds the programs that sample. Weights and caches exist only during a call."""

    def __init__(self, program: Program, settings: GRPOConfig, max_tokens: int) -> None:
        config, blueprint, mesh = program.config, program.objective.blueprint, program.layout.mesh
        slots = slots_for(config, program.skeleton, mesh.shape)[0]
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
