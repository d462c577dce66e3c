"""Sends a run's numbers to Weights & Biases."""

import os
import uuid

from fp8train.files import write_atomically
from fp8train.tracking.mailbox import Mailbox
from fp8train.tracking.outbox import Outbox
from fp8train.tracking.tracker import register_tracker


class _WandbRun:
    immediate = False  # Its client queues what it is given.

    def __init__(self, mailbox: Mailbox) -> None:
        import wandb

        box, title, config = mailbox.folder, mailbox.start["title"], mailbox.start["config"]
        if not (box / "id").exists():
            own = os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex
            write_atomically(box / "id", f"{own}-{mailbox.attempt}" if mailbox.attempt else own)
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

    def close(self, status: str | None) -> None:
        if status == "stopped":
            self._run.mark_preempting()  # It then shows as preempted, and not as failed.
        self._run.finish(exit_code=int(status != "finished"))

    def abandon(self) -> None:
        self._run.name = f"{self._run.name} (abandoned)"
        self._run.tags = (*(self._run.tags or ()), "abandoned")
        self._run.finish(exit_code=0)


class WeightsAndBiases(Outbox):
    """Logs to the project that the `WANDB_` variables name."""

    name, client = "wandb", _WandbRun
    advice = "Check `wandb login`, or set WANDB_MODE=offline."


register_tracker("wandb", WeightsAndBiases)
