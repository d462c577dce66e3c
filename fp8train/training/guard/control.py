"""The control experiment: the troubled steps again, on the same batches, with nothing in FP8."""

import contextlib
import itertools
import math
from dataclasses import dataclass
from pathlib import Path

import jax

from fp8train.config.schema import Config
from fp8train.data.dataset import Dataset
from fp8train.parallel.cluster.group import current_group
from fp8train.parallel.host_array import device_bytes
from fp8train.parallel.memory import peak_bytes
from fp8train.parallel.stopping import compile_limit
from fp8train.runs.base import Base
from fp8train.runs.checkpoint.restore import load
from fp8train.runs.checkpoint.store import agreed_checkpoints
from fp8train.runs.origin import Beginning
from fp8train.training.build import rebuilt, with_frozen
from fp8train.training.guard.watch import Trend, Watch
from fp8train.training.step import Program


@dataclass
class Control:
    """Replays a run's steps in a wide recipe."""

    run: Path
    program: Program  # the run's own
    data: Dataset
    base: Base | None = None
    beginning: Beginning | None = None  # of a run that has no checkpoint of step 0

    @property
    def dtype(self) -> str:
        return "float32" if self.program.recipe.dtype == "float32" else "bfloat16"

    def survives(self, start: int, end: int, trend: Trend, *, beside: bool) -> bool | None:
        """Return whether steps `start + 1` to `end` go well, after a loss with this `trend`.

        None if the control does not fit: alone, or with the run's own state `beside` it.
        """
        config = self.program.config.in_high_precision(self.dtype)
        wide = rebuilt(self.program, config)
        if not (step := self._step_that_fits(wide, beside)):
            return None
        if checkpoint := agreed_checkpoints(self.run).get(start):
            state, progress = load(checkpoint, wide)
        else:
            assert self.beginning
            state, progress = self.beginning.state(wide) or wide.init(), self.beginning.progress
        state = with_frozen(wide, state, self.base)
        assert config.steps and config.max_skipped_steps
        watch = Watch(config.guard, [], trend, config.max_skipped_steps)
        window = wide.empty_window()
        driver = wide.objective.driver(wide, self.data, self.run)
        with contextlib.closing(driver.fetched(progress)) as stream:
            wanted = itertools.islice(stream, min(end, config.steps) - start)
            for number, (fetched, _) in enumerate(wanted, start + 1):
                batch = driver.batch(number, state, fetched)
                state, window, metrics = step(state, window, batch)
                metrics = jax.device_get(metrics)
                watch.see_loss(
                    number, metrics.of(wide.objective.watched), bool(metrics.skipped_in_a_row)
                )
                if watch.loss_is_troubled:
                    return False
        return True

    def has_room_for(self, config: Config) -> bool:
        """Return whether the run fits its devices under `config`. Wider layers take more memory."""
        return _limit() == math.inf or bool(self._step_that_fits(rebuilt(self.program, config)))

    def _step_that_fits(self, program: Program, beside: bool = False) -> jax.stages.Compiled | None:
        with compile_limit(program.config.timeout.compile):
            step = program.lower_step().compile()
        needed: float = peak_bytes(step)
        needed = (device_bytes(self.program.state_shapes) + needed) / 0.9 if beside else needed
        return step if all(current_group().gather(needed < _limit())) else None


def _limit() -> float:
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit") or math.inf
