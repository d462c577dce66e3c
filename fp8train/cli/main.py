"""The `fp8train` command."""

import io
import sys
from collections.abc import Sequence
from typing import NoReturn

from fp8train.cli.arguments import choose
from fp8train.cli.reporting import guarded, show_notices
from fp8train.parallel.signals import stop_at_once

COMMANDS = {
    "train": "train a model, or resume the run in run_dir",
    "launch": "train on several processes, in Docker, under Slurm or on Kubernetes",
    "prepare": "build the token cache, with no accelerator",
    "generate": "continue or answer prompts, with a run or a Hugging Face model",
    "eval": "score a run or a Hugging Face model on your data",
    "export": "write a run as a Hugging Face model folder",
    "compare": "train a recipe and bf16 in pairs, and say whether it harms the model",
    "report": "write an HTML page about one run or several",
    "bench": "time the step, or one dense layer, in each recipe",
    "plan": "rank the ways to run a config on GPUs that you have yet to rent",
    "verify": "compile the step for a GPU, and list what runs in FP8",
}


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    show_notices()
    if isinstance(sys.stdout, io.TextIOWrapper):  # A path may not fit the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    given = list(sys.argv[1:] if arguments is None else arguments)
    with stop_at_once():
        sys.exit(guarded(lambda: _dispatch(given)))


def _dispatch(arguments: list[str]) -> int:
    command = choose(arguments, "fp8train COMMAND [KEY=VALUE ...]", "command", "cli", COMMANDS)
    return command.run(arguments[1:]) if command else 0
