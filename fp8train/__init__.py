"""Train language models in FP8 with JAX. `exports.py` lists the names that this package has."""

import importlib.util
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fp8train.exports import *  # noqa: F403


def __getattr__(name: str) -> Any:
    """Load the exports on first use, so that `--help`, `prepare` and a typo do not wait for JAX."""
    if name == "__all__" or not (name[:1] == "_" or importlib.util.find_spec(f"fp8train.{name}")):
        found = vars(importlib.import_module("fp8train.exports"))
        public = sorted(key for key in found if key[0] != "_")
        globals().update({key: found[key] for key in public}, __all__=public)
    if name in globals():
        return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*__getattr__("__all__"), *globals()})
