import io
import re
import sys

from fp8train.tracking.tracker import Record, RunInfo
from fp8train.tracking.trackers.console import Console


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_terminal_gets_a_bar_and_keeps_only_evaluations(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stdout", screen := Terminal())
    display = Console(RunInfo(None, {"steps": 100, "batch_size": 10, "seq_len": 100}, 0))
    row = {"step": 5, "loss": 9.0, "tokens_per_second": 1.0, "skipped_steps": 0}
    display.log(Record(5, row))
    display.log(Record(5, row | {"loss": 3.0, "val_loss": 3.25}))
    display.advance(50, 2.5, 0.5)
    display.close()
    shown = screen.getvalue()
    assert re.search(r"loss 2.5000  2,000 tokens/s  0:\d\d:\d\d left", shown)
    assert "val_loss 3.2500" in shown
    assert "loss 9.0000" not in shown
