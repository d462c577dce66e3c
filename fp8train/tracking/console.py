"""Printing lines, tables and progress on the terminal."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator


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
