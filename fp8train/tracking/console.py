"""Prints lines and tables on standard output, and shows the progress of a search."""

import contextlib
from collections.abc import Callable, Iterator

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


@contextlib.contextmanager
def progress(what: str, total: int | None) -> Iterator[Callable[[], None]]:
    """Show a bar on standard error, if a terminal or a notebook has it. Yields what advances it."""
    from rich import progress as bars
    from rich.console import Console

    screen = Console(stderr=True)
    count = "{task.completed}" + f" of {total}" * bool(total)
    columns = bars.BarColumn(24), f"{count} {what}", bars.TimeElapsedColumn()
    hidden = not (screen.is_terminal or screen.is_jupyter)
    with bars.Progress(
        *columns, console=screen, transient=True, disable=hidden, redirect_stdout=False
    ) as bar:
        task = bar.add_task(what, total=total)
        yield lambda: bar.advance(task)
