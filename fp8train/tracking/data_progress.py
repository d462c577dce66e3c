"""Shows, on standard error, how far the tokenizing or the packing of a source has come."""

import contextlib
import datetime
import logging
import shutil
import sys
import time
from collections.abc import Callable, Iterator

from fp8train.data.notes import printable

_BAR = 20  # characters


class _Meter:
    """Draws a bar on a terminal, and elsewhere prints a line now and then."""

    def __init__(self) -> None:
        self._in_place, self._drawn = sys.stderr.isatty(), False
        self._doing, self._shown = "", time.monotonic()
        self._first = (self._shown, 0, 0.0)  # the time, tokens and share of the first report

    def report(self, doing: str, tokens: int, share: float) -> None:
        now = time.monotonic()
        if doing != self._doing or tokens < self._first[1]:
            self._doing, self._first = doing, (now, tokens, share)
        seconds, gained = now - self._first[0], share - self._first[2]
        if now - self._shown < (0.2 if self._in_place else 10) or gained <= 0 or seconds < 0.2:
            return
        left = datetime.timedelta(seconds=round(seconds * (1 - share) / gained))
        rate = (tokens - self._first[1]) / seconds
        facts = f"{share:4.0%}  {tokens:,} tokens, {rate / 1e6:,.1f}M/s, {left} left"
        self._shown, self._drawn = now, self._in_place
        if self._in_place:
            bar = ("#" * round(share * _BAR)).ljust(_BAR, "-")
            line = f"[{bar}] {facts}  {printable(doing)}"[: shutil.get_terminal_size().columns - 1]
            print(f"\r\x1b[K{line}", end="", file=sys.stderr, flush=True)
        else:
            print(f"{printable(doing)}: {facts.lstrip()}", file=sys.stderr, flush=True)

    def clear(self, record: logging.LogRecord | None = None) -> bool:
        """Erase the bar. As a filter, it does so before each notice."""
        if self._drawn:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
        self._drawn = False
        return True


@contextlib.contextmanager
def tokenizing() -> Iterator[Callable[[str, int, float], None]]:
    """Give a callback that takes what is being done, to how many tokens, and what share that is."""
    meter, handlers = _Meter(), list(logging.getLogger("fp8train").handlers)
    for handler in handlers:
        handler.addFilter(meter.clear)
    try:
        yield meter.report
    finally:
        meter.clear()
        for handler in handlers:
            handler.removeFilter(meter.clear)
