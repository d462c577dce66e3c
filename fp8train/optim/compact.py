"""`optimizer.compact`: the updater that needs about seven bytes a parameter.

A weight is a bfloat16, which the model reads, and eight more bits. Its gradient is a bfloat16, and
each moment takes one byte. The optimizer itself runs in float32, between unpacking and packing.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.experimental.layout import Layout, with_layout_constraint

from fp8train.config.schema import MuonConfig, OptimizerConfig
from fp8train.errors import UsageError
from fp8train.models.stored import Parameter
from fp8train.numerics import compact
from fp8train.numerics.noise import noise_for
from fp8train.optim.compact_state import CODES, CompactState, Moment, group_axis, grouped, spread
from fp8train.optim.optimizer import (
    HeldState,
    Updater,
    Weights,
    apply_gradients,
    clip_factor,
    first_state,
)
from fp8train.optim.optimizers.muon import ORTHOGONALIZED
from fp8train.parallel.layout import Axes
from fp8train.parallel.manual import per_shard


class Compact(Updater):
    """Holds projections and tables in compact form. Gains, biases and routers stay in float32."""

    note = "its state is compact: weights in 24 bits, gradients in 16 and moments in 8"

    @classmethod
    def check(cls, config: OptimizerConfig) -> None:
        if config.name not in ("adamw", "muon", "sgd"):
            raise UsageError(
                f"optimizer.compact knows how large the moments of AdamW and Muon can get, and not "
                f"those of the optimizer {config.name}. Drop optimizer.compact."
            )

    @classmethod
    def weight_dtype(cls, parameter: Parameter) -> str:
        return "float32" if group_axis(parameter) is None else "bfloat16"

    @functools.cached_property
    def _axes(self) -> dict[str, int]:
        """The axis of the groups, for each compact weight."""
        found = {name: group_axis(x) for name, x in self.model.parameters.items()}
        return {name: axis for name, axis in found.items() if axis is not None}

    def init(self, weights: Weights) -> HeldState:
        def blank(field: str, name: str, x: jax.Array) -> Moment:
            like = jax.eval_shape(lambda x: Moment.nearest(x, self._axes[name], CODES[field]), x)
            return optax.tree.zeros_like(like)  # type: ignore[return-value]

        moments = self._map(blank, first_state(self.config, weights, self.model))
        return self._held(weights, moments, dict.fromkeys(self._axes))

    def received(self, grads: Weights) -> Weights:
        """Lay each gradient out as its weight is. XLA would transpose the state to suit it."""

        def in_order(x: jax.Array) -> tuple[jax.Array]:
            ordered = with_layout_constraint(x, Layout(tuple(range(x.ndim))))
            return (jax.lax.optimization_barrier(ordered),)

        def one(x: jax.Array, axes: Axes) -> jax.Array:
            return per_shard(in_order, [(x, axes)], [(x.shape, axes)])[0]

        return grads | {n: one(grads[n], self.model.parameters[n].axes) for n in self._axes}

    def norm(self, grads: Weights) -> jax.Array:
        """Sum the squares by group first, so that the same pass finds each group's largest."""
        squares = {name: jnp.square(x.astype(jnp.float32)) for name, x in grads.items()}
        for name, axis in self._axes.items():
            sums = grouped(squares[name], axis).sum(axis + 1)
            squares[name] = jax.lax.optimization_barrier(sums)  # XLA would join the two sums.
        return jnp.sqrt(optax.tree.sum(squares))

    @jax.named_scope("optimizer")
    def update(
        self, held: HeldState, grads: Weights, finite: Any, *, draw: jax.Array, **step: Any
    ) -> HeldState:
        (weights, state), config = held, self.config
        wide = weights | {name: compact.joined(weights[name], x) for name, x in state.low.items()}
        moments = self._map(lambda field, name, x: x.wide(), state.moments)
        wide, moments = apply_gradients(config, wide, moments, grads, model=self.model, **step)
        # One draw for each element serves its weight and both of its moments.
        noise = {name: noise_for(name, weights[name].shape, draw) for name in self._axes}

        def packed(field: str, name: str, x: jax.Array) -> Moment:
            axis, before = self._axes[name], getattr(state.moments, field)[name].bounds
            largest = grouped(jnp.abs(grads[name].astype(jnp.float32)), axis).max(axis + 1)
            largest *= clip_factor(config, step["grad_norm"])
            bounds = self._advanced(field, name, before.astype(jnp.float32), largest)
            own = noise_for(f"{field}.{name}", bounds.shape, draw)
            bounds = compact.to_bfloat16(bounds, own)
            own = noise[name] >> 8 + compact.CODE_NOISE_BITS * (field == "nu")
            return Moment(compact.encode(x, spread(bounds, x.shape), CODES[field], own), bounds)

        return self._held(wide, self._map(packed, moments), noise)

    def _advanced(self, field: str, name: str, bounds: jax.Array, largest: jax.Array) -> jax.Array:
        """Advance the groups' bounds as the moment advances, given their `largest` gradients.

        Taken from the new moments themselves, the bounds would cost a second pass over them.
        """
        config = self.config
        if field == "nu":
            return config.b2 * bounds + (1 - config.b2) * jnp.square(largest)
        if isinstance(config, MuonConfig) and self.model.parameters[name].role in ORTHOGONALIZED:
            return config.momentum * bounds + largest
        return config.b1 * bounds + (1 - config.b1) * largest

    def _held(self, weights: Weights, moments: Any, noise: dict[str, Any]) -> HeldState:
        """Split the compact ones among float32 `weights`, and put the state together."""
        halves = {name: compact.split(weights[name], own) for name, own in noise.items()}
        high, low = ({name: pair[at] for name, pair in halves.items()} for at in (0, 1))
        return weights | high, CompactState(moments, low)

    def _map(self, function: Callable[[str, str, Any], Any], state: Any) -> Any:
        """Replace each moment `x` of a compact weight with `function(field, name, x)`."""
        for field in (field for field in CODES if hasattr(state, field)):
            own = getattr(state, field)
            found = {n: function(field, n, own[n]) for n in self._axes if own[n] is not None}
            state = state._replace(**{field: own | found})
        return state
