"""Weights & Biases."""

import os
import uuid
from pathlib import Path
from typing import Any

from fp8train.files import write_atomically
from fp8train.tracking.outbox import Client, Outbox
from fp8train.tracking.tracker import register_tracker


class _Run:
    def __init__(self, box: Path, title: str, config: dict[str, Any]) -> None:
        import wandb

        if not (box / "id").exists():
            write_atomically(box / "id", os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex)
        # The client would otherwise describe the sender, and capture its output.
        quiet = wandb.Settings(console="off", x_disable_meta=True, save_code=False)
        os.environ.setdefault("WANDB_PROJECT", "fp8train")
        os.environ.setdefault("WANDB_NAME", title)
        os.environ.setdefault("WANDB_DIR", str(box))
        self._run = wandb.init(id=(box / "id").read_text(), resume="allow", settings=quiet)
        self._run.config.update(config, allow_val_change=True)

    def log(self, step: int, scalars: dict[str, float], seconds: float) -> None:
        self._run.log(scalars, step=step, commit=True)

    def note(self, key: str, text: str) -> None:
        self._run.summary[key] = text

    def close(self, *, finished: bool) -> None:
        self._run.finish(exit_code=0 if finished else 1)


class WeightsAndBiases(Outbox):
    """Logs to the project that the `WANDB_` variables name."""

    name, advice = "wandb", "Check `wandb login`, or set WANDB_MODE=offline."

    @classmethod
    def connect(cls, box: Path, title: str, config: dict[str, Any]) -> Client:
        return _Run(box, title, config)


register_tracker("wandb", WeightsAndBiases)
