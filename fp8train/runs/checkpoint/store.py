"""Lists, finds and prunes the checkpoints in a run's `checkpoints/` folder."""

import itertools
import os
import re
import shutil
from collections.abc import Callable, Collection
from pathlib import Path

from fp8train.config.schema import CheckpointConfig
from fp8train.errors import UsageError
from fp8train.files import flush, remove_atomically
from fp8train.parallel.cluster.group import current_group
from fp8train.runs.mirror.copies import fetch_run
from fp8train.runs.scores import BEST, Scores
from fp8train.stores.urls import cached_at, check_place, in_store, run_name, url_of

Step = int | str | None
"""A step, `BEST`, or None for the newest."""

Listing = Callable[[Path], dict[int, Path]]

KEEP = "KEEP"
"""The name of the marker file that keeps a checkpoint from ever being pruned."""


def list_checkpoints(run: Path) -> dict[int, Path]:
    """Return a run's checkpoints by step, oldest first.

    A folder is named by its step only once it is whole.
    """
    found = (path for path in run.glob("checkpoints/*") if re.fullmatch(r"[0-9]+", path.name))
    return dict(sorted((int(path.name), path) for path in found))


def agreed_checkpoints(run: Path) -> dict[int, Path]:
    """Return the checkpoints as process 0 lists them: another host's view may be out of date."""
    if url_of(run):  # Each host may have a cache of its own.
        steps = current_group().decide(lambda: list(list_checkpoints(run)))
        return {step: run / "checkpoints" / str(step) for step in steps}
    found = current_group().decide(lambda: list(map(str, list_checkpoints(run).values())))
    return {int(path.name): path for path in map(Path, found)}


def discard_after(run: Path, step: int) -> None:
    if current_group().leads:
        for later, path in reversed(list_checkpoints(run).items()):
            if later > step and (path / KEEP).exists():
                set_aside(path, "abandoned")
            elif later > step:
                remove_atomically(path)


def remove_leftovers(run: Path) -> None:
    """Delete the temporary folders left by a failed save, or by a kill while saving or pruning."""
    if current_group().leads:
        for path in run.glob("checkpoints/*"):
            if re.fullmatch(r"[0-9]+\.(trash|tmp|(tmp\.)?orbax-checkpoint-tmp.*)", path.name):
                shutil.rmtree(path, ignore_errors=True)


def set_aside(checkpoint: Path, why: str = "damaged") -> Path:
    names = (checkpoint.with_name(f"{checkpoint.name}.{why}-{n}") for n in itertools.count(1))
    return checkpoint.rename(next(name for name in names if not name.exists()))


def prune(
    run: Path,
    config: CheckpointConfig,
    spare: int | None,
    passing: Collection[int] = (),
    remove: Callable[[Path], None] = remove_atomically,
) -> None:
    """Delete what is no longer kept. Step 0 and those that are `passing` fill no quota."""
    found, every = list_checkpoints(run), config.keep_every
    regular = [step for step in found if step and step not in passing]
    kept = {max(found, default=0), spare, *regular[-config.keep :], *kept_for_good(run)}
    kept |= {step for step in regular if every and step % every == 0}
    kept |= {Scores.read(run).best(found)} if config.best else set()
    for step in sorted(found.keys() - kept):
        remove(found[step])


def kept_for_good(run: Path) -> list[int]:
    return [step for step, path in list_checkpoints(run).items() if (path / KEEP).exists()]


def keep_for_good(run: Path, last_step: int | None, every: int | None) -> None:
    """Mark as `KEEP` the checkpoints that a run's settings have kept, before those change."""
    for step, path in list_checkpoints(run).items():
        kept = step == last_step or (every and step and step % every == 0)
        if kept and not (path / KEEP).exists():
            (path / KEEP).touch()
            flush(path)


def split_step(text: str) -> tuple[Path, Step]:
    """Split RUN, RUN@STEP or RUN@best into the run's folder, and the step or None.

    A URL's folder is its copy in the cache, which `find_run` fetches.
    """
    run = cached_at(text) if in_store(text) else Path(text).expanduser().absolute()
    name, at, number = run.name.rpartition("@")
    if at and (number.isdecimal() or number == BEST) and not os.access(run, os.F_OK):
        return run.with_name(name) if name else run.parent, BEST if number == BEST else int(number)
    return run, None


def find_run(key: str, text: str) -> tuple[Path, Step]:
    """Split `text`, the value of the setting `key`, as `split_step` does. A URL is fetched."""
    check_place(key, text)
    run, step = split_step(text)
    if in_store(text):
        fetch_run(run)
    return run, step


def locate(key: str, text: str, listing: Listing = agreed_checkpoints) -> Path:
    """Return the checkpoint that `text`, the value of the setting `key`, names."""
    return choose(*find_run(key, text), f"{key}={text}: ", listing)


def choose(run: Path, step: Step, given: str = "", listing: Listing = list_checkpoints) -> Path:
    """Return a run's checkpoint of `step`, or its newest. `given` starts any message."""
    given += run_name(run)
    if not (found := listing(run)):
        raise UsageError(
            f"{given} has no checkpoint yet, or is not a run folder. Give a run that has one."
        )
    if step == BEST and (step := Scores.read(run).best(found)) is None:
        raise UsageError(f"{given} has no checkpoint with a validation loss. Name a step.")
    if step is not None and step not in found:
        steps = ", ".join(map(str, found))
        raise UsageError(f"{given} has no checkpoint of step {step}. Choose from: {steps}.")
    return found[max(found) if step is None else int(step)]
