"""A source's logits from the trainer's own model, with no cache: what a decoder must agree with."""

from collections.abc import Callable, Sequence

import jax
import numpy as np

from fp8train.inference.runner import Runner
from fp8train.inference.source import Source


def float32_logits(source: Source, length: int) -> Callable[[Sequence[int]], np.ndarray]:
    """For texts of up to `length` tokens."""
    runner = Runner(source, "fp32")
    skeleton, weights, scales = runner.whole_model(runner.blueprint)

    @jax.jit
    def run(weights: dict[str, jax.Array], tokens: jax.Array) -> jax.Array:
        whole = skeleton.assemble(weights, scales)
        return whole.ends.logits(whole.hidden(tokens[None])[0][0])

    def logits(tokens: Sequence[int]) -> np.ndarray:
        padded = np.pad(np.array(tokens, np.int32), (0, length - len(tokens)))
        return np.asarray(run(weights, padded))[: len(tokens)]

    return logits
