"""The checks at the start of a run, which take seconds and come before the long compile."""

import contextlib
import dataclasses
import logging
import os
import secrets
import shutil
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from fp8train.cluster.group import Ending, current_group
from fp8train.cluster.watchdog import TICK, Watchdog
from fp8train.config.changes import changes
from fp8train.config.schema import Config
from fp8train.errors import Failure, UsageError
from fp8train.sharding.placement import put
from fp8train.training.checkpoint.items import Items
from fp8train.training.checkpoint.store import list_checkpoints, remove_leftovers
from fp8train.training.describe import versions

log = logging.getLogger(__name__)


def check_settings(config: Config) -> None:
    """Hosts may keep their data and caches in different places: `check_data` compares content."""
    settings = dataclasses.asdict(config)
    for source in (settings["data"], *settings["data"]["sources"].values()):
        for key in ("path", "val_path", "cache_dir", "tokenizer", "chat_template"):
            source.pop(key, None)
    settings["model"].pop("pretrained", None)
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


def check_collectives(mesh: Mesh, seconds: float) -> None:
    """Sum known numbers along each axis of the mesh, as the step will."""
    if (group := current_group()).count == 1:
        return

    def expired(what: str, seconds: float) -> None:
        fix = "Check the network between the hosts; NCCL_DEBUG=INFO shows which interface it uses"
        group.abandon(Ending(1, f"error: {what} took over {seconds:g} seconds. {fix}."))

    numbers = np.arange(1, mesh.size + 1, dtype=np.int32).reshape(mesh.axis_sizes)
    spread, whole = (NamedSharding(mesh, PartitionSpec(*axes)) for axes in (mesh.axis_names, ()))
    summing = jax.jit(lambda x: (x.sum(0), x.sum(1)), out_shardings=whole)
    group.meet()
    with Watchdog(expired) as watchdog:
        watchdog.expect("a first sum over all devices", seconds)
        sums = jax.device_get(summing(put(numbers, spread)))
    if not all(np.array_equal(found, numbers.sum(axis)) for axis, found in enumerate(sums)):
        raise Failure(f"a sum over all devices came out wrong on {group.name(group.index)}.")


def check_shared(run: Path, seconds: float) -> None:
    if blind := _not_sharing(run, seconds):
        raise UsageError(
            f"{run} is not shared: {', '.join(blind)} cannot read and write there what "
            "process 0 can. Set run_dir to a folder that every host mounts at one path."
        )


def can_keep_compiles(folder: Path) -> bool:
    """GPU processes split the tuning of a compile, so either all find it cached or none may."""
    if current_group().count == 1:
        return True
    if blind := _not_sharing(folder, seconds=2):
        log.warning(f"compiled programs are not kept, since {blind[0]} does not share {folder}.")
    return not blind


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


def check_room(run: Path, config: Config, shapes: Items) -> None:
    """One process is only warned: its user is at hand, and can make room in time."""
    remove_leftovers(run)
    held = list(list_checkpoints(run))
    each = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(shapes))
    needed = each * (most_checkpoints(config, held) - len(held))
    if (free := shutil.disk_usage(run).free) >= needed:
        return
    message = (
        f"the run's checkpoints will take another {needed / 2**20:,.1f} MiB, and {run} has "
        f"{free / 2**20:,.1f} MiB free. Make room, or lower checkpoint.keep."
    )
    if current_group().count > 1:
        raise Failure(message)
    log.warning(message)


def most_checkpoints(config: Config, held: list[int]) -> int:
    """How many the folder will hold at its fullest, if it has those of the steps `held` now."""
    steps, settings = config.steps or 0, config.checkpoint
    start = max(held, default=0)

    def multiples(every: int | None, after: int, until: int) -> int:
        return until // every - after // every if every else 0

    intervals = (settings.every, settings.keep_every)
    to_come = sum(multiples(every, start, steps - 1) for every in intervals) + 1
    for_good = multiples(settings.keep_every, 0, steps - 1)
    # The oldest goes only once a new one is whole.
    fullest = max(settings.keep + for_good, len(held)) + 1
    return min(len(held) + to_come, fullest) if start < steps else len(held)
