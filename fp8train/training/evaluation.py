"""The loss on held-out data."""

import jax

from fp8train.data.corpus import Corpus
from fp8train.training.state import TrainState
from fp8train.training.step import Program


def evaluate(program: Program, state: TrainState, corpus: Corpus) -> dict[str, float]:
    """`val_loss` in nats per token: the sources' losses, weighted as in training.

    With several sources, each one's own is there too. With nothing held out, the result is empty.
    """
    rows = program.batch_shape.shape[1]
    losses = {}
    for name in corpus.parts:
        total, targets = 0.0, 0
        for batch in corpus.held_out_batches(name, rows, program.config.eval.max_tokens):
            placed = jax.device_put(batch, program.layout.sharding(("batch",), (rows,)))
            total += float(program.evaluate(state.weights, state.scales, *placed))
            targets += int(batch[1].sum())
        if targets:
            losses[name] = total / targets
    if not losses:
        return {}
    shares = {name: corpus.parts[name].share for name in losses}
    mean = sum(shares[name] * loss for name, loss in losses.items()) / sum(shares.values())
    each = {f"val_loss/{name}": loss for name, loss in losses.items() if len(losses) > 1}
    return {"val_loss": mean} | each
