"""A source's logits from the trainer's own model, with no cache: what a decoder must agree with."""

from collections.abc import Callable, Sequence

import jax
import numpy as np

from fp8train.inference.runner import Runner
from fp8train.inference.source import Source
from fp8train.models.skeleton import Skeleton
from fp8train.models.stored import stack
from fp8train.models.transformer import Transformer
from fp8train.precision.backend import Backend


def float32_logits(source: Source, length: int) -> Callable[[Sequence[int]], np.ndarray]:
    """For texts of up to `length` tokens."""
    runner, model = Runner(source, "fp32"), source.model
    skeleton = Skeleton(
        lambda backend: Transformer(model, runner.recipe, backend, jax.random.key(0)),
        Backend.plain(jax.devices()[0]),
    )
    weights = skeleton.join(stack(runner.load()[0], skeleton.parts.values(), runner.layout))

    @jax.jit
    def run(weights: dict[str, jax.Array], tokens: jax.Array) -> jax.Array:
        whole = skeleton.assemble(weights, {})
        return whole.logits(whole(tokens[None])[0])

    def logits(tokens: Sequence[int]) -> np.ndarray:
        padded = np.pad(np.array(tokens, np.int32), (0, length - len(tokens)))
        return np.asarray(run(weights, padded))[: len(tokens)]

    return logits
