"""The training loop."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import jax

from fp8train.data.dataset import Position
from fp8train.errors import Diverged, Failure, UsageError, warn
from fp8train.parallel.cluster.watchdog import Watchdog
from fp8train.parallel.stopping import StopVote
from fp8train.runs.checkpoint.manifest import Progress
from fp8train.runs.checkpoint.writer import CheckpointWriter
from fp8train.runs.scores import Scores
from fp8train.runs.state import TrainState, is_calibrated
from fp8train.training.drivers.driver import Driver
from fp8train.training.guard.policy import Alarm, Guard
from fp8train.training.recorder import Recorder
from fp8train.training.step import Batch, Metrics, Program, Window


@dataclass
class Loop:
    """Takes a run's steps, and between them evaluates, logs and saves."""

    program: Program
    step: jax.stages.Compiled
    driver: Driver
    recorder: Recorder
    checkpoints: CheckpointWriter
    guard: Guard
    watchdog: Watchdog
    sample: Callable[[TrainState], str] | None  # continues `eval.prompt`
    progress: Progress  # as of the last step that the host has waited for
    scores: Scores
    _in_flight: list[tuple[int, Position, Metrics]] = field(default_factory=list)
    _saved: int = 0  # the step from which a resume would go on

    def run(self, state: TrainState, vote: StopVote, *, saved: bool) -> None:
        """Train to the last step. Raises `Stopped` after saving, `Alarm` or `Diverged`.

        `saved` says whether the run has a checkpoint of `state`.
        """
        program, config = self.program, self.program.config
        assert config.steps
        window, calibrated = program.empty_window(), False
        numbers = range(self.progress.step + 1, config.steps + 1)
        # A branch must outlive its parent's checkpoint, and so must a start that the guard needs.
        if not saved and (self.progress.step or (config.init_from and self.guard.goes_back)):
            with self._aside("saving"):
                self.checkpoints.save(state, self.progress)
        self._saved = self.progress.step
        self._expect_step()

        with contextlib.closing(self.driver.fetched(self.progress)) as stream:
            for step, (fetched, position) in zip(numbers, stream, strict=False):
                batch = self._batch(step, state, fetched)
                if not (calibrated := calibrated or is_calibrated(state)):
                    with self._aside("calibration"):
                        state, batch = self.driver.calibrated(step, state, fetched, batch)
                        jax.block_until_ready(state.scales)
                # Before the step, while the scales have yet to see this batch.
                if window and _due(step, config.diagnostics.every):
                    self._wait(ahead=0)
                    with self._aside("the diagnostics"):
                        self.recorder.diagnosed(step, program.diagnose(state, batch))

                self.recorder.starting(step)
                vote.cast()
                state, window, metrics = self.step(state, window, batch)
                self._in_flight.append((step, position, metrics))

                last = step == config.steps
                stopping = None if last else vote.result()
                evaluating = last or _due(step, config.eval.every)
                logging = evaluating or _due(step, config.log.every)
                saving = _due(step, config.checkpoint.every, config.checkpoint.keep_every)
                # The host stays one step ahead of the devices, unless it needs this step's result.
                self._wait(ahead=0 if logging or saving or stopping else 1)
                self.checkpoints.check()

                with self._aside("evaluating, logging or saving"):
                    if logging:
                        seen = program.statistics(state, window, batch)
                        self._log(state, metrics, seen, evaluating)
                        window = program.empty_window()
                    last |= evaluating and self.scores.outlast(config.eval.patience)
                    # Amid skipped steps, a new checkpoint would push out the last good ones.
                    due = bool(last or stopping or (saving and not self.progress.skipped_in_a_row))
                    best = evaluating and config.checkpoint.best and self.scores.best() == step
                    if due or best:
                        spare = None if last else self.guard.saving(step)
                        self.checkpoints.save(state, self.progress, spare, due=due)
                        self._saved = step
                if last:
                    return
                if stopping:
                    raise stopping

    def _batch(self, step: int, state: TrainState, fetched: Any) -> Batch:
        """Make a step's batch. If the user's own code fails at that, the steps so far are saved."""
        self.watchdog.expect(f"the batch of step {step}", self.program.config.timeout.other)
        try:
            return self.driver.batch(step, state, fetched)
        except UsageError:
            self._wait(ahead=0)
            if self.progress.step > self._saved and not self.progress.skipped_in_a_row:
                with self._aside("saving"):
                    self.checkpoints.save(state, self.progress, self.guard.saving(step - 1))
            raise
        finally:
            self._expect_step()

    def _log(self, state: TrainState, metrics: Metrics, seen: Window, evaluating: bool) -> None:
        config, step = self.program.config, self.progress.step
        validation = self.driver.evaluate(state) if evaluating else {}
        self.recorder.log(metrics, self.driver.figures | validation, seen, state.scales)
        if self.driver.answers:
            self.recorder.answered(self.driver.answers)
        if "val_loss" in validation:
            self.scores.add(step, validation["val_loss"])
        if not self.program.recipe.observes_each_step:
            self.guard.see_survey(step, seen)
        if step == config.steps and not math.isfinite(validation.get("val_loss", 0)):
            raise Diverged("the final validation loss is not finite")
        if evaluating and self.sample:
            try:
                self.recorder.sampled(str(config.eval.prompt), self.sample(state))
            except Failure as error:  # The loop has its own rules for a model that is not finite.
                warn(f"step {step} has no sample: {error}")

    def _wait(self, ahead: int) -> None:
        """Wait for all steps but the last `ahead`, and show each to the recorder and the guard."""
        while len(self._in_flight) > ahead:
            step, position, metrics = self._in_flight.pop(0)
            metrics = jax.device_get(metrics)
            skipped, in_a_row = int(metrics.skipped), int(metrics.skipped_in_a_row)
            self.progress = Progress(step, position, skipped, in_a_row, self.progress.fork)
            self._expect_step()
            self.recorder.completed(step, metrics)
            if trouble := self.guard.see(step, metrics):
                with self._aside("the guard's replay", math.inf):  # It may go back many steps.
                    self.checkpoints.wait()
                    if self.guard.meet(trouble):
                        self.recorder.log(metrics, {}, {}, {})
                        raise Alarm(trouble)
            if in_a_row >= (self.program.config.max_skipped_steps or math.inf):
                self.recorder.log(metrics, {}, {}, {})
                raise Diverged(f"no step since step {step - in_a_row} has been finite")

    def _expect_step(self) -> None:
        self.watchdog.expect(f"step {self.progress.step + 1}", self.program.config.timeout.step)

    @contextlib.contextmanager
    def _aside(self, what: str, seconds: float | None = None) -> Iterator[None]:
        """Mark work between steps, which counts in no step's time and has a limit of its own."""
        when = f"{what} after step {self.progress.step}"
        self.watchdog.expect(when, seconds or self.program.config.timeout.other)
        with self.recorder.paused():
            yield
        self._expect_step()


def _due(step: int, *intervals: int | None) -> bool:
    return any(every and step % every == 0 for every in intervals)
