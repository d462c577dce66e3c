"""Tells an optimizer each weight's role. Optax hands it only the weights' names and values."""

import contextlib
import contextvars
from collections.abc import Iterator, Mapping
from typing import Any

from fp8train.models.stored import Parameter, ParameterRole

_described: contextvars.ContextVar[Mapping[str, Parameter]] = contextvars.ContextVar("parameters")


@contextlib.contextmanager
def describing(parameters: Mapping[str, Parameter]) -> Iterator[None]:
    """Have `role_of` answer for these weights."""
    token = _described.set(parameters)
    try:
        yield
    finally:
        _described.reset(token)


def role_of(name: str) -> ParameterRole | None:
    """Return the role that a weight declares. Outside a run, no model does, so its name decides."""
    if parameters := _described.get(None):
        return parameters[name].role
    return (
        "gain" if name.endswith("norm.weight") else "bias" if name.endswith(".bias") else "matrix"
    )


def decay_mask(weights: Mapping[str, Any]) -> dict[str, bool]:
    """Return Optax's `mask` for weight decay: True for all weights but biases and gains.

    >>> decay_mask({"embedding": 0, "final_norm.weight": 0})
    {'embedding': True, 'final_norm.weight': False}
    """
    return {name: role_of(name) not in ("gain", "bias") for name in weights}
