"""Calls the user's reward functions as TRL does, and names any that is at fault. Needs no JAX."""

import asyncio
import contextlib
import copy
import functools
import inspect
import math
import signal
import sys
import threading
import time
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from fp8train.config.objectives import GRPOConfig
from fp8train.config.plugins import load_plugins
from fp8train.data.examples.reading import Example
from fp8train.data.readers.fields import as_text
from fp8train.errors import UsageError, first_line

# What each call gets beside the rows' fields.
_GIVEN = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")
_QUOTED = 200  # characters of a prompt


class Answer(NamedTuple):
    """One sample, as text and as tokens."""

    example: Example
    text: str
    ids: list[int]


class Marks(NamedTuple):
    """What the functions made of some answers. It can travel as JSON."""

    totals: list[float | None]  # None where no function gave a reward
    figures: dict[str, float]  # each function's mean, and what they logged with `log_metric`
    extras: dict[str, list[str]]  # what they logged of each answer, with `log_extra`


class _Fault(Exception):
    """What a function did wrong, and to which answer if that is known."""

    def __init__(self, what: str, index: int | None = None) -> None:
        self.what, self.index = what, index


class _Late(BaseException):
    """Ends a call that is past its time. A function's own `except Exception` lets it through."""


class Rewards:
    """The functions that `objective.rewards` names. Making it imports them."""

    def __init__(self, settings: GRPOConfig) -> None:
        self._settings = settings
        self._functions = {name: _imported(name) for name in settings.rewards}

    def required_fields(self) -> dict[str, tuple[str, ...]]:
        """Return the fields that the functions cannot do without, each under a phrase for it."""
        found = {}
        for name, function in self._functions.items():
            own = inspect.signature(function).parameters.values()
            named = (x for x in own if x.kind not in (x.VAR_KEYWORD, x.VAR_POSITIONAL))
            needs = [(x.name,) for x in named if x.default is x.empty and x.name not in _GIVEN]
            for options in filter(None, [*needs, getattr(function, "needs_one_of", ())]):
                fields = " or ".join(f'"{option}"' for option in options)
                found[f"{fields} for the reward {name}"] = options
        return found

    def __call__(self, answers: Sequence[Answer], step: int, steps: int) -> Marks:
        """Reward some answers. Those of one prompt lie together."""
        marks = Marks([None] * len(answers), {}, {})
        given = {
            "trainer_state": types.SimpleNamespace(global_step=step - 1, max_steps=steps),
            "log_metric": lambda key, x: marks.figures.update({f"reward/{key}": float(x)}),
            "log_extra": lambda key, xs: marks.extras.update({str(key): list(map(as_text, xs))}),
        }
        weights = self._settings.reward_weights or [1.0] * len(self._functions)
        for name, weight in zip(self._functions, weights, strict=True):
            try:
                values = self._call(name, answers, given)
            except _Fault as fault:
                raise self._blamed(name, fault, answers, given) from fault.__cause__
            scored = {index: x for index, x in enumerate(values) if x is not None}
            for index, x in scored.items():
                marks.totals[index] = (marks.totals[index] or 0) + weight * x
            if scored and len(self._functions) > 1:
                marks.figures[f"reward/{name}"] = sum(scored.values()) / len(scored)
        return marks

    def _call(
        self, name: str, answers: Sequence[Answer], given: dict[str, Any]
    ) -> list[float | None]:
        function, limit = self._functions[name], self._settings.reward_timeout
        try:
            with _time_limit(limit):
                values = function(**_taken_by(function, _arguments(answers) | given))
                values = _awaited(values, limit) if inspect.isawaitable(values) else values
                values = [x if x is None else float(x) for x in values]
        except _Late:
            raise _Fault(f"took longer than objective.reward_timeout={limit:g} seconds") from None
        except (Exception, SystemExit) as error:
            raise _Fault(f"failed with {type(error).__name__}: {first_line(error)}") from error
        if len(values) != len(answers):
            raise _Fault(f"gave {len(values)} rewards for {len(answers)} completions")
        for index, x in enumerate(values):
            if x is not None and not abs(x) < 1e30:
                raise _Fault(f"gave {x}, where a finite number or None is wanted", index)
        return values

    def _blamed(
        self, name: str, fault: _Fault, answers: Sequence[Answer], given: Any
    ) -> UsageError:
        """Find the prompt on which a function fails, by calling it again for each."""
        index, rest = fault.index, 0
        while index is None and rest < len(answers):
            own = [x for x in answers[rest:] if x.example is answers[rest].example]
            try:
                self._call(name, own, given)
            except _Fault:
                index = rest
            rest += len(own)
        example = answers[index or 0].example
        which = "the prompt" if index is not None else "a batch that starts with the prompt"
        quoted = as_text(example.prompt)[:_QUOTED]
        return UsageError(
            f"the reward {name} {fault.what}, on {which} {quoted!r} ({example.where}). Mend it, "
            "and resume the run."
        )


def _imported(name: str) -> Callable[..., Any]:
    module, _, own = name.rpartition(".")
    if not module:
        raise UsageError(
            f"the reward {name} names no module. If it is in mine.py, write mine.{name}."
        )
    try:
        load_plugins([module])
    except UsageError as error:
        raise UsageError(
            f"the reward {name}: {str(error).replace('plugin', 'module', 1)}"
        ) from error
    if not callable(function := getattr(sys.modules[module], own, None)):
        raise UsageError(f"the reward {name}: {module} has no function {own}. Check its name.")
    return function


def _arguments(answers: Sequence[Answer]) -> dict[str, list[Any]]:
    """Return a list for each field. They are copies, so no function can change the data."""
    examples = [x.example for x in answers]
    names = dict.fromkeys(name for x in examples for name in x.fields)
    found = {str(name): [x.fields.get(name) for x in examples] for name in names}
    found["prompts"] = [x.prompt for x in examples]
    found["completion_ids"] = [x.ids for x in answers]
    found["completions"] = [
        x.text if isinstance(x.example.prompt, str) else [{"role": "assistant", "content": x.text}]
        for x in answers
    ]
    return copy.deepcopy(found)


def _taken_by(function: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    own = inspect.signature(function).parameters
    if any(x.kind is x.VAR_KEYWORD for x in own.values()):
        return arguments
    return {name: x for name, x in arguments.items() if name in own}


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One loop for all calls, since a client that a function keeps is bound to it."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="rewards", daemon=True).start()
    return loop


def _awaited(coroutine: Any, limit: float) -> Any:
    future = asyncio.run_coroutine_threadsafe(coroutine, _event_loop())
    try:
        return future.result(limit + 1)
    finally:
        future.cancel()


@contextlib.contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """Raise `_Late` in the main thread after so long. Functions may use SIGALRM themselves.

    A thread wakes a call that waits. The kernel's timer reaches one that holds the interpreter.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    deadline = time.monotonic() + seconds

    def check(*_: Any) -> None:
        if time.monotonic() >= deadline:
            raise _Late

    before = signal.signal(signal.SIGPROF, check)
    timer = threading.Timer(seconds, signal.pthread_kill, (threading.get_ident(), signal.SIGPROF))
    try:
        signal.setitimer(signal.ITIMER_PROF, seconds, 1)
        timer.start()
        yield
    finally:
        deadline = math.inf
        signal.setitimer(signal.ITIMER_PROF, 0)
        timer.cancel()
        timer.join()
        signal.signal(signal.SIGPROF, before)
