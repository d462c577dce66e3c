"""Train language models in FP8 with JAX. `api.py` lists the names that this package exports."""

import importlib.util
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fp8train.api import *  # noqa: F403


def __getattr__(name: str) -> Any:
    """Load the API on first use, so that `--help`, `prepare` and a typo do not wait for JAX."""
    if name == "__all__" or not (
        name.startswith("_") or importlib.util.find_spec(f"{__name__}.{name}")
    ):
        api = {
            key: x
            for key, x in vars(importlib.import_module("fp8train.api")).items()
            if key[0] != "_"
        }
        globals().update(api, __all__=sorted(api))
    if name in globals():
        return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*__getattr__("__all__"), *globals()})
