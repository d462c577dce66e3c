"""What a precision recipe is, and how a config names one."""

import abc
import enum
import importlib
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

import jax

from fp8train.config.parse import check_fields, parse
from fp8train.errors import UsageError, suggest
from fp8train.numerics.formats import E4M3, E5M2
from fp8train.numerics.observation import Summary
from fp8train.precision import recipes
from fp8train.precision.lowering import Lowering

WideType = Literal["bfloat16", "float16", "float32"]

ScaleState = dict[str, jax.Array]
"""One `Linear`'s arrays. Each has a `Role` axis, and before that the axes of stacked layers."""


class Role(enum.IntEnum):
    """The three tensors that meet in a layer's three matmuls."""

    INPUT = 0
    WEIGHT = 1
    GRADIENT = 2  # of the output


FORMATS = {Role.INPUT: E4M3, Role.WEIGHT: E4M3, Role.GRADIENT: E5M2}


class Operand(NamedTuple):
    """A tensor as a matmul takes it: `values * unscale` approximates the original."""

    values: jax.Array
    unscale: jax.Array | None = None
    transposed: jax.Array | None = None  # `values` again, its two groups of axes swapped


@dataclass(frozen=True, kw_only=True)
class Recipe(abc.ABC):
    """How a model's projections are computed. The fields are the keys of its YAML file."""

    dtype: WideType = "bfloat16"  # of activations, and of the matmuls that stay wide
    fp8: ClassVar[bool] = False  # whether the operands are FP8 values
    observes_each_step: ClassVar[bool] = True  # or only in a pass of its own, at logged steps
    allows_kernels: ClassVar[bool] = True  # False if `wrap` must see every operation

    def __post_init__(self) -> None:
        check_fields(self)

    @abc.abstractmethod
    def quantize(
        self, x: jax.Array, role: Role, state: ScaleState, *, lowering: Lowering, probing: bool
    ) -> tuple[Operand, Summary | None]:
        """`x` as an operand, and its measurement if the recipe takes one.

        `probing` marks a pass that may pay for a look at `x` first: calibration, or statistics.
        """

    def known_scale(self, role: Role, state: ScaleState) -> jax.Array | None:
        """The scale, if it is known before the tensor is: a kernel can then cast as it produces."""
        return None

    def init(self) -> ScaleState:
        """One layer's state before any tensor is seen. A "scale" of 0 stands for "not set"."""
        return {}

    def update(self, state: ScaleState, observations: jax.Array) -> ScaleState:
        """The next step's state, given the sum of this step's observations. Pure."""
        return state

    def wrap(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Transform a function of the weights, such as the whole step."""
        return function

    def hold(self, weights: Any, moments: Any) -> tuple[Any, Any]:
        """Float32 weights and optimizer state, as they are kept between steps. Runs in `wrap`."""
        return weights, moments


def build_recipe(section: Mapping[str, Any]) -> Recipe:
    """The recipe of the config's `precision` section."""
    settings = dict(section)
    name = str(settings.pop("recipe", None))
    known = [module.name for module in pkgutil.iter_modules(recipes.__path__)]
    if name not in known:
        raise UsageError(f"precision.recipe={name} is not known. {suggest(name, known)}")
    module = importlib.import_module(f"{recipes.__name__}.{name}")
    return parse(module.RECIPE, settings, "precision")
