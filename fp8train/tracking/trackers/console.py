"""Shows progress: as a bar on a terminal or in a notebook, and elsewhere as plain lines."""

import datetime
import sys
import time

from rich.console import Console as Screen
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Column

from fp8train.tracking.console import say
from fp8train.tracking.tracker import Record, RunInfo, Tracker, register_tracker

_REDRAW_SECONDS = 0.25
_SHOWN = {
    "reward": ".4f",
    "answer_tokens": ".1f",
    "sampler_kl": ".2g",
    "reward_accuracy": ".1%",
    "val_loss": ".4f",
    "val_reward": ".4f",
    "val_reward_accuracy": ".1%",
}


class Console(Tracker):
    """Shows the step, the loss, the speed and the time left."""

    def __init__(self, run: RunInfo) -> None:
        super().__init__(run)
        self._steps = run.config["steps"]
        self._tokens_per_step = run.config["batch_size"] * run.config["seq_len"]
        self._first: tuple[int, float] | None = None  # a step, and when it ended
        screen = Screen(file=sys.stdout, markup=False, highlight=False, soft_wrap=True)
        self._cell = _Cell(run.resume_after, self._steps) if screen.is_jupyter else None
        self._live = sys.stdout.isatty() and not self._cell
        self._bar = Progress(
            TextColumn("step"),
            MofNCompleteColumn(),
            BarColumn(bar_width=24),
            TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True)),
            console=screen,
            transient=True,
            refresh_per_second=1 / _REDRAW_SECONDS,
            redirect_stderr=sys.stderr.isatty(),
            disable=not self._live,
        )
        self._task = self._bar.add_task("", total=self._steps, completed=run.resume_after)
        self._bar.start()

    def advance(self, step: int, loss: float, seconds: float) -> None:
        status = self._status(step, loss, self._tokens_per_step / seconds)
        self._bar.update(self._task, completed=step, description=status)
        if self._cell:
            self._cell.step, self._cell.status = step, status
            self._cell.draw(every=_REDRAW_SECONDS)

    def log(self, record: Record) -> None:
        """Print a line. On a terminal only evaluations leave one, and in a notebook none."""
        row, more = record.metrics, ""
        if "peak_share" in row:
            more += f"  {row['peak_share']:.1%} of peak"
        shown = row.keys() - {"val_loss"} if "val_reward" in row else row  # It is its negative.
        more += "".join(f"  {key} {row[key]:{x}}" for key, x in _SHOWN.items() if key in shown)
        if "val_accuracy" in row:
            more += f"  accuracy {row['train_accuracy']:.2%} train, {row['val_accuracy']:.2%} test"
        if "expert_load" in row:
            more += f"  busiest expert {row['expert_load']:.2f}x"
        if row.get("dropped_tokens"):
            more += f"  dropped {row['dropped_tokens']:,}"
        if row["skipped_steps"]:
            more += f"  skipped {row['skipped_steps']}"
        if self._cell:
            self._cell.evaluation = more if "val_loss" in row else self._cell.evaluation
        elif "val_loss" in row or not self._live:
            status = self._status(row["step"], row["loss"], row["tokens_per_second"])
            say(f"step {row['step']:>{len(str(self._steps))}}/{self._steps}  {status}{more}")

    def log_sample(self, step: int, prompt: str, text: str) -> None:
        say(f"sample: {text!r}")

    def close(self) -> None:
        if self._live:
            self._bar.stop()
        if self._cell:
            self._cell.draw()

    def _status(self, step: int, loss: float, speed: float) -> str:
        # The pace counts evaluations and saves, but not what compiled before the first step.
        first, then = self._first = self._first or (step, time.monotonic())
        since = time.monotonic() - then
        pace = since / (step - first) if step > first else self._tokens_per_step / speed
        left = datetime.timedelta(seconds=round(pace * (self._steps - step)))
        return f"loss {loss:.4f}  {speed:,.0f} {self.run.unit}/s  {left} left"


class _Cell:
    """A bar in a notebook's cell. It is plain HTML, so it needs no widgets, and is saved."""

    def __init__(self, step: int, steps: int) -> None:
        from IPython.display import display

        self.step, self._steps, self.status, self.evaluation = step, steps, "", ""
        self._drawn, self._output = 0.0, display(self._forms(), raw=True, display_id=True)

    def draw(self, every: float = 0) -> None:
        if time.monotonic() - self._drawn >= every:
            self._drawn = time.monotonic()
            self._output.update(self._forms(), raw=True)

    def _forms(self) -> dict[str, str]:
        text = f"step {self.step}/{self._steps}  {self.status}{self.evaluation}"
        bar = f'<progress value="{self.step}" max="{self._steps}"></progress>'
        return {"text/plain": text, "text/html": f"<pre>{bar} {text}</pre>"}


register_tracker("console", Console)
