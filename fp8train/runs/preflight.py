"""The checks at the start of a run, which take seconds and come before the long compile."""

import contextlib
import importlib.metadata
import os
import platform
import secrets
import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh

from fp8train.config.changes import changes, flatten
from fp8train.config.combinations import Trait, check_combinations
from fp8train.config.keys import PER_HOST, marked, without
from fp8train.config.memory import host_memory_bytes
from fp8train.config.schema import CheckpointConfig, Config
from fp8train.errors import Failure, UsageError, warn
from fp8train.optim.optimizer import state_copies
from fp8train.parallel.cluster.group import current_group
from fp8train.parallel.cluster.watchdog import TICK
from fp8train.precision.frozen import serves_one_byte
from fp8train.precision.recipe import Recipe
from fp8train.runs.checkpoint.items import Items
from fp8train.runs.checkpoint.store import kept_for_good, list_checkpoints, remove_leftovers

_PACKAGES = ("fp8train", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint")


def versions() -> dict[str, str | None]:
    """The versions of Python and of the packages that decide a result."""
    found = {"python": platform.python_version(), **dict.fromkeys(_PACKAGES)}
    for name in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):  # a bare checkout
            found[name] = importlib.metadata.version(name)
    return found


def check_settings(config: Config) -> None:
    """Refuse processes that differ in versions or settings. Paths may: see `check_data`."""
    settings = without(flatten(asdict(config)), marked(Config, PER_HOST))
    _require_same("versions", versions(), "Install the same on every host.")
    _require_same("settings", settings, "Start all with the same command and configs.")


def check_data(identity: Mapping[str, Any]) -> None:
    """Refuse processes whose data differ in content."""
    _require_same("data", identity, "Give every host the same files and tokenizer.")


def _require_same(what: str, values: Mapping[str, Any], fix: str) -> None:
    group = current_group()
    first, *others = group.gather(values)
    for index, other in enumerate(others, 1):
        if differences := changes(first, other):
            raise UsageError(
                f"{group.name(0)} and {group.name(index)} differ in their {what}. {fix}\n  "
                + "\n  ".join(differences)
            )


def check_recipe(settings: Mapping[str, Any], recipe: Recipe) -> None:
    """Refuse the pairs of features that only a built recipe shows. It may trace the recipe."""

    def rule(has: Callable[[Recipe], bool]) -> str | None:
        return next((where.key for where, own in recipe.per_layer if has(own)), None)

    kind, name = type(recipe), recipe.name
    holds_state = kind.hold is not Recipe.hold or kind.wrap is not Recipe.wrap
    traits = {
        Trait.TRANSFORMS_STEP: lambda: recipe.wraps_step and name,
        Trait.HOLDS_STATE: lambda: holds_state and name,
        Trait.ROUNDS_TWICE: lambda: recipe.fp8 and not serves_one_byte(recipe) and name,
        Trait.RULE_TRANSFORMS_STEP: lambda: rule(lambda own: own.wraps_step),
        Trait.RULE_IN_FP8: lambda: rule(lambda own: own.fp8),
    }
    check_combinations(settings, traits)


def check_memory(config: Config, recipe: Recipe, mesh: Mesh) -> None:
    """Refuse a run for which even the least that it must hold is more than there is."""
    model, device = config.model, mesh.local_devices[0]
    moments, has_host = state_copies(config.optimizer), device.platform != "cpu"
    each = config.parameter_bytes(recipe.held_bytes, moments, recipe.fp8, has_host)
    state, on_hosts = (size * model.matrix_parameters for size in each)
    if (needed := on_hosts * len(mesh.local_devices) / mesh.size) > (host := host_memory_bytes()):
        raise UsageError(
            f"the optimizer's state, which this run keeps on the host, and a save take "
            f"{needed / 2**30:,.1f} GiB of its memory, which has {host / 2**30:,.1f}. Use "
            f"{' or '.join([*config.lighter, 'a larger host'])}."
        )
    inputs = (
        2 * model.layers * model.width * config.seq_len * config.batch_size // config.accumulate
    )
    needed, whose = (state + inputs) / mesh.size, "each device"
    if not (room := (device.memory_stats() or {}).get("bytes_limit")):
        needed, room, whose = needed * len(mesh.local_devices), host, "this machine"
    if needed > room:
        smaller = ", ".join(["a smaller model", *config.lighter])
        fix = smaller if state > inputs else "a higher accumulate, a lower seq_len"
        raise UsageError(
            f"the weights, the optimizer's state and the layers' inputs alone take "
            f"{needed / 2**30:,.1f} GiB on {whose}, which has {room / 2**30:,.1f}. Use {fix} or "
            "more devices. `fp8train plan` says what fits."
        )


def check_shared(folder: Path, seconds: float) -> None:
    """Refuse a folder in which a process does not see what process 0 writes, or cannot write."""
    if (group := current_group()).count == 1:
        return

    def leave_mark() -> str:
        name = f".shared-{secrets.token_hex(8)}"
        with contextlib.suppress(OSError):  # Then it is process 0 that cannot write.
            folder.mkdir(parents=True, exist_ok=True)
            (folder / name).touch()
        return name

    mark, deadline = folder / group.decide(leave_mark), time.monotonic() + seconds
    # A network file system may take a while to show another host's file.
    while not os.access(mark, os.F_OK) and time.monotonic() < deadline:
        time.sleep(TICK)
    sharing = group.gather(os.access(mark, os.F_OK) and os.access(folder, os.W_OK))
    if group.leads and sharing[0]:
        mark.unlink()
    if blind := [group.name(index) for index, shares in enumerate(sharing) if not shares]:
        raise UsageError(
            f"{folder} is not shared: {', '.join(blind)} cannot read and write there what "
            "process 0 can. Set run_dir to a folder that every host mounts at one path."
        )


def check_room(run: Path, settings: CheckpointConfig, shapes: Items, step: int, steps: int) -> None:
    """Refuse a disk too small for the checkpoints from `step` to `steps`.

    One process is only warned: its user is at hand, and can make room in time.
    """
    remove_leftovers(run)
    held = list(list_checkpoints(run))
    each = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(shapes))
    first = [step] if step and not held else []  # A branch saves the step that it starts from.
    most = most_checkpoints(settings, steps, held + first, kept_for_good(run))
    needed = each * (most - len(held))
    if (free := shutil.disk_usage(run).free) >= needed:
        return
    message = (
        f"the run's checkpoints will take another {needed / 2**20:,.1f} MiB, and {run} has "
        f"{free / 2**20:,.1f} MiB free. Make room, or lower checkpoint.keep."
    )
    if current_group().count > 1:
        raise Failure(message)
    warn(message)


def most_checkpoints(
    settings: CheckpointConfig, steps: int, held: list[int], marked: Sequence[int] = ()
) -> int:
    """The most checkpoints that the folder will hold, if it has those of the steps `held` now.

    Those that are `marked` are kept for good, whatever the settings say.
    """
    start = max(held, default=0)

    def multiples(every: int | None, after: int, until: int) -> int:
        return until // every - after // every if every else 0

    intervals = (settings.every, settings.keep_every)
    to_come = sum(multiples(every, start, steps - 1) for every in intervals) + 1
    every = settings.keep_every
    for_good = len({*marked, *(step for step in held if every and step % every == 0)})
    for_good += multiples(every, start, steps - 1)
    for_good += settings.best + bool(settings.mirror)  # One may be pruned as it is uploaded.
    # The oldest goes only once a new one is whole.
    fullest = max(settings.keep + for_good, len(held)) + 1
    return min(len(held) + to_come, fullest) if start < steps else len(held)
