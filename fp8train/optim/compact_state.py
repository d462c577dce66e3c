"""The state of `optimizer.compact`: which weights have it, and how their moments are grouped."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fp8train.models.stored import Parameter
from fp8train.numerics.compact import decode, encode

GROUP = 32
"""How many neighbouring elements of a moment share a scale."""

CODES = {"mu": "int8", "nu": "uint8"}
"""The fields of an Optax state that are held in one byte, with the type of each one's codes."""


class Moment(NamedTuple):
    """One weight's moment, in one byte an element."""

    codes: jax.Array
    bounds: jax.Array  # bfloat16, for each group: about its largest magnitude, or more

    @classmethod
    def nearest(cls, x: jax.Array, axis: int, dtype: Any) -> "Moment":
        """Round a float32 moment, in groups along `axis`."""
        bounds = grouped(jnp.abs(x), axis).max(axis + 1).astype(jnp.bfloat16)
        return cls(encode(x, spread(bounds, x.shape), dtype, None), bounds)

    def wide(self) -> jax.Array:
        """Return the moment in float32."""
        return decode(self.codes, spread(self.bounds, self.codes.shape))


class CompactState(NamedTuple):
    """What the compact updater holds beside the weights."""

    moments: Any  # the optimizer's own state, with a `Moment` in place of each large one
    low: dict[str, jax.Array]  # for each bfloat16 weight, its next eight bits


def group_axis(parameter: Parameter) -> int | None:
    """Return the axis along which a weight's moments are grouped, or None if it stays in float32.

    The model does not decide it by the mesh, so a checkpoint suits any. It avoids "hidden" where it
    can: that axis is split over the most devices, whose shards would cut through groups.
    """
    if parameter.role not in ("matrix", "table", "adapter"):
        return None
    usable = [axis for axis in parameter.plain_axes if parameter.shape[axis] % GROUP == 0]
    first = len(parameter.shape) - len(parameter.axes)
    names = dict(enumerate(parameter.axes, first))
    return max(usable, key=lambda axis: (names.get(axis) != "hidden", axis), default=None)


def grouped(x: jax.Array, axis: int) -> jax.Array:
    """Split `axis` into the groups, and the elements of each."""
    return x.reshape(*x.shape[:axis], -1, GROUP, *x.shape[axis + 1 :])


def axis_between(bounds: tuple[int, ...], shape: tuple[int, ...]) -> int:
    """Return the axis along which an array of `shape` is grouped, given its bounds' shape."""
    return next(axis for axis, size in enumerate(shape) if size != bounds[axis])


def spread(bounds: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Give each element of an array of `shape` the bound of its group."""
    return jnp.repeat(bounds, GROUP, axis_between(bounds.shape, shape))
