"""The training loop."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import jax

from fp8train.data.corpus import Corpus, Position
from fp8train.data.images import Images
from fp8train.errors import Diverged
from fp8train.parallel.cluster.watchdog import Watchdog
from fp8train.parallel.stopping import StopVote
from fp8train.runs.checkpoint.manifest import Progress
from fp8train.runs.checkpoint.writer import CheckpointWriter
from fp8train.runs.state import TrainState, is_calibrated
from fp8train.training.batches import batches
from fp8train.training.evaluation import evaluate
from fp8train.training.guard.policy import Alarm, Guard
from fp8train.training.recorder import Recorder
from fp8train.training.step import Metrics, Program


@dataclass
class Loop:
    program: Program
    step: jax.stages.Compiled
    data: Corpus | Images
    recorder: Recorder
    checkpoints: CheckpointWriter
    guard: Guard
    watchdog: Watchdog
    progress: Progress  # as of the last step that the host has waited for
    evaluated: Callable[[int, TrainState], None] = lambda step, state: None

    def run(self, state: TrainState, vote: StopVote, *, saved: bool) -> None:
        """Train to the last step. Raises `Stopped` after saving, `Alarm` or `Diverged`.

        `saved` says whether the run has a checkpoint of `state`.
        """
        program, config = self.program, self.program.config
        assert config.steps
        window = program.empty_window()
        calibrated = False
        in_flight: list[tuple[int, Position, Metrics]] = []
        numbers = range(self.progress.step + 1, config.steps + 1)

        if self.progress.step and not saved:  # A branch must outlive its parent's checkpoint.
            with self._aside("saving"):
                self.checkpoints.save(state, self.progress)
        self._expect_step()
        with contextlib.closing(batches(program, self.data, self.progress)) as stream:
            for step, (batch, position) in zip(numbers, stream, strict=False):
                calibrated = calibrated or is_calibrated(state)
                if not calibrated:
                    with self._aside("calibration"):
                        scales = jax.block_until_ready(program.calibrate(state, batch))
                    state = state._replace(scales=scales)

                # Before the step, while the scales have yet to see this batch.
                if window and _due(step, config.diagnostics.every):
                    while in_flight:
                        self._wait_for(*in_flight.pop(0))
                    with self._aside("the diagnostics"):
                        self.recorder.diagnosed(step, program.diagnose(state, batch))

                self.recorder.starting(step)
                vote.cast()
                state, window, metrics = self.step(state, window, batch)
                in_flight.append((step, position, metrics))

                last = step == config.steps
                stopping = None if last else vote.result()
                evaluating = last or _due(step, config.eval.every)
                logging = evaluating or _due(step, config.log.every)
                periodic = _due(step, config.checkpoint.every, config.checkpoint.keep_every)
                saving = bool(last or stopping or periodic)

                # The host stays one step ahead of the devices, unless it needs this step's result.
                while len(in_flight) > (0 if logging or saving else 1):
                    metrics = self._wait_for(*in_flight.pop(0))
                self.checkpoints.check()

                with self._aside("evaluating, logging or saving"):
                    if logging:
                        validation = evaluate(program, state, self.data) if evaluating else {}
                        seen = program.statistics(state, window, batch)
                        self.recorder.log(metrics, validation, seen, state.scales)
                        if not program.recipe.observes_each_step:
                            self.guard.see_survey(step, seen)
                        window = program.empty_window()
                        if last and not math.isfinite(validation.get("val_loss", 0)):
                            raise Diverged("the final validation loss is not finite")
                    if evaluating:
                        self.evaluated(step, state)
                    # Amid skipped steps, a new checkpoint would push out the last good ones.
                    if saving and (last or stopping or not metrics.skipped_in_a_row):
                        self.checkpoints.save(state, self.progress, self.guard.saving(step))
                if stopping:
                    raise stopping

    def _expect_step(self) -> None:
        self.watchdog.expect(f"step {self.progress.step + 1}", self.program.config.timeout.step)

    @contextlib.contextmanager
    def _aside(self, what: str) -> Iterator[None]:
        """Work between steps, which counts in no step's time and has a limit of its own."""
        when = f"{what} after step {self.progress.step}"
        self.watchdog.expect(when, self.program.config.timeout.other)
        with self.recorder.paused():
            yield
        self._expect_step()

    def _wait_for(self, step: int, position: Position, metrics: Metrics) -> Metrics:
        metrics = jax.device_get(metrics)
        in_a_row = int(metrics.skipped_in_a_row)
        self.progress = Progress(step, position, int(metrics.skipped), in_a_row, self.progress.fork)
        self._expect_step()
        self.recorder.completed(step, metrics)
        if trouble := self.guard.see(step, metrics):
            with self._aside("the guard's replay"):
                self.checkpoints.wait()
                if self.guard.interrupts:
                    self.recorder.log(metrics, {}, {}, {})
                    raise Alarm(trouble)
                self.guard.warn(trouble)
        if in_a_row >= (self.program.config.max_skipped_steps or math.inf):
            self.recorder.log(metrics, {}, {}, {})
            raise Diverged(f"no step since step {step - in_a_row} has been finite")
        return metrics


def _due(step: int, *intervals: int | None) -> bool:
    return any(every and step % every == 0 for every in intervals)
