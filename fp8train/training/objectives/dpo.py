"""Direct preference optimization (Rafailov et al., 2023), as TRL defines it.

A row holds whole pairs. A pair's *margin* is the log-probability of its chosen answer, less that of
its rejected one.
"""

import functools
from typing import Any

import numpy as np

from fp8train.config.objectives import DPOConfig
from fp8train.config.schema import Config
from fp8train.data import flags
from fp8train.data.examples.mixed import Examples
from fp8train.data.examples.pairs import PairReader
from fp8train.data.examples.reading import Example, ExampleReader, Source
from fp8train.data.rows import pack
from fp8train.data.tokenizer import Tokenizer
from fp8train.training import fitting
from fp8train.training.examples import OnExamples
from fp8train.training.objectives import register_objective

_SHORTEST = 3  # tokens in a pair


class DPO(OnExamples):
    """The loss -log sigmoid(beta x (a pair's margin - its margin under the reference))."""

    settings: DPOConfig
    compares_passes = True
    sides = (", chosen", ", rejected")

    @property
    def most_pairs(self) -> int:
        """How many pairs a row may hold."""
        return max(self.row_length // _SHORTEST, 1)

    def batch(self, rows: np.ndarray) -> Any:
        return {"rows": rows, "reference": np.zeros((len(rows), self.most_pairs), np.float32)}

    def scored_share(self, batch: Any) -> Any:
        return _count_pairs(batch["rows"]).mean(dtype="float32")

    def loss(self, model: Any, batch: Any, share: Any) -> Any:
        """Find each pair's slope first. The gradient is then that of a weighted cross-entropy."""
        import jax
        import jax.numpy as jnp

        rows, beta = batch["rows"], self.settings.beta
        prediction = model(rows)
        margins = self.margins(jax.lax.stop_gradient(prediction.losses()), rows)
        rewards = beta * (margins - batch["reference"])
        real = jnp.arange(self.most_pairs)[None] < _count_pairs(rows)[:, None]
        each = jnp.where(real, share / len(rows), 0)
        pairs, signs = _places(rows)
        slopes = jnp.take_along_axis(each * beta * jax.nn.sigmoid(-rewards), pairs, 1, mode="clip")
        surrogate, _ = prediction.total(jnp.where(prediction.scored, signs * slopes, 0))
        terms = {
            "loss": jax.nn.softplus(-rewards),
            "reward_margin": rewards,
            "reward_accuracy": (rewards > 0).astype("float32"),
        }
        return surrogate, {name: (each * x).sum() for name, x in terms.items()}

    def margins(self, nats: Any, rows: Any) -> Any:
        """Return the margin of each pair in each row, given each target's cross-entropy."""
        import jax

        pairs, signs = _places(rows)
        add = functools.partial(jax.ops.segment_sum, num_segments=self.most_pairs)
        return jax.vmap(add)(-signs * nats, pairs)

    @property
    def driver(self) -> Any:
        from fp8train.training.drivers.preferences import Preferences

        return Preferences

    def summary(self) -> str:
        return f"dpo, with beta {self.settings.beta:g}, against the run's first weights"

    def reader(self, tokenizer: Tokenizer, vocabulary: int | None) -> ExampleReader:
        return PairReader(self.config.data, tokenizer, vocabulary)

    def arrange(
        self, reader: ExampleReader, sources: dict[str, Source], lengths: list[int], mesh: Any
    ) -> tuple[Examples, Config]:
        def cut(own: Config) -> Examples:
            size, fill = own.seq_len + 1, own.data.fill

            def packed(some: list[Example]) -> list[list[Example]]:
                rows = pack([len(x.entries) for x in some], size, fill)
                return [[some[index] for index in row] for row in rows]

            how: Any = {"longest": size, "arrange": packed, "fill": fill}
            return Examples(reader, sources, own.seq_len, own.seed, **how)

        config = self.config
        if "seq_len" in config.blanks:
            config = fitting.row_length(config, sum(lengths), max(lengths))
        return (
            fitting.batched(config, mesh, cut) if fitting.is_auto(config) else (cut(config), config)
        )


def _starts(rows: Any) -> Any:
    return (rows & (flags.FIRST | flags.EMPTY) == flags.FIRST).astype("int32")


def _count_pairs(rows: Any) -> Any:
    return _starts(rows).sum(-1) // 2


def _places(rows: Any) -> tuple[Any, Any]:
    """Return each target's pair in its row; and 1 if it is in the chosen answer, or else -1."""
    documents = _starts(rows).cumsum(1)[:, 1:] - 1
    return documents // 2, (1 - 2 * (documents % 2)).astype("float32")


register_objective("dpo", DPO, DPOConfig)
