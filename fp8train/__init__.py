"""Train language models in FP8 with JAX. The names exported here are the whole Python API."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fp8train.precision.linear import Linear
    from fp8train.precision.recipes.delayed import DelayedScaling
    from fp8train.precision.recipes.wide import Wide
    from fp8train.precision.scales import update_scales, value_and_grad

__all__ = ["DelayedScaling", "Linear", "Wide", "update_scales", "value_and_grad"]

# Loaded on first use, so that `--help`, `prepare` and a mistyped key do not wait for JAX.
_HOMES = {
    "DelayedScaling": "precision.recipes.delayed",
    "Linear": "precision.linear",
    "Wide": "precision.recipes.wide",
    "update_scales": "precision.scales",
    "value_and_grad": "precision.scales",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
