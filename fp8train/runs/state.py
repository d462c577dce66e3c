"""The state of a run as plain arrays, and the names under which a checkpoint stores them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fp8train.config.schema import Config
from fp8train.models.base import base_shapes
from fp8train.models.skeleton import Skeleton
from fp8train.models.stored import Arrays, Parameter, sharded
from fp8train.optim.compact_state import GROUP, CompactState, axis_between
from fp8train.optim.optimizer import ModelInfo, Updater
from fp8train.parallel.host_array import on_host
from fp8train.parallel.layout import Layout
from fp8train.parallel.placement import HOST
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
    base: Arrays = {}  # noqa: RUF012 (the frozen weights, which no checkpoint holds)

    @property
    def model_arrays(self) -> dict[str, Any]:
        """The weights that train, and those that do not."""
        return self.weights | self.base


class StateSpec:
    """Describes a model's state under an updater: its shapes, its shardings and its start."""

    def __init__(
        self, config: Config, layout: Layout, skeleton: Skeleton, updater: type[Updater]
    ) -> None:
        self.config, self.layout, self.skeleton = config, layout, skeleton
        self.recipe = recipe = skeleton.blueprint.recipe
        weights = {
            name: sharded(layout, jax.ShapeDtypeStruct(x.shape, "f4"), x.axes)
            for name, x in skeleton.parameters.items()
        }
        dtype = "float32" if recipe.name == "float32" else "bfloat16"
        model = ModelInfo(skeleton.parameters, dtype, skeleton.backend.lowering)
        self.updater = updater(config.optimizer, recipe, model, weights)

        def placed(slot: Slot, held: Any) -> Any:
            def place(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
                sharding = layout.sharding(slot.parameter.axes if x.ndim else (), x.shape)
                sharding = sharding.with_memory_kind(HOST) if on_host(held) else sharding
                return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

            return jax.tree.map(place, held)

        # What is shaped like a weight is sharded like it.
        state = jax.eval_shape(self.new_state, skeleton.weight_shapes)
        arrays = [placed(*each) for each in slots(state, skeleton.parameters).items()]
        self.state_shapes = from_slots(state, arrays)._replace(base=base_shapes(skeleton, layout))

    def new_state(self, weights: Any = None) -> TrainState:
        """Create the state before step 1, around `weights` or the seed's, and without any base."""
        if weights is None:
            weights = self.skeleton.init(jax.random.key(self.config.seed))
        counters = Counters(*jnp.zeros(len(Counters._fields), jnp.int32))
        held = self.updater.init(as_array(weights, jnp.float32))
        return TrainState(*held, self.skeleton.first_scales(), counters)


class Slot(NamedTuple):
    """One array of a state, such as a weight or a moment of one."""

    item: str  # the field of `TrainState`
    name: str  # its dotted path there
    parameter: Parameter
    narrow: bool = False  # whether a checkpoint holds it as it is, and not in float32

    @property
    def scale_name(self) -> str:
        """Its scale's name in the item "scales", if the recipe holds it as a `ScaledArray`."""
        return f"weights.{self.name}" if self.item == "weights" else self.name

    def stored(self, x: Any) -> Arrays:
        """Split the array `x` into its stored parts, by name."""
        return self.parameter.split(x if self.narrow else _storable(x))


def slots(state: TrainState, parameters: Mapping[str, Parameter]) -> dict[Slot, Any]:
    """Return each array of `state` but the base.

    One under a weight's name, and of its shape, is stored like that weight.
    """
    found, compact = {}, isinstance(state.optimizer, CompactState)
    for (field, *path), x in jax.tree.leaves_with_path(state._replace(base={}), is_leaf=_is_one):
        keys = [jax.tree_util.keystr((entry,), simple=True) for entry in path]
        name, shape = ".".join(keys), x.shape + (2,) * _is_key(x)
        parameter = Parameter.of("", shape).renamed(name, "")
        for weight in (key for key in keys if key in parameters):
            like = parameters[weight]
            if compact and keys[-1] == "bounds":
                like = like.coarser(axis_between(shape, like.shape), GROUP)
            if like.shape == shape:
                parameter = like.renamed(*name.rsplit(weight, 1))
        found[Slot(field.name, name, parameter, compact)] = x
    return found


def from_slots(like: TrainState, arrays: list[Any]) -> TrainState:
    """Return the state that has these arrays, which come in the order of `slots`."""
    return jax.tree.unflatten(jax.tree.structure(like._replace(base={}), is_leaf=_is_one), arrays)


def is_calibrated(state: TrainState) -> bool:
    """Return whether every scale is set. Waits for the devices."""
    scales = [x for name, x in state.scales.items() if name.endswith(".scale")]
    return all(x.all() for x in jax.device_get(scales))


def restored(x: jax.Array, like: Any) -> jax.Array:
    """Convert a stored array to the type that the state has for it."""
    return jax.random.wrap_key_data(x) if _is_key(like) else x.astype(like.dtype)


def _storable(x: Any) -> jax.Array:
    """Convert floats to float32, however they are held, and keys and booleans to integers."""
    if _is_key(x):
        return jax.random.key_data(x)
    if jnp.issubdtype(x.dtype, jnp.floating):
        return as_array(x, "float32").astype("float32")
    return x.astype("uint8") if x.dtype == bool else x


def _is_one(x: Any) -> bool:
    """Return whether `x` is a pytree of several arrays that stands for one."""
    return is_scaled(x) or on_host(x)


def _is_key(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
