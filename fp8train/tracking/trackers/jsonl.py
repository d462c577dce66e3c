"""`metrics.jsonl`: one object for each logged step, each step once."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Row = dict[str, Any]


class MetricsFile:
    def __init__(self, path: Path, *, resume_after: int) -> None:
        """Drop the rows after step `resume_after`: the run is about to log them again."""
        self._path = path
        path.touch()
        end = 0
        for row, end_of_row in self._scan():
            if row["step"] > resume_after:
                break
            end = end_of_row
        with path.open("r+b") as file:
            file.truncate(end)

    def append(self, row: Row) -> None:
        """JSON has no NaN or infinity, so they are written as null."""
        clean = {key: value if math.isfinite(value) else None for key, value in row.items()}
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(clean) + "\n")

    def rows(self) -> Iterator[Row]:
        return (row for row, _ in self._scan())

    def _scan(self) -> Iterator[tuple[Row, int]]:
        """Each whole row, with the offset of its end. A kill may have cut the last line short."""
        with self._path.open("rb") as file:
            while (line := file.readline()).endswith(b"\n"):
                try:
                    row = json.loads(line)
                except ValueError:
                    continue
                if isinstance(row, dict) and isinstance(row.get("step"), int):
                    yield row, file.tell()
