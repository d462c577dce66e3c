"""The checks at the start of a run, which take seconds and come before the long compile."""

import contextlib
import dataclasses
import importlib.metadata
import logging
import os
import platform
import secrets
import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh

from fp8train.config.changes import changes
from fp8train.config.combinations import Trait, check_combinations
from fp8train.config.memory import host_memory_bytes
from fp8train.config.model import ModelConfig
from fp8train.config.schema import CheckpointConfig, Config
from fp8train.errors import Failure, UsageError
from fp8train.optim.optimizer import state_copies
from fp8train.parallel.cluster.group import current_group
from fp8train.parallel.cluster.watchdog import TICK
from fp8train.precision.frozen import serves_one_byte
from fp8train.precision.recipe import Recipe
from fp8train.runs.checkpoint.items import Items
from fp8train.runs.checkpoint.store import kept_for_good, list_checkpoints, remove_leftovers

log = logging.getLogger(__name__)


_PACKAGES = ("fp8train", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint")


def versions() -> dict[str, str | None]:
    """The versions of Python and of the packages that decide a result."""

    def version(package: str) -> str | None:
        try:
            return importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:  # a checkout that is not installed
            return None

    return {"python": platform.python_version()} | {name: version(name) for name in _PACKAGES}


def check_settings(config: Config) -> None:
    """Refuse processes that differ in versions or settings. Paths may: see `check_data`."""
    settings = dataclasses.asdict(config)
    for source in (settings["data"], *settings["data"]["sources"].values()):
        for key in ("path", "val_path", "cache_dir", "tokenizer", "chat_template", "workers"):
            source.pop(key, None)
    settings["model"].pop("pretrained", None)
    settings["lora"].pop("base_path")
    _require_same("versions", versions(), "Install the same on every host.")
    _require_same("settings", settings, "Start all with the same command and configs.")


def check_data(identity: Mapping[str, Any]) -> None:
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
        Trait.TRANSFORMS_STEP: lambda: not recipe.allows_kernels and name,
        Trait.HOLDS_STATE: lambda: holds_state and name,
        Trait.ROUNDS_TWICE: lambda: recipe.fp8 and not serves_one_byte(recipe) and name,
        Trait.RULE_TRANSFORMS_STEP: lambda: rule(lambda own: not own.allows_kernels),
        Trait.RULE_IN_FP8: lambda: rule(lambda own: own.fp8),
    }
    check_combinations(settings, traits)


def check_memory(config: Config, recipe: Recipe, mesh: Mesh) -> None:
    """Refuse a run for which even the least that it must hold is more than there is."""
    model, device = config.model, mesh.local_devices[0]
    offloaded = config.optimizer.offload and device.platform != "cpu"
    copies = 1 + state_copies(config.optimizer) * (not offloaded)
    if offloaded and not config.lora.rank:
        _check_host(config, mesh)
    each = copies * recipe.held_bytes
    if config.lora.rank:
        each = 1 if recipe.fp8 or config.lora.base == "fp8" else 2
    state = each * model.matrix_parameters
    inputs = (
        2 * model.layers * model.width * config.seq_len * config.batch_size // config.accumulate
    )
    needed, whose = (state + inputs) / mesh.size, "each device"
    if not (room := (device.memory_stats() or {}).get("bytes_limit")):
        needed, room, whose = needed * len(mesh.local_devices), host_memory_bytes(), "this machine"
    if needed > room:
        fix = "a smaller model" if state > inputs else "a higher accumulate, a lower seq_len"
        if state > inputs and not config.lora.rank and isinstance(model, ModelConfig):
            fix = f"{fix}, lora.rank=16"
        raise UsageError(
            f"the weights, the optimizer's state and the layers' inputs alone take "
            f"{needed / 2**30:,.1f} GiB on {whose}, which has {room / 2**30:,.1f}. Use {fix} or "
            "more devices. `fp8train plan` says what fits."
        )


def _check_host(config: Config, mesh: Mesh) -> None:
    """Refuse an offload that the host cannot hold, beside a save's copy of the state."""
    each = 4 * (1 + 2 * state_copies(config.optimizer)) * len(mesh.local_devices) / mesh.size
    if (needed := each * config.model.matrix_parameters) > (room := host_memory_bytes()):
        raise UsageError(
            f"with optimizer.offload, the optimizer's state and a save take {needed / 2**30:,.1f} "
            f"GiB of this host's memory, which has {room / 2**30:,.1f}. Use lora.rank=16, or a "
            "larger host."
        )


def check_shared(run: Path, seconds: float) -> None:
    if blind := _not_sharing(run, seconds):
        raise UsageError(
            f"{run} is not shared: {', '.join(blind)} cannot read and write there what "
            "process 0 can. Set run_dir to a folder that every host mounts at one path."
        )


def _not_sharing(folder: Path, seconds: float) -> list[str]:
    """The processes that do not see what process 0 writes there, or cannot write beside it."""
    if (group := current_group()).count == 1:
        return []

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
    return [group.name(index) for index, shares in enumerate(sharing) if not shares]


def check_room(run: Path, settings: CheckpointConfig, shapes: Items, step: int, steps: int) -> None:
    """Refuse a disk too small for the checkpoints from `step` to `steps`.

    One process is only warned: its user is at hand, and can make room in time.
    """
    remove_leftovers(run)
    held = list(list_checkpoints(run))
    each = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(shapes))
    first = [step] if step and not held else []  # A branch saves the step that it starts from.
    needed = each * (
        most_checkpoints(settings, steps, held + first, kept_for_good(run)) - len(held)
    )
    if (free := shutil.disk_usage(run).free) >= needed:
        return
    message = (
        f"the run's checkpoints will take another {needed / 2**20:,.1f} MiB, and {run} has "
        f"{free / 2**20:,.1f} MiB free. Make room, or lower checkpoint.keep."
    )
    if current_group().count > 1:
        raise Failure(message)
    log.warning(message)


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
    for_good += settings.best
    # The oldest goes only once a new one is whole.
    fullest = max(settings.keep + for_good, len(held)) + 1
    return min(len(held) + to_come, fullest) if start < steps else len(held)
