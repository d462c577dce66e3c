"""DPO's driver: gives each batch the reference's margins, and scores the held-out pairs."""

import functools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fp8train.data import flags
from fp8train.data.dataset import validation
from fp8train.data.examples.mixed import Examples, Row
from fp8train.data.rows import padded_batches
from fp8train.errors import UsageError, warn
from fp8train.files import read_object, write_atomically
from fp8train.models.stored import Arrays
from fp8train.parallel.cluster.group import current_group
from fp8train.parallel.placement import put, put_own_rows
from fp8train.runs.checkpoint.manifest import Progress
from fp8train.runs.checkpoint.store import split_step
from fp8train.runs.folder import REFERENCE
from fp8train.runs.state import TrainState, is_calibrated
from fp8train.tracking.console import progress as progress_bar
from fp8train.training.drivers.driver import Driver
from fp8train.training.objectives.dpo import DPO
from fp8train.training.step import Batch, Program


class Preferences(Driver):
    """The reference is a frozen base, if that is what the run started as. Else it is a table.

    The run's `REFERENCE` file says which: it has "base", or each pair's margin under its digest.
    """

    data: Examples

    def __init__(self, program: Program, data: Examples, run: Path) -> None:
        super().__init__(program, data, run)
        assert isinstance(program.objective, DPO)
        self._objective, layout = program.objective, program.layout
        self._margins = layout.jit(self._margins_of, out_shardings=layout.replicated)
        self._no_adapters = layout.jit(
            lambda weights: jax.tree.map(jnp.zeros_like, weights),
            out_shardings=program.shardings.weights,
        )

    def begin(self, state: TrainState, progress: Progress, *, seeded: bool) -> None:
        config, group = self.program.config, current_group()
        found: dict[str, Any] = {"base": True} if seeded and state.base else {}
        if config.branch_from:
            parent = split_step(config.branch_from)[0]
            if not self._serves(found := read_object(parent / REFERENCE)):
                warn("the parent has no reference for these pairs, so the branch's start is that.")
                found = {}
        found = found or {"margins": self._first_margins(state, progress)}
        group.decide(lambda: write_atomically(self.run / REFERENCE, json.dumps(found)))

    def fetched(self, start: Progress) -> Any:
        _ = self._table  # Here, a fault in it is no thread's.
        return super().fetched(start)

    def place(self, rows: np.ndarray) -> Batch:
        return self._placed([self.data.rows[number] for number in rows], self._table)

    def batch(self, step: int, state: TrainState, fetched: Batch) -> Batch:
        if self._table is not None:
            return fetched
        margins = self._margins(self._base(state), state.scales, fetched["rows"])
        return fetched | {"reference": jax.device_put(margins, fetched["reference"].sharding)}

    def calibrated(
        self, step: int, state: TrainState, fetched: Batch, batch: Batch
    ) -> tuple[TrainState, Batch]:
        """The reference needs the forward pass's scales, and the gradients' scales need that."""
        if self._table is None:
            batch = self.batch(step, super().calibrated(step, state, fetched, batch)[0], fetched)
        return super().calibrated(step, state, fetched, batch)

    def evaluate(self, state: TrainState) -> dict[str, float]:
        config, table, scores = self.program.config, self._table, {}
        for label, held_out in self.data.held_out.items():
            rows = list(held_out.sample(config.eval.max_tokens, config.seq_len))
            ours = dict(self._scored(state.model_arrays, state.scales, rows))
            theirs = table or dict(self._scored(self._base(state), state.scales, rows))
            gains = [ours[x.digest] - theirs[x.digest] for row in rows for x in row]
            if len(rewards := self._objective.settings.beta * np.array(gains)):
                scores[label] = {
                    "loss": float(np.logaddexp(0, -rewards).mean()),
                    "reward_margin": float(rewards.mean()),
                    "reward_accuracy": float((rewards > 0).mean()),
                }
        return validation(self.data.held_out, scores)

    @functools.cached_property
    def _table(self) -> dict[str, float] | None:
        if not self._serves(kept := read_object(self.run / REFERENCE)):
            raise UsageError(
                f"{self.run / REFERENCE} is missing, or lacks some of these pairs, and only the "
                "run's first weights could score them. Restore it and the held-out data, or go on "
                "in a new run with init_from."
            )
        return kept.get("margins")

    def _serves(self, kept: dict[str, Any]) -> bool:
        margins = kept.get("margins", {})
        return "base" in kept or all(x.digest in margins for row in self._all_rows for x in row)

    @property
    def _all_rows(self) -> list[Row]:
        return self.data.rows + [row for own in self.data.held_out.values() for row in own.rows]

    def _base(self, state: TrainState) -> Arrays:
        return self._no_adapters(state.weights) | state.base

    def _first_margins(self, state: TrainState, start: Progress) -> dict[str, float]:
        """Score every pair under the scales of the first step, and its pairs in its own batch."""
        size, scales = self.program.config.batch_size, state.scales
        first = [self.data.rows[n] for n in self.data.batch(start.rows, size, fork=start.fork)[0]]
        if not is_calibrated(state):
            scales = self.program.calibrate(
                state, self._placed([first[n] for n in self._own], None)
            )
        rows, found = self._all_rows, {}
        with progress_bar("pairs scored by the reference", sum(map(len, rows))) as advance:
            for digest, margin in self._scored(state.model_arrays, scales, rows):
                found[digest] = margin
                advance()
        return found | dict(self._scored(state.model_arrays, scales, first))

    def _scored(
        self, arrays: Arrays, scales: Arrays, rows: Sequence[Row]
    ) -> Iterator[tuple[str, float]]:
        """Yield the digest and the margin of each pair in these rows."""
        shape, size = self.program.rows_shape, self.program.config.batch_size
        for start in range(0, len(rows), size):
            some = rows[start : start + size]
            entries = self._entries(some, size).reshape(shape.shape)
            margins = np.asarray(self._margins(arrays, scales, put(entries, shape.sharding)))
            for row, own in zip(some, margins.reshape(size, -1).tolist(), strict=False):
                yield from zip((x.digest for x in row), own, strict=False)

    def _margins_of(self, arrays: Arrays, scales: Arrays, rows: jax.Array) -> jax.Array:
        def one(own: jax.Array) -> jax.Array:
            nats = self.program.skeleton.assemble(arrays, scales)(own).losses()
            return self._objective.margins(nats, own)

        return jax.lax.map(one, rows)

    def _entries(self, rows: Sequence[Row], size: int) -> np.ndarray:
        """Join each row's pairs, in a batch that is padded to `size` rows."""
        joined = (np.concatenate([x.entries for x in row]) for row in rows)
        return next(padded_batches(joined, (size, self._objective.row_length), flags.PADDING))[0]

    def _placed(self, rows: Sequence[Row], table: dict[str, float] | None) -> Batch:
        batch = self._objective.batch(self._entries(rows, len(self._own)))
        for line, row in zip(batch["reference"], rows, strict=False):
            line[: len(row)] = [table[x.digest] for x in row] if table else 0
        return jax.tree.map(put_own_rows, batch, self.program.batch_shape)
