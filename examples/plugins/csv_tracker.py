"""A tracker: the training and validation curves, as curves.csv in the run folder.

fp8train train 'plugins=[examples.plugins.csv_tracker]' 'trackers=[csv]'
"""

import csv

import fp8train


class CsvTracker(fp8train.Tracker):
    """Writes a row of step, tag and value for each number."""

    def __init__(self, run: fp8train.RunInfo) -> None:
        super().__init__(run)
        path = run.folder / "curves.csv"
        lines = path.read_text().splitlines(keepends=True)[1:] if path.exists() else []
        # A resumed run logs its later steps again. A kill may have cut the last line short.
        kept = [x for x in lines if x.endswith("\n") and int(x.split(",")[0]) <= run.resume_after]
        self._file = path.open("w", newline="", buffering=1)
        self._file.writelines(["step,tag,value\n", *kept])

    def log(self, record: fp8train.Record) -> None:
        scalars = record.scalars().items()
        rows = ((record.step, tag, x) for tag, x in scalars if tag.startswith(("train/", "eval/")))
        csv.writer(self._file, lineterminator="\n").writerows(rows)

    def close(self) -> None:
        self._file.close()


fp8train.register_tracker("csv", CsvTracker)
