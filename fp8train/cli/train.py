"""Train a model, or resume the run in run_dir. Hydra's own entry point parses the arguments."""

import argparse
import contextlib
import itertools
import os
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from fp8train.api.training import mirror_and_folder, train_config
from fp8train.cli.reporting import guarded
from fp8train.config.compose import CONFIG_DIR, check_config_dir, explain_hydra_errors
from fp8train.config.overrides import normalize
from fp8train.config.parse import Positive, convert
from fp8train.config.schema import Config
from fp8train.errors import UsageError
from fp8train.files import refuse_url
from fp8train.parallel.cluster.place import find_place
from fp8train.runs.folder import (
    OtherTokens,
    check_run_dir,
    job_run_dir,
    new_run_dir,
    refuse_if_claimed,
)
from fp8train.runs.mirror.restore import restore
from fp8train.runs.settings import freeze
from fp8train.stores.urls import check_url, in_store


def run(arguments: list[str]) -> int:
    codes, default_dir = [0], job_run_dir(os.environ, arguments)

    def job(composed: DictConfig) -> None:
        # A job that fails leaves the rest of a sweep to run; a signal ends them all.
        codes.append(guarded(lambda: _train(composed, default_dir, arguments)))
        if codes[-1] > 128:
            sys.exit(codes[-1])

    OmegaConf.register_new_resolver(
        "sweep_dir",
        lambda run_dir: _sweep_dir(run_dir or default_dir),
        replace=True,
        use_cache=True,
    )
    sweep = not {"-m", "--multirun", "hydra.mode=MULTIRUN"}.isdisjoint(arguments)
    if sweep and find_place(os.environ):
        raise UsageError("--multirun needs a single process. Launch each job by itself.")
    for key, _, value in (argument.partition("=") for argument in arguments):
        for url in filter(in_store, value.strip("'\"").split(",")):
            check_url(key.lstrip("+"), url)  # Before Hydra can quote a key, or write it down.
    flags = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    flags.add_argument("--config-dir", "-cd", nargs="?")
    known, others = flags.parse_known_args(arguments)
    check_config_dir(others, known.config_dir)
    with _hydra_command_line(normalize(arguments, sweep=sweep)), explain_hydra_errors():
        hydra.main(str(CONFIG_DIR), "config", version_base="1.3")(job)()
    return max(codes)


def _sweep_dir(run_dir: Any) -> str:
    """Check the sweep's folder, which Hydra makes before any job's config is checked."""
    refuse_url("run_dir", text := str(run_dir or new_run_dir()))
    check_run_dir(text)
    return str(Path(text).expanduser())


def _train(composed: DictConfig, default_dir: str | None, arguments: list[str]) -> int:
    launch, place = HydraConfig.get(), find_place(os.environ)
    swept = launch.runtime.output_dir if launch.mode == RunMode.MULTIRUN else None
    url, named = mirror_and_folder(composed)
    run_dir = swept or (default_dir if named is None else None)
    if url:
        if swept:  # Each job has its own, as it has its own folder.
            url = composed.checkpoint.mirror = f"{url.rstrip('/')}/{launch.job.num}"
        peer = OmegaConf.select(composed, "timeout.peer") if place and place.index else 1
        run_dir = restore(url, run_dir or named, convert(Positive, peer, "timeout.peer"))
    config = freeze(composed, launch.overrides.task, run_dir)
    if swept:
        print(f"job {launch.job.num}: {' '.join(launch.overrides.task)}", flush=True)
    check_run_dir(config.run_dir)
    # A process must not join another run's coordinator. One that has just been restarted may
    # find the last process 0 still there, which takes up to `timeout.peer` to miss it.
    refuse_if_claimed(config.run_dir, config.timeout.peer if place and place.index else 1)

    from fp8train.cli.together import together  # JAX takes seconds to load; a typo need not wait.

    with together(place, config.timeout) if place else contextlib.nullcontext():
        try:
            train_config(config)
        except OtherTokens as error:
            if launch.mode == RunMode.MULTIRUN:
                raise
            raise UsageError(f"{error}\n{_branch_command(config, arguments)}") from error
    return 0


def _branch_command(config: Config, arguments: list[str]) -> str:
    """Return advice with this command, rewritten to branch from its own run."""
    replaced = ("run_dir", "init_from", "branch_from", "checkpoint.mirror")
    kept = [x for x in arguments if x.lstrip("+").partition("=")[0] not in replaced]
    run = Path(str(config.run_dir))
    names = (f"{run}-{number}" for number in itertools.count(2))
    new = next(name for name in names if not Path(name).expanduser().exists())
    own = [*["init_from=null"] * bool(config.init_from), f"branch_from={run}", f"run_dir={new}"]
    if mirror := config.checkpoint.mirror:
        own += [f"checkpoint.mirror={mirror.rstrip('/')}{new.removeprefix(str(run))}"]
    return (
        "To go on from its checkpoint on these tokens, with its optimizer and its step count:\n  "
        + shlex.join(["fp8train", "train", *kept, *own])
    )


@contextlib.contextmanager
def _hydra_command_line(arguments: list[str]) -> Iterator[None]:
    """Hand Hydra its arguments in `sys.argv`, and have it raise its errors, not print them."""
    overrides, flags = list[str](), list[str]()
    for previous, argument in itertools.pairwise(["", *arguments]):
        is_path = previous in ("--config-dir", "-cd", "--config-path", "-cp")
        is_override = "=" in argument and not argument.startswith("-") and not is_path
        (overrides if is_override else flags).append(argument)
    # Hydra rejects overrides that stand on both sides of a flag.
    argv, sys.argv = sys.argv, ["fp8train train", *overrides, *flags]
    os.environ["HYDRA_FULL_ERROR"] = "1"
    try:
        yield
    finally:
        sys.argv = argv
