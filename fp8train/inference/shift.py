"""Measures how far an export has moved a model's loss."""

import math
from dataclasses import replace
from typing import Any

import jax

from fp8train.config.data import DataConfig
from fp8train.config.objectives import ObjectiveConfig
from fp8train.config.parse import parse
from fp8train.data.corpus import Corpus
from fp8train.data.rows import Rows
from fp8train.data.sources import Sources
from fp8train.errors import UsageError, warn
from fp8train.inference.runner import Runner
from fp8train.inference.score import open_rows, score_rows
from fp8train.inference.source import Source, open_source
from fp8train.models.transformer import Tuning
from fp8train.runs.begun import begun_on
from fp8train.runs.folder import read_config
from fp8train.tracking.data_progress import tokenizing

_NOT_MEASURED = "the shift in loss is not measured:"
_FULLEST = 0.8  # The rest of a device is for the rows' work.
_MOST_TOKENS = {"cpu": 2**13, "gpu": 2**18}  # The same rows are scored, so few show the shift.


class Shifts:
    """The shifts that an export of `source` brings. Bad data is refused here, before any write.

    Its weights are rounded if they are to be `served` in FP8. And adapters that were trained over
    an FP8 base then meet the wide one.
    """

    def __init__(self, source: Source, data: str | None, *, served: bool) -> None:
        self._source, self._served, self._rounded = source, served, source.rounds_its_base
        if data is not None and not (data and (served or self._rounded)):
            raise UsageError(
                "--data takes a path, on which to measure --dtype fp8, or adapters' FP8 base. "
                "With neither, drop it."
            )
        if self._rounded:
            Runner(source)  # It refuses a run whose recipe comes from a plugin that is not loaded.
        self._rows = rows_to_score(source, data) if data else None

    def measure(self, out: str) -> dict[str, Any]:
        """Return the keys that the export's description gains: None for one that is unmeasured."""
        source, found = self._source, dict[str, Any]()
        rows = self._rows_that_fit() if self._served or self._rounded else None
        if self._rounded:
            runners = {"trained": Runner(source), "wide": Runner(source, "bf16")}
            found["base_loss"] = rows and _losses(runners, *rows)
        if self._served:
            found["loss"] = rows and _losses(_before_and_after(source, out), *rows)
        return found

    def _rows_that_fit(self) -> tuple[Any, int] | None:
        limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
        room = _FULLEST * (limit or math.inf) * jax.device_count()
        if 2 * self._source.model.matrix_parameters > room:
            warn(f"{_NOT_MEASURED} in bfloat16 the model does not fit these devices.")
            return None
        try:
            return self._rows or rows_to_score(self._source, None)
        except UsageError as error:
            warn(f"{_NOT_MEASURED} {error} --data PATH measures it.")
            return None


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
        rows, seq_len = open_rows(source, DataConfig(path, pack=source.packed or None))
        sets = [rows]
    elif source.run:
        stored = read_config(source.run)
        kind = ObjectiveConfig.variants.get(stored.get("objective", {}).get("name"))
        if getattr(kind, "reads_examples", False):
            raise UsageError("this run holds out no text.")
        config = parse(DataConfig, stored.get("data"), "data")
        seq_len = source.seq_len
        with tokenizing() as progress:
            sources = Sources(config, source.text.tokenizer, source.model.vocab_size, progress)
            corpus = Corpus(sources, seq_len, 0, begun_on(str(source.run)))
            sets = [held.rows for held in corpus.held_out.values()]
    else:
        raise UsageError("this model has no held-out data.")
    spaced = _Spaced(sets, max(_MOST_TOKENS.get(jax.default_backend(), 0) // seq_len, 1))
    if not spaced.count:
        raise UsageError("this run holds nothing out.")
    return spaced, seq_len


def _before_and_after(source: Source, out: str) -> dict[str, Runner]:
    """Run in bfloat16: `source`, its FP8 export's weights, and those with FP8 inputs too."""
    exported = replace(source, load=open_source(out).load, tuning=Tuning())
    return {
        "wide": Runner(replace(source, rounds_inputs=False), "bf16"),
        "fp8_weights": Runner(replace(exported, rounds_inputs=False), "bf16"),
        "fp8": Runner(replace(exported, rounds_inputs=True), "bf16"),
    }


def _losses(runners: dict[str, Runner], rows: Any, seq_len: int) -> dict[str, Any]:
    """Return each runner's mean loss, and the relative shift from the first one to the last."""
    found: dict[str, Any] = {}
    first, *_, last = names = list(runners)
    for name in names:  # A runner keeps its weights, so each one goes before the next one loads.
        total, tokens = map(sum, zip(*score_rows(runners.pop(name), rows, seq_len), strict=True))
        found |= {name: total / tokens, "tokens": tokens}
    return found | {"shift": found[last] / found[first] - 1}
