"""Measures how far an export moves a model's loss, with whatever data there is."""

import functools
import math
from typing import Any

import jax

from fp8train.errors import UsageError, warn
from fp8train.inference.quantizing import mending
from fp8train.inference.quantizing.formats import SERVING_FORMATS
from fp8train.inference.quantizing.losses import RowLosses, batches
from fp8train.inference.quantizing.quantizer import Choice, Quantizer
from fp8train.inference.quantizing.rows import ExportRows, RowSample
from fp8train.inference.runner import Runner
from fp8train.inference.source import Source

_NOT_MEASURED = "the shift in loss is not measured:"
_FULLEST = 0.8  # The rest of a device is for the rows' work.
_TO_LOAD_A_RUN = 12  # bytes a weight, in float32: as stored, as stacked, and as fused


class Shifts:
    """The shifts that an export of `source` brings. Bad data is refused here, before any write.

    A quantized `dtype` rounds the model, and may raise its loss by `max_shift`. And adapters that
    were trained over an FP8 base then meet the wide one.
    """

    def __init__(
        self, source: Source, data: str | None, dtype: str | None, max_shift: float | None = None
    ) -> None:
        self._source, self._max_shift = source, max_shift
        if data is not None and not (data and (dtype in SERVING_FORMATS or source.rounds_its_base)):
            raise UsageError(
                "--data takes a path, on which to measure --dtype fp8 or nvfp4, or adapters' FP8 "
                "base. With neither, drop it."
            )
        if source.rounds_its_base:
            Runner(source)  # It refuses a run whose recipe comes from a plugin that is not loaded.
        self._given = ExportRows.of(source, data) if data else None
        self._as_trained: RowSample | None = None  # to score in a run's `nvfp4_forward`

    def choose(self, quantizer: Quantizer) -> Choice:
        """Decide which sites an export quantizes, and report its "loss", or None if unmeasured."""
        if not (quantizer.eligible and self._rows):
            return quantizer.unmeasured()._replace(report={"loss": None})
        limit = quantizer.form.max_shift if self._max_shift is None else self._max_shift
        choice, sample = mending.choose(quantizer, self._rows, limit)
        self._as_trained = sample if quantizer.as_trained else None
        return choice

    def completed(self, written: dict[str, Any]) -> dict[str, Any]:
        """Add to an export's description what it takes the run's own recipe to measure.

        That needs more memory than the export, so it waits until the folder is written.
        """
        if self._as_trained:
            fits = self._fits(_TO_LOAD_A_RUN)
            trained = self._losses(None, self._as_trained).mean if fits else None
            return written | {"loss": written["loss"] | {"trained": trained}}
        return written | {"base_loss": self._of_base()} if self._source.rounds_its_base else written

    def _of_base(self) -> dict[str, Any] | None:
        if not (self._rows and (sample := self._rows.scored)):
            return None
        trained, wide = (self._losses(precision, sample) for precision in (None, "bf16"))
        found = {"trained": trained.mean, "wide": wide.mean, "tokens": wide.tokens}
        return found | {"shift": wide.mean / trained.mean - 1}

    def _losses(self, precision: str | None, sample: RowSample) -> RowLosses:
        runner = Runner(self._source, precision)
        return RowLosses.of(runner.losses, batches(runner, sample, len(sample)), sample)

    def _fits(self, bytes_each: int) -> bool:
        limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
        room = _FULLEST * (limit or math.inf) * jax.device_count()
        return bytes_each * self._source.model.matrix_parameters <= room

    @functools.cached_property
    def _rows(self) -> ExportRows | None:
        """The rows, if there are any and the model can run. A notice tells what is missing."""
        checkpoint = 4 if self._source.run and not self._source.base else 0  # It stays in memory.
        if not self._fits(2 + checkpoint):
            warn(f"{_NOT_MEASURED} the model does not fit these devices.")
            return None
        try:
            rows = self._given or ExportRows.of(self._source, None)
        except UsageError as error:
            warn(f"{_NOT_MEASURED} {error} --data PATH measures it.")
            return None
        if not rows.scored:
            warn(f"{_NOT_MEASURED} this run holds nothing out. --data PATH measures it.")
        return rows
