"""Finds the state from which a run goes on, and makes its folder and its step ready."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

import jax

from fp8train.config.schema import Config
from fp8train.data.text_format import TextFormat
from fp8train.errors import UsageError, warn
from fp8train.parallel.cluster.group import current_group
from fp8train.parallel.layout import Layout
from fp8train.parallel.stopping import compile_limit
from fp8train.runs import preflight
from fp8train.runs.base import Base
from fp8train.runs.checkpoint.items import Items, stored_shapes
from fp8train.runs.checkpoint.manifest import Progress, read_manifest
from fp8train.runs.checkpoint.restore import resume
from fp8train.runs.checkpoint.store import keep_for_good, list_checkpoints
from fp8train.runs.folder import TEXT_FILES, RunFolder
from fp8train.runs.length import check_length
from fp8train.runs.lora import beginning_of, check_finished_base, recorded_base
from fp8train.runs.origin import Beginning, manifest_of, origin_of
from fp8train.runs.record import (
    choice_record,
    refuse_other_origin,
    refuse_other_result,
    refuse_other_second,
    second_record,
)
from fp8train.runs.scores import Scores
from fp8train.runs.state import TrainState, is_calibrated
from fp8train.tracking.console import say, say_facts
from fp8train.training import describe
from fp8train.training.build import rebuilt, with_frozen
from fp8train.training.drivers.driver import Driver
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
    driver: Driver


def begin(inputs: Inputs, layout: Layout) -> Beginning:
    """Find what a run with no checkpoint starts from, and fill in the blanks that it decides."""
    asked, data = inputs.asked, inputs.data
    beginning = beginning_of(replace(inputs.resolved(steps=1), blanks=asked.blanks), data)
    if asked.branch_from:
        check_length(asked, data.size, beginning.progress, asked.branch_from, more=1)
    inputs.asked = asked.having(beginning.settings(layout))
    return beginning


@dataclass
class Starter:
    """Resumes or begins the run in `folder`, at its start and after each recovery."""

    folder: RunFolder
    inputs: Inputs
    text: TextFormat | None
    guard: Guard
    program: Program  # rebuilt where the guard has widened layers, or the run goes further back
    links: list[tuple[str, str]]
    beginning: Beginning | None  # kept, so that a recovery meets the same first weights

    def __call__(self) -> Start | None:
        """Load or make the state, and compile the step. None if the run has finished."""
        folder, inputs = self.folder, self.inputs
        self._follow(self.program.config.steps)
        wanted = manifest_of(self.program.config, inputs.data)
        if not (restored := resume(folder.path, self.program, wanted, self._check)):
            current_group().decide(lambda: folder.check_restart(self.program.config))
            first = self.beginning = self.beginning or begin(inputs, self.program.layout)
            self._follow(inputs.last_step(first.progress))
            return self._prepare(first.state(self.program), first.progress, first, first.base())
        state, progress = restored
        self._follow(steps := inputs.last_step(progress, folder.earlier))
        recorded = read_manifest(folder.path / "checkpoints" / str(progress.step)).base
        base = recorded_base(self.program.config, recorded) if recorded else None
        finished = progress.step == steps and self._summary().get("status") == "finished"
        if not (finished or self._stopped_early(progress)):
            return self._prepare(state, progress, None, base)
        if base:
            check_finished_base(self.program.config, base, self.program.layout)
        key = inputs.asked.length_key if finished else "eval.patience"
        say(f"{folder.path} has finished its {progress.step} steps. Raise {key} to go on.")
        return None

    def _config(self, steps: int) -> Config:
        return self.guard.widened(self.inputs.resolved(steps))

    def _follow(self, steps: int | None) -> None:
        """Rebuild the program if the guard, or an earlier checkpoint, has changed its config."""
        assert steps
        if (config := self._config(steps)) == self.program.config:
            return
        try:
            program = rebuilt(self.program, config)
        except UsageError as error:
            raise UsageError(
                f"{self.folder.path} holds a run of another model: what its guard widened does "
                "not exist in this one. Restore the model's settings, or choose a new run_dir."
            ) from error
        # A program that is replaced before it runs was never compiled.
        program.step_traces = self.program.step_traces if self.folder.written else 0
        self.program = program

    def _summary(self) -> dict[str, Any]:
        return current_group().decide(self.folder.summary)

    def _scores(self, progress: Progress) -> Scores:
        run = self.folder.path
        return Scores(current_group().decide(lambda: [*Scores.read(run, progress.step).items()]))

    def _stopped_early(self, progress: Progress) -> bool:
        """Whether the run has finished here, and today's `eval.patience` is spent too."""
        summary = self._summary()
        ended = (summary.get("status"), summary.get("step")) == ("finished", progress.step)
        return ended and self._scores(progress).outlast(self.inputs.asked.eval.patience)

    def _check(self, progress: Progress) -> None:
        """Refuse to resume from `progress` if the run is not this command's, or is past its end."""
        folder, inputs, group = self.folder, self.inputs, current_group()
        if (steps := inputs.last_step(progress, folder.earlier)) < progress.step:
            check_length(inputs.asked, inputs.data.size, progress, str(folder.path), more=0)
        early = steps != progress.step and self._stopped_early(progress)
        config = self._config(steps if early else folder.earlier.get("steps") or steps)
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
        seeded = state is None
        if not folder.written:
            self.inputs.give_notices(program.config.steps or 0)
        if program.state_shapes.base:  # One that has changed is refused before anything is written.
            state = with_frozen(program, state or program.init(), base)
            if not beginning or folder.written:
                refuse_other_second(folder, program.objective.second_base)
        lowered, shapes = program.lower_step(), stored_shapes(program)
        group.decide(lambda: self._check_disk(progress, shapes))

        facts = describe.run_facts(program, self.inputs.data, progress, base)
        facts += [("run", self._whence(progress, beginning))]
        if mirror := program.config.checkpoint.mirror:
            facts += [("mirror", mirror)]
        say_facts([*facts[:2], *self.links, *facts[2:]])
        if mirror and base and base.is_local and not folder.written:
            warn(
                f"the mirror holds only the adapters, and another machine will need their base, "
                f"{base}. Copy it there, or start from a URL or a Hub name."
            )
        if group.leads:
            self._write(progress, beginning)
        say("compiling...")
        limit = program.config.timeout.compile
        # The first step waits for all three.
        with compile_limit(limit), ThreadPoolExecutor(1, "compile") as thread:
            compiling = thread.submit(lowered.compile)
            state = state or program.init()
            if not is_calibrated(state):
                program.calibrate.lower(program.state_shapes, program.batch_shape).compile()
        step = compiling.result()
        group.decide(folder.clear_summary)  # All have compiled before any waits in a collective.
        driver = program.objective.driver(program, self.inputs.data, folder.path)
        if beginning:
            driver.begin(state, progress, seeded=seeded)
        return Start(step, state, progress, beginning is None, base, self._scores(progress), driver)

    def _check_disk(self, progress: Progress, shapes: Items) -> None:
        """Mark what the run's earlier settings kept for good, and check the disk for the rest."""
        folder, config = self.folder, self.program.config
        if folder.earlier and not folder.written:
            finished = folder.summary().get("status") == "finished"
            last = progress.step if finished else folder.earlier.get("steps")
            keep_for_good(folder.path, last, folder.earlier.get("checkpoint", {}).get("keep_every"))
        steps = config.steps or 0
        preflight.check_room(folder.path, config.checkpoint, shapes, progress.step, steps)

    def _write(self, progress: Progress, beginning: Beginning | None) -> None:
        """Write the config, the inputs and the tokenizer into the run's folder."""
        config, folder, data = self.program.config, self.folder, self.inputs.data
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
            if folder.written and any(before.get(key, x) != x for key, x in origin.items()):
                raise UsageError(
                    f"{origin_of(asdict(config))} has changed since the run began, so it cannot go "
                    "back to its start. Restore it, and run the command again."
                )
            before = {}
            known |= origin
        folder.write_config(config)
        known |= choice_record(config, self.program.device, self.program.backend.kernels.fallbacks)
        folder.write_inputs(before | known | second_record(self.program.objective.second_base))
        if beginning:
            beginning.keep_carried(folder.path)
        if self.text:
            self.text.write(self.folder.path / TEXT_FILES)

    def _whence(self, progress: Progress, beginning: Beginning | None) -> str:
        config, run = self.program.config, self.folder.path
        if not beginning:
            return f"{run}, resumed at step {progress.step}"
        if config.branch_from:
            return f"{run}, branched at step {progress.step} from {config.branch_from}"
        return f"{run}, from {config.init_from}" if config.init_from else str(run)
