"""Confines chat templates: their Jinja environment, and their limits of time and memory.

A template has too many ways to loop or to grow for Jinja's sandbox to list, so the system counts.
"""

import contextlib
import datetime
import json
import resource
import signal
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox

_MAX_REPEAT = 2**16
_OF_A_DICT = frozenset(dir(dict))

# Some templates write today's date. The real one would change a run's tokens overnight.
_DATE = datetime.datetime(2024, 7, 26)
# Each limit is a base, and an allowance for each byte of the conversation.
SECONDS = (3.0, 2e-5)
MEMORY = (2**28, 64)
CHARACTERS = (2**20, 32)


class _Generation(jinja2.ext.Extension):
    """The `generation` block, which marks answers in `transformers`. Here it prints its body."""

    tags: ClassVar = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    """A Jinja environment like that of `transformers`, with no access to Python or to files."""

    intercepted_binops = frozenset({"*", "**"})

    def __init__(self) -> None:
        extensions = [_Generation, jinja2.ext.loopcontrols]
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        self.globals |= {"raise_exception": _refuse, "strftime_now": _DATE.strftime}
        self.filters["tojson"] = lambda x, **options: json.dumps(
            x, **{"ensure_ascii": False} | options
        )

    def getattr(self, obj: Any, attribute: str) -> Any:
        # The usual way tries the attribute first, and its exception is most of a rendering's time.
        if type(obj) is dict and attribute in obj and attribute not in _OF_A_DICT:
            return obj[attribute]
        return super().getattr(obj, attribute)

    def make_globals(self, d: Any) -> Any:
        """Return a plain dictionary, which is faster to copy for each rendering."""
        return {**self.globals, **(d or {})}

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if any(isinstance(x, int) and x > _MAX_REPEAT for x in (left, right)):
            _refuse(f"it applies {operator} to a number above {_MAX_REPEAT:,}")
        return super().call_binop(context, operator, left, right)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class Exceeded(Exception):
    """A template has gone past a limit. Unlike its other faults, that is not worth another try."""


def allowed(limit: tuple[float, float], size: int) -> float:
    return limit[0] + limit[1] * size


@contextlib.contextmanager
def bounded(size: int) -> Iterator[None]:
    """Raise `Exceeded` if the block takes more than a conversation of `size` bytes may."""
    before = resource.getrlimit(resource.RLIMIT_AS)
    timed = threading.current_thread() is threading.main_thread()  # No other gets signals.
    handler = signal.signal(signal.SIGVTALRM, _expired) if timed else None
    try:
        with contextlib.suppress(OSError, ValueError):  # Only Linux has and enforces these.
            pages = int(Path("/proc/self/statm").read_bytes().split()[0])  # that are mapped
            most = pages * resource.getpagesize() + int(allowed(MEMORY, size))
            if before[0] == resource.RLIM_INFINITY or most < before[0]:
                resource.setrlimit(resource.RLIMIT_AS, (most, before[1]))
        if timed:
            signal.setitimer(signal.ITIMER_VIRTUAL, allowed(SECONDS, size))
        yield
    except MemoryError:
        raise Exceeded(
            f"the chat template takes over {allowed(MEMORY, size) / 2**20:,.0f} MiB of memory"
        ) from None
    finally:
        if timed:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            signal.signal(signal.SIGVTALRM, handler or signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_AS, before)


def _expired(*_: Any) -> NoReturn:
    # Jinja may catch one error, as where it tries to fold a constant.
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.1)
    raise Exceeded(f"the chat template runs for over {SECONDS[0]:g} seconds")
