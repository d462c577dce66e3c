"""The run folder: claiming it, and its config and summary files."""

import contextlib
import datetime
import hashlib
import itertools
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import filelock
import yaml

from fp8train.config.changes import changes, flatten
from fp8train.config.keys import HARMLESS, marked, without
from fp8train.config.schema import Config
from fp8train.config.stored import config_today
from fp8train.errors import UsageError, first_line, warn
from fp8train.files import make_folder, read_object, write_atomically
from fp8train.parallel.cluster.group import current_group
from fp8train.runs.checkpoint.paths import check_writable
from fp8train.runs.scores import INPUTS

TEXT_FILES = "huggingface"  # the tokenizer, chat template and stop tokens, as they are exported
CARRIED = "carried"  # what an export takes over from the pretrained model, such as a vision tower
REFERENCE = "reference.json"  # what the first weights made of each preference pair
_LOCK = ".lock"
LOGS = ("metrics.jsonl", "summary.json", "samples.jsonl", "tensorboard")
CONTENTS = ("config.yaml", *LOGS, "guard.jsonl", INPUTS, TEXT_FILES, CARRIED, REFERENCE)
"""What a run's folder holds beside its checkpoints."""


def check_run_dir(run_dir: str | None) -> None:
    check_writable(Path(run_dir or "runs").expanduser())


def new_run_dir() -> Path:
    """Make a folder under runs/ that no other process has."""
    check_run_dir(None)
    stamp = datetime.datetime.now().strftime("%Y-%m-%d_%H-%M-%S")
    make_folder(Path("runs"), "run_dir")
    for attempt in itertools.count(1):
        path = Path("runs", stamp if attempt == 1 else f"{stamp}_{attempt}")
        with contextlib.suppress(FileExistsError):
            path.mkdir()
            break
    return path


def job_run_dir(environment: Mapping[str, str], arguments: Sequence[str]) -> str | None:
    """Under Slurm, name the folder after the job and the command, so that a requeue finds it."""
    job = environment.get("SLURM_JOB_ID", "")
    command = hashlib.sha256(json.dumps(arguments).encode()).hexdigest()[:8]
    return f"runs/slurm-{job}-{command}" if job.isdecimal() else None


def refuse_if_claimed(run_dir: str | None, seconds: float) -> None:
    """Refuse a folder that another run still holds after `seconds`. Changes nothing in it."""
    if run_dir and os.access((path := Path(run_dir).expanduser().absolute()) / _LOCK, os.W_OK):
        _lock(path, seconds).release()


def _lock(path: Path, seconds: float) -> filelock.BaseFileLock:
    lock = filelock.FileLock(path / _LOCK)
    try:
        lock.acquire(timeout=seconds)
    except filelock.Timeout:
        raise UsageError(
            f"another run is using {path}. Stop it, or choose a new run_dir."
        ) from None
    return lock


@contextlib.contextmanager
def claim(run_dir: str | None) -> Iterator["RunFolder"]:
    """Hold the folder against other runs. The lock dies with process 0, however that ends."""
    group = current_group()
    if not group.leads:
        yield RunFolder(Path(group.decide(str)))
        return
    check_run_dir(run_dir)
    path = (Path(run_dir).expanduser() if run_dir else new_run_dir()).absolute()
    make_folder(path, "run_dir")
    lock = _lock(path, 0)
    try:
        folder = RunFolder(path)
        group.decide(lambda: str(path))
        yield folder
    finally:
        lock.release()
        with contextlib.suppress(OSError):  # A run that was refused leaves no empty folder.
            if {entry.name for entry in path.iterdir()} <= {_LOCK} and not run_dir:
                (path / _LOCK).unlink(missing_ok=True)
                path.rmdir()


def read_config(run: Path) -> dict[str, Any]:
    """Read the settings in a run's config.yaml, as they were written."""
    try:
        values = yaml.safe_load((run / "config.yaml").read_bytes())
        if isinstance(values, dict) and {"run_dir", "rules", "precision"} <= values.keys():
            return values
        cause = "its config.yaml is not a run's"
    except FileNotFoundError:
        cause = "it has no config.yaml"
    except (OSError, yaml.YAMLError, RecursionError) as error:
        cause = f"its config.yaml is unreadable: {first_line(error)}"
    raise UsageError(f"{run} is not a run folder: {cause}. Give a folder that train has written.")


