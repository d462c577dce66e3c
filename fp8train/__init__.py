"""Train language models in FP8 with JAX. The names exported here are the whole Python API."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fp8train.kernels.rms_norm import rms_norm
    from fp8train.precision.linear import Linear
    from fp8train.precision.recipes.block import BlockScaling
    from fp8train.precision.recipes.current import CurrentScaling
    from fp8train.precision.recipes.delayed import DelayedScaling
    from fp8train.precision.recipes.mx import MXFP8
    from fp8train.precision.recipes.wide import Wide
    from fp8train.precision.scales import update_scales, value_and_grad
    from fp8train.roofline.api import (
        on_chip,
        register_roofline_rule,
        roofline,
        roofline_and_grad,
    )
    from fp8train.roofline.cost import Cost
    from fp8train.scaled.array import ScaledArray, as_array, as_scaled
    from fp8train.scaled.ops import (
        cast_tree,
        data_and_scale,
        print_stats,
        rescale_backward,
        rescale_forward,
        round_backward,
        round_forward,
    )
    from fp8train.scaled.transform import register_scalify_rule, scalify

__all__ = [
    "MXFP8",
    "BlockScaling",
    "Cost",
    "CurrentScaling",
    "DelayedScaling",
    "Linear",
    "ScaledArray",
    "Wide",
    "as_array",
    "as_scaled",
    "cast_tree",
    "data_and_scale",
    "on_chip",
    "print_stats",
    "register_roofline_rule",
    "register_scalify_rule",
    "rescale_backward",
    "rescale_forward",
    "rms_norm",
    "roofline",
    "roofline_and_grad",
    "round_backward",
    "round_forward",
    "scalify",
    "update_scales",
    "value_and_grad",
]

# Loaded on first use, so that `--help`, `prepare` and a mistyped key do not wait for JAX.
_MODULES = [
    "roofline.api",
    "kernels.rms_norm",
    "precision.linear",
    "precision.recipes.block",
    "precision.recipes.current",
    "precision.recipes.delayed",
    "precision.recipes.mx",
    "precision.recipes.wide",
    "precision.scales",
    "scaled.array",
    "scaled.ops",
    "scaled.transform",
]


def __getattr__(name: str) -> Any:
    if name in __all__:
        for module in _MODULES:
            if found := getattr(importlib.import_module(f"{__name__}.{module}"), name, None):
                return globals().setdefault(name, found)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
