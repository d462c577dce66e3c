"""Runs `fp8train` in a process of its own, for the benchmarks that compare whole runs."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

DATA = {"shakespeare": "tinyshakespeare.txt", "mnist": "mnist"}

KEEP_MEMORY = {
    "GLIBC_TUNABLES": "glibc.malloc.mmap_max=0:glibc.malloc.arena_max=1"
    f":glibc.malloc.trim_threshold={2**33}:glibc.malloc.top_pad={2**28}:glibc.malloc.hugetlb=1"
}
"""Stops glibc from giving a CPU step's memory back after each step. It changes no result."""


def reference_data(name: str) -> Path:
    """Where this experiment's data lies."""
    if not (folder := os.environ.get("FP8TRAIN_REFERENCE_DATA")):
        sys.exit(f"Set FP8TRAIN_REFERENCE_DATA to the folder of {DATA[name]}.")
    return Path(folder, DATA[name])


def experiment(name: str) -> list[str]:
    """The overrides that train this experiment on its reference data."""
    return [f"experiment={name}", f"data.path={reference_data(name)}"]


AS_CONFIGURED = "guard.action=warn"
"""Keeps the guard from changing a recipe that is being measured."""


def train(
    run_dir: Path, *overrides: str, variables: dict[str, str] | None = None
) -> dict[str, Any]:
    """The run's summary. A run that is already there is resumed, or just read."""
    command = [sys.executable, "-m", "fp8train", "train", *overrides, f"run_dir={run_dir}"]
    subprocess.run(
        command, check=True, stdout=subprocess.DEVNULL, env=(variables or {}) | os.environ
    )
    return json.loads((run_dir / "summary.json").read_text())


def ask(*arguments: object) -> dict[str, Any]:
    """The JSON document of any other command."""
    command = [sys.executable, "-m", "fp8train", *map(str, arguments), "--json"]
    return json.loads(subprocess.check_output(command))