def stored_config(run: Path) -> dict[str, Any]:
    """Read a run's settings, with today's defaults filled in. Empty if it has none to read."""
    try:
        return config_today(read_config(run))
    except UsageError:
        return {}


class OtherTokens(UsageError):
    """Refuses to resume a run that has the same model and tokenizer, but other tokens."""


def refuse_other_run(run: Path, theirs: dict[str, Any], ours: dict[str, Any]) -> None:
    """Refuse to go on in `run` if its identity, `theirs`, differs from the command's."""
    if differences := changes(theirs, ours):
        tokens = re.compile(r"data\.(pack|chat|sources\..*\.(content|training_tokens|copies)):")
        raise (OtherTokens if all(map(tokens.match, differences)) else UsageError)(
            f"{run} holds a run of another model or data set, so this one cannot resume it. "
            "Restore these settings, or choose a new run_dir (init_from keeps the weights):\n  "
            + "\n  ".join(differences)
        )


class RunFolder:
    """Reads and writes the small files of a run folder. Only process 0 calls what writes."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.earlier = stored_config(path)  # the settings with which it last started
        self.written = False  # whether this process has replaced them
        clashes = [name for name in (*CONTENTS, "checkpoints") if (path / name).exists()]
        if clashes and not self.earlier:
            raise UsageError(
                f"{path} has a {clashes[0]}, but no readable config.yaml of a run, and training "
                "there could overwrite your files. Choose a new run_dir."
            )

    def check_restart(self, config: Config) -> None:
        """Refuse to start over, with no checkpoint, if that would drop another run's results."""
        metrics = self.path / "metrics.jsonl"
        if not (self.earlier and metrics.exists() and metrics.stat().st_size):
            return
        if self.summary().get("status") in ("finished", "stopped"):
            raise UsageError(
                f"{self.path} holds a run's logs, but its checkpoints are gone, so it cannot "
                "resume. Put them back, or choose a new run_dir."
            )
        keys, harmless = ("model", "data", "seq_len", "seed"), marked(Config, HARMLESS)
        both = ({key: x.get(key) for key in keys} for x in (self.earlier, asdict(config)))
        refuse_other_run(self.path, *(without(flatten(x), harmless) for x in both))
        if not self.written:
            warn(f"{self.path} has logs but no checkpoint, so the run starts from step 1.")

    def write_config(self, config: Config) -> None:
        """Record the config, and say how it differs from the one that the run had so far."""
        values = asdict(config) | {"run_dir": config.run_dir or str(self.path)}
        del values["blanks"]
        now = flatten(values)  # A recipe's key that an earlier release lacked has not changed.
        before = flatten(self.earlier) | {"run_dir": values["run_dir"]}
        # Nor has a figure that the card's file did not give then.
        before = {k: v for k, v in before.items() if v is not None or not k.startswith("hardware.")}
        if not self.written and (differences := changes(now | before, now)):
            warn("these settings differ from the run's so far: " + "; ".join(differences))
        text = yaml.safe_dump(values, sort_keys=False, allow_unicode=True)
        write_atomically(self.path / "config.yaml", text)
        self.written = True

    def summary(self) -> dict[str, Any]:
        return read_object(self.path / "summary.json")

    def inputs(self) -> dict[str, Any]:
        """What the run began from, a digest of the held-out data, and the choice of kernels."""
        return read_object(self.path / INPUTS)

    def write_inputs(self, inputs: dict[str, Any]) -> None:
        write_atomically(self.path / INPUTS, json.dumps(inputs, indent=2) + "\n")

    def write_summary(self, summary: dict[str, Any]) -> None:
        write_atomically(self.path / "summary.json", json.dumps(summary, indent=2) + "\n")

    def clear_summary(self) -> None:
        """Remove the summary: a run in progress has no outcome."""
        (self.path / "summary.json").unlink(missing_ok=True)
