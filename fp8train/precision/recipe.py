"""What a precision recipe is, and how a config names one."""

import enum
import importlib
import pkgutil
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, Protocol

import jax

from fp8train.config.parse import parse
from fp8train.errors import UsageError, suggest
from fp8train.numerics.observation import Summary
from fp8train.precision import recipes
from fp8train.precision.lowering import Lowering

WideType = Literal["bfloat16", "float32"]

ScaleState = dict[str, jax.Array]
"""One `Linear`'s arrays. Each has a `Role` axis, and before that the axes of stacked layers."""


class Role(enum.IntEnum):
    """The three tensors that meet in a layer's three matmuls."""

    INPUT = 0
    WEIGHT = 1
    GRADIENT = 2  # of the output


class Operand(NamedTuple):
    """A tensor as a matmul takes it: `values * unscale` approximates the original."""

    values: jax.Array
    unscale: jax.Array | None = None


class Recipe(Protocol):
    """A frozen dataclass whose fields are the keys of its YAML file."""

    @property
    def dtype(self) -> WideType:
        """The type of activations, and of the matmuls that stay wide."""

    @property
    def fp8(self) -> bool:
        """Whether the operands are FP8 values."""

    def init(self) -> ScaleState:
        """One layer's state before any tensor is seen. A "scale" of 0 stands for "not set"."""

    def quantize(
        self, x: jax.Array, role: Role, state: ScaleState, *, lowering: Lowering, calibrated: bool
    ) -> tuple[Operand, Summary | None]:
        """`x` as an operand, and its measurement if the recipe has state.

        `calibrated` promises that the scales are set.
        """

    def update(self, state: ScaleState, observations: jax.Array) -> ScaleState:
        """The next step's state, given the sum of this step's observations. Pure."""


def build_recipe(section: Mapping[str, Any]) -> Recipe:
    """The recipe of the config's `precision` section."""
    settings = dict(section)
    name = str(settings.pop("recipe", None))
    known = [module.name for module in pkgutil.iter_modules(recipes.__path__)]
    if name not in known:
        raise UsageError(f"precision.recipe={name} is not known. {suggest(name, known)}")
    module = importlib.import_module(f"{recipes.__name__}.{name}")
    return parse(module.RECIPE, settings, "precision")
