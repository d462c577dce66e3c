"""A `TrainState` as the named arrays of a checkpoint, and back."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fp8train.models import portable
from fp8train.scaled.array import as_array, as_scaled, is_scaled
from fp8train.sharding.layout import Layout
from fp8train.training.checkpoint.checksum import checksum
from fp8train.training.state import Arrays, TrainState
from fp8train.training.step import Program

Items = dict[str, Arrays]
"""The items "weights" and, where there are any, "optimizer" and "scales"."""

_MOMENTS = ("mu", "nu")


class Survey:
    def __init__(self, layout: Layout) -> None:
        self._measure = layout.jit(_survey, out_shardings=layout.replicated)

    def __call__(self, items: Items) -> tuple[dict[str, dict[str, Any]], bool]:
        """Each array's shape, type and checksum; and whether all weights are finite."""
        sums, finite = jax.device_get(self._measure(items))

        def record(x: jax.Array, total: np.ndarray) -> dict[str, Any]:
            return {"shape": list(x.shape), "dtype": x.dtype.name, "checksum": int(total)}

        return jax.tree.map(record, items, sums), bool(finite)


class Packer:
    def __init__(self, program: Program) -> None:
        self._program = program
        self.shapes = jax.tree.map_with_path(
            self._place, jax.eval_shape(_pack, program.state_shapes)
        )
        shardings = jax.tree.map(lambda x: x.sharding, self.shapes)
        self.pack = program.jit(_pack, out_shardings=shardings)
        self.survey = Survey(program.layout)

    def unpack(self, items: Items) -> TrainState:
        """The state that holds `items`. What they lack is as at the start of a run."""
        program = self._program

        def fill(items: Items) -> TrainState:
            fresh = program.new_state()
            weights, optimizer = (
                portable.from_portable(items["weights"]),
                as_array(fresh.optimizer, "float32"),
            )
            if stored := items.get("optimizer"):
                moments = {m: portable.from_portable(_under(f"{m}.", stored)) for m in _MOMENTS}
                optimizer = optimizer._replace(count=stored["count"], **moments)
            held, scales = program.hold(weights, optimizer), fresh.scales
            if saved := items.get("scales"):
                scales = {name: saved[name] for name in scales}

                def as_saved(path: Any, like: Any, values: jax.Array) -> Any:
                    if not is_scaled(like):
                        return values
                    scale = saved[_scale_name(path)]
                    return as_scaled(values, scale, dtype=like.dtype, scale_dtype=like.scale.dtype)

                held = jax.tree.map_with_path(
                    as_saved, held, (weights, optimizer), is_leaf=is_scaled
                )
            return TrainState(held[0], held[1], scales, fresh.counters)

        return program.jit(fill, out_shardings=program.shardings)(items)

    def _place(self, path: tuple[Any, ...], x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        item, name = (entry.key for entry in path)
        weight = name.partition(".")[2] if item == "optimizer" else name
        sharding = self._program.layout.sharding(
            portable.AXES.get(weight, ()) if x.ndim else (), x.shape
        )
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)


def _pack(state: TrainState) -> Items:
    """Weights and moments are stored as their float32 values, however a recipe holds them."""
    held = (state.weights, state.optimizer)
    weights, optimizer = as_array(held, "float32")
    moments = {"count": optimizer.count} if hasattr(optimizer, "mu") else {}
    for moment in _MOMENTS if moments else ():
        arrays = portable.to_portable(getattr(optimizer, moment))
        moments |= {f"{moment}.{name}": x for name, x in arrays.items()}
    scales = state.scales | {
        _scale_name(path): x.scale.astype("float32")
        for path, x in jax.tree.leaves_with_path(held, is_leaf=is_scaled)
        if is_scaled(x)
    }
    items = {"weights": portable.to_portable(weights), "optimizer": moments, "scales": scales}
    # Copies: the next step donates the state while these are still being written.
    return jax.tree.map(jnp.copy, {name: item for name, item in items.items() if item})


def _scale_name(path: tuple[Any, ...]) -> str:
    """Of a scaled array in (weights, optimizer state), such as "mu.embedding"."""
    *_, owner, name = path
    return f"{getattr(owner, 'name', 'weights')}.{name.key}"


def _survey(items: Items) -> tuple[Items, jax.Array]:
    finite = jnp.stack([jnp.isfinite(x).all() for x in items["weights"].values()]).all()
    return jax.tree.map(checksum, items), finite


def _under(prefix: str, arrays: Arrays) -> Arrays:
    return {name.removeprefix(prefix): x for name, x in arrays.items() if name.startswith(prefix)}
