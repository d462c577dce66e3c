"""The state of a run as plain arrays, and the names under which a checkpoint stores them."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from fp8train.config.schema import OptimizerConfig
from fp8train.models.skeleton import Skeleton
from fp8train.models.stored import Arrays, Parameter
from fp8train.optim.offload import is_pieces
from fp8train.parallel.layout import Layout
from fp8train.precision.recipe import Recipe
from fp8train.scaled.array import as_array, is_scaled


class Counters(NamedTuple):
    """How many steps the run has taken."""

    step: jax.Array  # batches consumed
    skipped: jax.Array  # steps that were not finite, and so changed nothing
    skipped_in_a_row: jax.Array


class TrainState(NamedTuple):
    """All that a step reads and writes, but the batch."""

    weights: dict[str, Any]  # arrays, or `ScaledArray`s: whatever the recipe holds
    optimizer: Any
    scales: Arrays
    counters: Counters
    base: Arrays = {}  # noqa: RUF012 (LoRA's frozen weights, which no checkpoint holds)

    @property
    def model_arrays(self) -> dict[str, Any]:
        """The weights that train, and those that do not."""
        return self.weights | self.base


class StateSpec(Protocol):
    """What saving and loading need to know of the program that owns a state."""

    layout: Layout
    skeleton: Skeleton
    recipe: Recipe
    optimizer: OptimizerConfig
    state_shapes: TrainState

    def new_state(self, weights: Any = None) -> TrainState: ...


class Slot(NamedTuple):
    """One array of a state, such as a weight or a moment of one."""

    item: str  # the field of `TrainState`
    name: str  # its dotted path there
    parameter: Parameter

    @property
    def scale_name(self) -> str:
        """Its scale's name in the item "scales", if the recipe holds it as a `ScaledArray`."""
        return f"weights.{self.name}" if self.item == "weights" else self.name

    def stored(self, x: Any) -> Arrays:
        """Its stored parts, by name."""
        return self.parameter.split(_storable(x))


def slots(state: TrainState, parameters: Mapping[str, Parameter]) -> dict[Slot, Any]:
    """Each array of `state` but the base.

    One under a weight's name, and of its shape, is stored like that weight.
    """
    found = {}
    for (field, *path), x in jax.tree.leaves_with_path(state._replace(base={}), is_leaf=_is_one):
        keys = [jax.tree_util.keystr((entry,), simple=True) for entry in path]
        name, shape = ".".join(keys), x.shape + (2,) * _is_key(x)
        parameter = Parameter.of("", shape).renamed(name, "")
        for weight in (k for k in keys if k in parameters and parameters[k].shape == shape):
            parameter = parameters[weight].renamed(*name.rsplit(weight, 1))
        found[Slot(field.name, name, parameter)] = x
    return found


def from_slots(like: TrainState, arrays: list[Any]) -> TrainState:
    """The state that has these arrays, which come in the order of `slots`."""
    return jax.tree.unflatten(jax.tree.structure(like._replace(base={}), is_leaf=_is_one), arrays)


def is_calibrated(state: TrainState) -> bool:
    """Whether every scale is set. Waits for the devices."""
    scales = [x for name, x in state.scales.items() if name.endswith(".scale")]
    return all(x.all() for x in jax.device_get(scales))


def restored(x: jax.Array, like: Any) -> jax.Array:
    """A stored array in the type that the state has for it."""
    return jax.random.wrap_key_data(x) if _is_key(like) else x.astype(like.dtype)


def _storable(x: Any) -> jax.Array:
    """Floats as float32, however a recipe holds them; random keys and booleans as integers."""
    if _is_key(x):
        return jax.random.key_data(x)
    if jnp.issubdtype(x.dtype, jnp.floating):
        return as_array(x, "float32").astype("float32")
    return x.astype("uint8") if x.dtype == bool else x


def _is_one(x: Any) -> bool:
    """Whether several arrays stand for one."""
    return is_scaled(x) or is_pieces(x)


def _is_key(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
