"""The terminal: a progress bar, or plain lines when the output is not a terminal."""

import contextlib
import datetime
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import rich.console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Column

from fp8train.tracking.trackers.jsonl import Row


def say(text: str = "") -> None:
    """Print a line. A closed pipe, as after `| head`, must not cost the run its checkpoint."""
    with contextlib.suppress(BrokenPipeError):
        print(text, flush=True)


def say_facts(facts: list[tuple[str, str]]) -> None:
    width = max(len(name) for name, _ in facts)
    for name, fact in facts:
        say(f"{name:<{width}}  {fact}")


def say_table(headers: list[str], rows: list[list[str]]) -> None:
    """Plain columns that never wrap. A header that starts with ">" is aligned right."""
    table = [[header.lstrip(">") for header in headers], *rows]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    aligns = [str.rjust if header.startswith(">") else str.ljust for header in headers]
    for row in table:
        cells = zip(aligns, row, widths, strict=True)
        say("  ".join(align(cell, width) for align, cell, width in cells).rstrip())
    say()


def _rich(stream: Any) -> rich.console.Console:
    return rich.console.Console(file=stream, markup=False, highlight=False, soft_wrap=True)


@contextlib.contextmanager
def tokenizing() -> Iterator[Callable[[str, int], None]]:
    """Shows, on standard error, how far a long tokenization has come."""
    last = time.monotonic()
    in_place = sys.stderr.isatty()

    def report(label: str, tokens: int) -> None:
        nonlocal last
        if time.monotonic() - last > (0.5 if in_place else 30):
            last = time.monotonic()
            line = f"tokenizing {label[-40:]}: {tokens:,} tokens"
            print(f"\x1b[K{line}\r" if in_place else f"{line}\n", end="", file=sys.stderr)

    try:
        yield report
    finally:
        print("\x1b[K" * in_place, end="", file=sys.stderr, flush=True)


class StepDisplay:
    """Follows a run from step `start` to `steps`."""

    def __init__(self, start: int, steps: int, tokens_per_step: int, unit: str = "tokens") -> None:
        self._unit = unit
        self._steps, self._tokens_per_step = steps, tokens_per_step
        self._first: tuple[int, float] | None = None  # a step, and when it ended
        self._live = sys.stdout.isatty()
        self._bar = Progress(
            TextColumn("step"),
            MofNCompleteColumn(),
            BarColumn(bar_width=24),
            TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True)),
            console=_rich(sys.stdout),
            transient=True,
            refresh_per_second=4,
            redirect_stderr=sys.stderr.isatty(),
        )
        self._task = self._bar.add_task("", total=steps, completed=start)
        if self._live:
            self._bar.start()

    def advance(self, step: int, loss: float, step_seconds: float) -> None:
        status = self._status(step, loss, self._tokens_per_step / step_seconds)
        self._bar.update(self._task, completed=step, description=status)

    def log(self, row: Row) -> None:
        """Under a bar, only evaluations leave a line."""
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
        if row["skipped_steps"]:
            line += f"  skipped {row['skipped_steps']}"
        say(line)

    def close(self) -> None:
        if self._live:
            self._bar.stop()

    def _status(self, step: int, loss: float, speed: float) -> str:
        # The pace counts evaluations and saves, but not what compiled before the first step.
        first, then = self._first = self._first or (step, time.monotonic())
        since = time.monotonic() - then
        pace = since / (step - first) if step > first else self._tokens_per_step / speed
        left = datetime.timedelta(seconds=round(pace * (self._steps - step)))
        return f"loss {loss:.4f}  {speed:,.0f} {self._unit}/s  {left} left"


def source_line(source: dict[str, Any]) -> str:
    """One entry of the data's `describe`, in words."""
    if "train_images" in source:
        return (
            f"{source['path']}: {source['train_images']:,} images, {source['test_images']:,} "
            f"held out; {source['epochs']:.3g} epochs"
        )
    mixed = f"{source['name']} ({source['share']:.0%}), " if source["share"] < 1 else ""
    skipped = f", {source['skipped_rows']:,} with no text skipped" if source["skipped_rows"] else ""
    documents = f"{source['documents']:,} document{'s' * (source['documents'] != 1)}"
    return (
        f"{mixed}{source['path']}: {documents}{skipped}; {source['training_tokens']:,} tokens, "
        f"{source['held_out_tokens']:,} held out; {source['epochs']:.3g} epochs"
    )
