"""Measures how far an export in FP8 has moved a model's loss."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp

from fp8train.config.data import DataConfig
from fp8train.config.parse import parse
from fp8train.data.corpus import Corpus
from fp8train.data.rows import Rows
from fp8train.data.sources import Sources
from fp8train.errors import UsageError
from fp8train.inference.runner import Runner
from fp8train.inference.score import open_rows, score_rows
from fp8train.inference.source import Source, open_source
from fp8train.numerics.formats import E4M3
from fp8train.numerics.quantize import quantize, scale_for
from fp8train.precision.operand import Operand
from fp8train.precision.recipe import Role, ScaleState
from fp8train.precision.recipes.wide import Wide
from fp8train.runs.folder import read_config
from fp8train.tracking.data_progress import tokenizing

_MOST_TOKENS = {"cpu": 2**13, "gpu": 2**18}  # The same rows are scored, so few show the shift.


@dataclass(frozen=True, kw_only=True)
class TokenScaled(Wide):
    """Rounds each token's input to E4M3 under a scale of its own, as a server does."""

    def operand(
        self, x: jax.Array, role: Role, state: ScaleState, lead: int, **how: Any
    ) -> tuple[Operand, None]:
        if role is Role.INPUT:
            amax = jnp.abs(x.astype(jnp.float32)).max(tuple(range(lead, x.ndim)), keepdims=True)
            scale = scale_for(amax, E4M3.largest, 0)
            x = quantize(x, scale, E4M3, how["lowering"].value).astype(jnp.float32) / scale
        return Operand(x.astype(self.dtype)), None


class _Spaced:
    """At most `count` rows, evenly spaced over all of some sets."""

    def __init__(self, sets: list[Rows], count: int) -> None:
        self._sets, self._total = sets, sum(rows.count for rows in sets)
        self.count = min(count, self._total)

    def __getitem__(self, index: int) -> Any:
        index = index * self._total // self.count
        for rows in self._sets:
            if index < rows.count:
                break
            index -= rows.count
        return rows[index]


def rows_to_score(source: Source, path: str | None) -> tuple[Any, int]:
    """Rows of the data at `path`, or else of a run's held-out data; and their length."""
    if path:
        rows, seq_len = open_rows(
            source, DataConfig(path, pack=source.packed or None), source.seq_len
        )
        sets = [rows]
    elif source.run:
        config, seq_len = (
            parse(DataConfig, read_config(source.run).get("data"), "data"),
            source.seq_len,
        )
        with tokenizing() as progress:
            sources = Sources(config, source.text.tokenizer, source.model.vocab_size, progress)
            sets = [part.held_out_rows for part in Corpus(sources, seq_len, 0).parts.values()]
    else:
        raise UsageError("this model has no held-out data.")
    spaced = _Spaced(sets, max(_MOST_TOKENS.get(jax.default_backend(), 0) // seq_len, 1))
    if not spaced.count:
        raise UsageError("this run holds nothing out.")
    return spaced, seq_len


def measure_shift(source: Source, out: str, rows: Any, seq_len: int) -> dict[str, Any]:
    """The loss in bfloat16: of `source`, of its export's weights, and with FP8 inputs too."""
    exported = replace(source, load=open_source(out).load)
    found: dict[str, Any] = {}
    for name, own in {"wide": source, "fp8_weights": exported, "fp8": exported}.items():
        runner = Runner(replace(own, trained_in=None), "bf16")
        runner.recipe = TokenScaled() if name == "fp8" else runner.recipe
        total, tokens = map(sum, zip(*score_rows(runner, rows, seq_len), strict=True))
        found |= {name: total / tokens, "tokens": tokens}
    return found | {"shift": found["fp8"] / found["wide"] - 1}
