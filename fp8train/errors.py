"""What a user is told: failures, each as one message and an exit code, and notices."""

import difflib
import importlib.util
import logging
import re
import textwrap
from collections.abc import Iterable


class Failure(Exception):
    """The base of all failures that are no bug: a check did not pass, or the machine failed."""

    exit_code = 1

    def __str__(self) -> str:
        return without_keys(super().__str__())


class UsageError(Failure, ValueError):
    """The user's input is wrong. The message names what was given, why it fails, and a fix."""

    exit_code = 2


class Diverged(Failure):
    """Training gives nothing but non-finite steps, or the guard has stopped it."""

    exit_code = 3


def warn(text: str, *, once: bool = False) -> None:
    """Give the user a notice, through the logger "fp8train". With `once`, it is not repeated."""
    logging.getLogger("fp8train").warning(text, extra={"once": once}, stacklevel=2)


def require_extra(user: str, extra: str, module: str) -> None:
    """Refuse `user`, a feature, unless the package's `extra` has brought its `module`."""
    if not importlib.util.find_spec(module):
        raise UsageError(
            f"{user} needs the extra {extra}. In fp8train's checkout, run: pip install -e "
            f"'.[{extra}]'. From a wheel: pip install 'fp8train[{extra}]'"
        )


def suggest(given: str, known: Iterable[str], most: int = 12) -> str:
    """Return a sentence that offers the name closest to `given`, or else lists up to `most`."""
    names = sorted(known)
    if close := difflib.get_close_matches(given, names, n=1, cutoff=0.7):
        return f"Did you mean {close[0]}?"
    if len(names) > most:
        return f"The nearest are {', '.join(difflib.get_close_matches(given, names, most, 0))}."
    return f"Choose from: {', '.join(names)}."


def first_line(error: BaseException) -> str:
    """Shorten a library's error to one line, to quote it inside one of our messages."""
    lines = str(error).strip().splitlines()
    return textwrap.shorten(lines[0], 300).rstrip(".") if lines else type(error).__name__


def printable(text: str, keep: str = "") -> str:
    """Show control characters, but for those in `keep`, as escapes: a terminal would obey them."""
    return "".join(x if x.isprintable() or x in keep else ascii(x)[1:-1] for x in text)


def for_the_terminal(message: str) -> str:
    """Make a notice, an error or a traceback safe to show: it may quote a URL, or user's data."""
    return printable(without_keys(message), keep="\n")


def without_keys(text: str) -> str:
    """Hide the parts of each URL in `text` that may hold a key: the user, and the query.

    >>> without_keys("https://me:k3y@host/a.jsonl?signature=k3y is not gs://bucket/b@2")
    'https://***@host/a.jsonl?*** is not gs://bucket/b@2'
    """
    text = re.sub(r"://[^\s/]+@", "://***@", text)
    return re.sub(r"(://[^\s?]+)\?\S+", r"\1?***", text)
