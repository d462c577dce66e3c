"""`metrics.jsonl` and `samples.jsonl`: one object for each logged step, each step once."""

import json
import math
from typing import Any

from fp8train.files import read_steps, write_atomically
from fp8train.tracking.tracker import Record, RunInfo, Tracker, register_tracker

METRICS, SAMPLES = "metrics.jsonl", "samples.jsonl"


class JsonLines(Tracker):
    """Appends to both files, once it has dropped the steps that the run will log again."""

    def __init__(self, run: RunInfo) -> None:
        super().__init__(run)
        (run.folder / METRICS).touch()
        for path in (run.folder / name for name in (METRICS, SAMPLES)):
            if path.exists():
                kept = (row for row in read_steps(path) if row["step"] <= run.resume_after)
                write_atomically(path, "".join(json.dumps(row) + "\n" for row in kept))

    def log(self, record: Record) -> None:
        # JSON has no NaN or infinity, so they are written as null.
        row = {key: x if math.isfinite(x) else None for key, x in record.metrics.items()}
        self._append(METRICS, row)

    def log_sample(self, step: int, prompt: str, text: str) -> None:
        self._append(SAMPLES, {"step": step, "prompt": prompt, "text": text})

    def log_answers(self, step: int, answers: list[dict[str, Any]]) -> None:
        for answer in answers:
            self._append(SAMPLES, {"step": step, **answer})

    def _append(self, name: str, row: dict[str, Any]) -> None:
        with (self.run.folder / name).open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")


register_tracker("jsonl", JsonLines)
