"""Finds the state from which a run goes on, and makes its folder and its step ready."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import jax

from fp8train.config.schema import Config
from fp8train.data.dataset import Dataset
from fp8train.data.text_format import TextFormat
from fp8train.errors import UsageError
from fp8train.parallel.cluster.group import current_group
from fp8train.parallel.stopping import compile_limit
from fp8train.runs import preflight
from fp8train.runs.base import Base, BaseChanged
from fp8train.runs.checkpoint.items import stored_shapes
from fp8train.runs.checkpoint.manifest import Progress, read_manifest
from fp8train.runs.checkpoint.restore import resume
from fp8train.runs.checkpoint.store import keep_for_good, list_checkpoints
from fp8train.runs.chosen import choice_record
from fp8train.runs.folder import TEXT_FILES, RunFolder
from fp8train.runs.length import check_length
from fp8train.runs.origin import Beginning, manifest_of, origin_of
from fp8train.runs.record import refuse_other_origin, refuse_other_result
from fp8train.runs.scores import Scores
from fp8train.runs.state import TrainState, is_calibrated
from fp8train.tracking.console import say, say_facts
from fp8train.training import describe
from fp8train.training.guard.policy import Guard
from fp8train.training.inputs import Inputs
from fp8train.training.step import Program


class Start(NamedTuple):
    """What the loop starts with."""

    step: jax.stages.Compiled
    state: TrainState
    progress: Progress
    saved: bool  # whether the run's own folder holds this state
    base: Base | None
    scores: Scores


@dataclass
class Starter:
    """Resumes or begins the run in `folder`, at its start and after each recovery."""

    folder: RunFolder
    inputs: Inputs
    text: TextFormat | None
    guard: Guard
    program: Program  # rebuilt when the run's length or its recipe turns out to be another
    links: list[tuple[str, str]]
    beginning: Beginning | None = None  # kept, so that a recovery meets the same first weights

    def __call__(self) -> Start | None:
        """Load or make the state, and compile the step. None if the run has finished."""
        folder, data, group = self.folder, self.inputs.data, current_group()
        self._fit(self.program.config.steps)
        wanted = manifest_of(self.program.config, data)
        if restored := resume(folder.path, self.program, wanted, self._check):
            state, progress = restored
            self._fit(steps := self._last_step(progress))
            recorded = read_manifest(folder.path / "checkpoints" / str(progress.step)).base
            base = Base.again(self.program.config, recorded) if recorded else None
            finished = (
                progress.step == steps and group.decide(folder.summary).get("status") == "finished"
            )
            if finished or self._ended_early(progress):
                self._check_base(base)
                key = self.inputs.asked.length_key if finished else "eval.patience"
                say(f"{folder.path} has finished its {progress.step} steps. Raise {key} to go on.")
                return None
            return self._prepare(state, progress, None, base)
        group.decide(lambda: folder.check_restart(self.program.config))
        beginning = self.beginning = self.beginning or Beginning(self.program.config, data)
        if parent := self.inputs.asked.branch_from:
            check_length(self.inputs.asked, data.size, beginning.progress, parent, more=1)
        self._fit(self.inputs.last_step(beginning.progress))
        first = beginning.state(self.program)
        return self._prepare(first, beginning.progress, beginning, beginning.base())

    def _config(self, steps: int) -> Config:
        return self.guard.widened(self.inputs.resolved(steps))

    def _fit(self, steps: int | None) -> None:
        assert steps
        if (config := self._config(steps)) == self.program.config:
            return
        try:
            rebuilt = self.program.rebuilt(config)
        except UsageError as error:
            raise UsageError(
                f"{self.folder.path} holds a run of another model: what its guard widened does "
                "not exist in this one. Restore the model's settings, or choose a new run_dir."
            ) from error
        # A program that is replaced before it runs was never compiled.
        rebuilt.step_traces = self.program.step_traces if self.folder.written else 0
        self.program = rebuilt

    def _last_step(self, progress: Progress) -> int:
        """The run's last step. A finished run is not extended by a batch that fits its rest."""
        asked, earlier = self.inputs.asked, self.folder.earlier or {}
        budget = (asked.tokens, asked.epochs)
        same_budget = any(budget) and budget == (earlier.get("tokens"), earlier.get("epochs"))
        if same_budget and progress.step == earlier.get("steps"):
            return progress.step
        return self.inputs.last_step(progress)

    def _scores(self, progress: Progress) -> Scores:
        def read() -> list[tuple[int, float]]:
            return list(Scores.read(self.folder.path, progress.step).items())

        return Scores.of(current_group().decide(read))

    def _ended_early(self, progress: Progress) -> bool:
        """Whether the run has finished here, and today's `eval.patience` is spent too."""
        summary = current_group().decide(self.folder.summary)
        ended = (summary.get("status"), summary.get("step")) == ("finished", progress.step)
        return ended and self._scores(progress).outlast(self.inputs.asked.eval.patience)

    def _check_base(self, base: Base | None) -> None:
        """Refuse a finished run's base if it has changed. One that is gone tells nothing."""
        try:
            if base:
                base.verify(self.program.layout)
        except UsageError as error:
            if isinstance(error, BaseChanged) or self.program.config.lora.base_path:
                raise

    def _check(self, progress: Progress) -> None:
        folder, inputs, group = self.folder, self.inputs, current_group()
        if (steps := self._last_step(progress)) < progress.step:
            check_length(inputs.asked, inputs.data.size, progress, str(folder.path), more=0)
        early = steps != progress.step and self._ended_early(progress)
        config = self._config(steps if early else (folder.earlier or {}).get("steps") or steps)
        if early or steps == progress.step:
            group.decide(lambda: refuse_other_result(folder, config, inputs.data))
        else:
            group.decide(lambda: refuse_other_origin(folder, config))

    def _prepare(
        self,
        state: TrainState | None,
        progress: Progress,
        beginning: Beginning | None,
        base: Base | None,
    ) -> Start:
        program, folder, group = self.program, self.folder, current_group()
        config, data = program.config, self.inputs.data
        if not folder.written:
            self.inputs.give_notices(config)
        if base:  # One that has changed is refused before anything is written.
            state = base.beneath(state or program.init(), program)
        lowered, shapes = program.lower_step(), stored_shapes(program)
        group.decide(lambda: self._keep_what_was_kept(progress))
        group.decide(
            lambda: preflight.check_room(
                folder.path, config.checkpoint, shapes, progress.step, config.steps or 0
            )
        )

        facts = describe.run_facts(program, data, progress, base)
        say_facts([*facts[:2], *self.links, *facts[2:], ("run", self._whence(progress, beginning))])
        if group.leads:
            self._write(data, progress, beginning)
        say("compiling...")
        # The first step waits for all three.
        with compile_limit(config.timeout.compile), ThreadPoolExecutor(1, "compile") as thread:
            compiling = thread.submit(lowered.compile)
            state = state or program.init()
            if not is_calibrated(state):
                program.calibrate.lower(program.state_shapes, program.batch_shape).compile()
        step = compiling.result()
        group.decide(folder.clear_summary)  # All have compiled before any waits in a collective.
        return Start(step, state, progress, beginning is None, base, self._scores(progress))

    def _keep_what_was_kept(self, progress: Progress) -> None:
        if (earlier := self.folder.earlier) and not self.folder.written:
            every = earlier.get("checkpoint", {}).get("keep_every")
            finished = self.folder.summary().get("status") == "finished"
            keep_for_good(
                self.folder.path, progress.step if finished else earlier.get("steps"), every
            )

    def _write(self, data: Dataset, progress: Progress, beginning: Beginning | None) -> None:
        config, folder = self.program.config, self.folder
        before, known = folder.inputs(), dict[str, Any](held_out=data.held_out_identity())
        capped = (folder.earlier or asdict(config)).get("eval", {}).get("max_tokens")
        other = before.get("held_out", known["held_out"]) != known["held_out"]
        if not folder.written and (other or capped != config.eval.max_tokens):
            # Scores so far do not compare with those to come, so their best is kept for good.
            best = Scores.read(folder.path).best(list_checkpoints(folder.path))
            keep_for_good(folder.path, best if config.checkpoint.best else None, None)
            known["held_out_since"] = progress.step
        if beginning:
            origin = beginning.record()
            if folder.written and not origin.items() <= before.items():
                raise UsageError(
                    f"{origin_of(asdict(config))} has changed since the run began, so it cannot go "
                    "back to its start. Restore it, and run the command again."
                )
            before = {}
            known |= origin
        folder.write_config(config)
        known |= choice_record(config, self.program.device, self.program.backend.kernels.fallbacks)
        folder.write_inputs(before | known)
        if self.text:
            self.text.write(self.folder.path / TEXT_FILES)

    def _whence(self, progress: Progress, beginning: Beginning | None) -> str:
        config, run = self.program.config, self.folder.path
        if not beginning:
            return f"{run}, resumed at step {progress.step}"
        if config.branch_from:
            return f"{run}, branched at step {progress.step} from {config.branch_from}"
        return f"{run}, from {config.init_from}" if config.init_from else str(run)
