"""Runs `fp8train` in a process of its own, for the benchmarks that compare whole runs."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any


def train(run_dir: Path, *overrides: str) -> dict[str, Any]:
    """The run's summary. A run that is already there is resumed, or just read."""
    command = [sys.executable, "-m", "fp8train", "train", *overrides, f"run_dir={run_dir}"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return json.loads((run_dir / "summary.json").read_text())


def ask(*arguments: object) -> dict[str, Any]:
    """The JSON document of any other command."""
    command = [sys.executable, "-m", "fp8train", *map(str, arguments), "--json"]
    return json.loads(subprocess.check_output(command))
