"""A source's logits from the trainer's own model, with no cache: what a decoder must agree with."""

from collections.abc import Callable, Sequence

import jax
import numpy as np

from fp8train.inference.runner import Runner
from fp8train.inference.source import Source
from fp8train.kernels.lowering import Lowering
from fp8train.models import stored as portable
from fp8train.models.skeleton import Skeleton
from fp8train.models.transformer import Transformer


def float32_logits(source: Source, length: int) -> Callable[[Sequence[int]], np.ndarray]:
    """For texts of up to `length` tokens."""
    runner, model = Runner(source, "fp32"), source.model
    weights = portable.from_portable(portable.stack(runner.load()[0], model, runner.layout))
    skeleton = Skeleton(
        lambda: Transformer(model, runner.recipe, jax.random.key(0)),
        lowering=Lowering.for_device(jax.devices()[0]),
    )
    hidden = jax.jit(lambda weights, tokens: skeleton.assemble(weights, {})(tokens[None])[0])
    head = np.asarray(weights["head"] if "head" in weights else weights["embedding"].T)

    def logits(tokens: Sequence[int]) -> np.ndarray:
        padded = np.pad(np.array(tokens, np.int32), (0, length - len(tokens)))
        return np.asarray(hidden(weights, padded))[: len(tokens)] @ head

    return logits
