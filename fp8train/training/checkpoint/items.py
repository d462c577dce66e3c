"""A `TrainState` as the named arrays of a checkpoint, and back."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fp8train.models import portable
from fp8train.training.checkpoint.checksum import checksum
from fp8train.training.state import Arrays, TrainState
from fp8train.training.step import Program

Items = dict[str, Arrays]
"""The items "weights", "optimizer" and, if the recipe has any, "scales"."""

_MOMENTS = ("mu", "nu")


class Packer:
    def __init__(self, program: Program) -> None:
        self._program = program
        self.shapes = jax.tree.map_with_path(
            self._place, jax.eval_shape(_pack, program.state_shapes)
        )
        shardings = jax.tree.map(lambda x: x.sharding, self.shapes)
        self.pack = program.jit(_pack, out_shardings=shardings)
        self._survey = program.jit(_survey, out_shardings=program.layout.replicated)

    def survey(self, items: Items) -> tuple[dict[str, dict[str, Any]], bool]:
        """Each array's shape, type and checksum; and whether all weights are finite."""
        sums, finite = jax.device_get(self._survey(items))

        def record(x: jax.Array, total: np.ndarray) -> dict[str, Any]:
            return {"shape": list(x.shape), "dtype": x.dtype.name, "checksum": int(total)}

        return jax.tree.map(record, items, sums), bool(finite)

    def unpack(self, items: Items) -> TrainState:
        """The state that holds `items`. What they lack is as at the start of a run."""
        program = self._program

        def fill(items: Items) -> TrainState:
            state = program.new_state()._replace(weights=portable.from_portable(items["weights"]))
            if stored := items.get("optimizer"):
                moments = {m: portable.from_portable(_under(f"{m}.", stored)) for m in _MOMENTS}
                optimizer = state.optimizer._replace(count=stored["count"], **moments)
                state = state._replace(optimizer=optimizer)
            return state._replace(scales=items.get("scales", state.scales))

        return program.jit(fill, out_shardings=program.shardings)(items)

    def _place(self, path: tuple[Any, ...], x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        item, name = (entry.key for entry in path)
        weight = name.partition(".")[2] if item == "optimizer" else name
        sharding = self._program.layout.sharding(portable.AXES.get(weight, ()), x.shape)
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)


def _pack(state: TrainState) -> Items:
    optimizer = {"count": state.optimizer.count}
    for moment in _MOMENTS:
        arrays = portable.to_portable(getattr(state.optimizer, moment))
        optimizer |= {f"{moment}.{name}": x for name, x in arrays.items()}
    items = {"weights": portable.to_portable(state.weights), "optimizer": optimizer}
    # Copies: the next step donates the state while these are still being written.
    return jax.tree.map(jnp.copy, items | ({"scales": state.scales} if state.scales else {}))


def _survey(items: Items) -> tuple[Items, jax.Array]:
    finite = jnp.stack([jnp.isfinite(x).all() for x in items["weights"].values()]).all()
    return jax.tree.map(checksum, items), finite


def _under(prefix: str, arrays: Arrays) -> Arrays:
    return {name.removeprefix(prefix): x for name, x in arrays.items() if name.startswith(prefix)}
