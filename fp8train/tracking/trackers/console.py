"""The terminal: a progress bar, or plain lines when the output is not a terminal."""

import datetime
import sys
import time

import rich.console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Column

from fp8train.tracking.console import say
from fp8train.tracking.tracker import Record, RunInfo, Tracker, register_tracker


class Console(Tracker):
    """Shows the step, the loss, the speed and the time left."""

    def __init__(self, run: RunInfo) -> None:
        super().__init__(run)
        self._steps = run.config["steps"]
        self._tokens_per_step = run.config["batch_size"] * run.config["seq_len"]
        self._first: tuple[int, float] | None = None  # a step, and when it ended
        self._live = sys.stdout.isatty()
        self._bar = Progress(
            TextColumn("step"),
            MofNCompleteColumn(),
            BarColumn(bar_width=24),
            TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True)),
            console=rich.console.Console(
                file=sys.stdout, markup=False, highlight=False, soft_wrap=True
            ),
            transient=True,
            refresh_per_second=4,
            redirect_stderr=sys.stderr.isatty(),
        )
        self._task = self._bar.add_task("", total=self._steps, completed=run.resume_after)
        if self._live:
            self._bar.start()

    def advance(self, step: int, loss: float, seconds: float) -> None:
        status = self._status(step, loss, self._tokens_per_step / seconds)
        self._bar.update(self._task, completed=step, description=status)

    def log(self, record: Record) -> None:
        """Print a line. Under a bar, only evaluations leave one."""
        row = record.metrics
        if self._live and "val_loss" not in row:
            return
        step = f"{row['step']:>{len(str(self._steps))}}/{self._steps}"
        line = f"step {step}  {self._status(row['step'], row['loss'], row['tokens_per_second'])}"
        if "peak_share" in row:
            line += f"  {row['peak_share']:.1%} of peak"
        if "val_loss" in row:
            line += f"  val_loss {row['val_loss']:.4f}"
        if "val_accuracy" in row:
            line += f"  accuracy {row['train_accuracy']:.2%} train, {row['val_accuracy']:.2%} test"
        if "expert_load" in row:
            line += f"  busiest expert {row['expert_load']:.2f}x"
        if row.get("dropped_tokens"):
            line += f"  dropped {row['dropped_tokens']:,}"
        if row["skipped_steps"]:
            line += f"  skipped {row['skipped_steps']}"
        say(line)

    def log_sample(self, step: int, prompt: str, text: str) -> None:
        say(f"sample: {text!r}")

    def close(self) -> None:
        if self._live:
            self._bar.stop()

    def _status(self, step: int, loss: float, speed: float) -> str:
        # The pace counts evaluations and saves, but not what compiled before the first step.
        first, then = self._first = self._first or (step, time.monotonic())
        since = time.monotonic() - then
        pace = since / (step - first) if step > first else self._tokens_per_step / speed
        left = datetime.timedelta(seconds=round(pace * (self._steps - step)))
        return f"loss {loss:.4f}  {speed:,.0f} {self.run.unit}/s  {left} left"


register_tracker("console", Console)
