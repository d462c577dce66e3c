"""Prints lines and tables on standard output."""

import contextlib

from fp8train.errors import printable


def say(text: str = "", end: str = "\n") -> None:
    """Print a line. A closed pipe, as after `| head`, must not cost the run its checkpoint."""
    with contextlib.suppress(BrokenPipeError):
        print(text, end=end, flush=True)


def say_facts(facts: list[tuple[str, str]]) -> None:
    width = max(len(name) for name, _ in facts)
    for name, fact in facts:
        say(f"{name:<{width}}  {printable(fact)}")


def say_table(headers: list[str], rows: list[list[str]]) -> None:
    """Print columns that never wrap. A header that starts with ">" is aligned right."""
    table = [[header.lstrip(">") for header in headers], *rows]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    aligns = [str.rjust if header.startswith(">") else str.ljust for header in headers]
    for row in table:
        cells = zip(aligns, row, widths, strict=True)
        say("  ".join(align(cell, width) for align, cell, width in cells).rstrip())
    say()
