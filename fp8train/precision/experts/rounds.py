"""Both passes of the gated MLPs of one device's experts, on the tokens that have reached it.

A pair's gate multiplies the activation, before the second projection. So a token's result is a
plain sum of its rows, and the gate's gradient needs no result of that projection.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from fp8train.kernels import combine, swiglu
from fp8train.kernels.block_cast import BOTH, Way
from fp8train.numerics.blocks import BLOCK
from fp8train.precision.experts.grouped import (
    GroupedMatmul,
    LocalExperts,
    Looped,
    OnKernels,
    Tiled,
    TileOperands,
    arrived,
)
from fp8train.precision.experts.microscaled import Microscaled
from fp8train.precision.experts.seating import Room, Round, Seating, tile_height
from fp8train.precision.operand import Operand
from fp8train.precision.recipe import Role

LATER_ROUNDS = "later_rounds"
"""The named scope of the loop that only uneven routing enters."""

RECOMPUTED = "rematted_computation"
"""The named scope that `jax.checkpoint` gives to what it runs again, as we do."""

SITES = ("gate_up", "down")


@dataclass(frozen=True)
class ExpertMLP:
    """Everything static about a layer's experts."""

    matmuls: tuple[GroupedMatmul, GroupedMatmul]
    activation: Callable[[Tiled], Tiled]
    count: int
    remat: bool = False  # whether the backward pass makes the first projection's result again

    def room(self, tokens: int, chosen: int, experts: int) -> Room:
        """Size the buffer of a device that has `experts`, for `tokens` that each have `chosen`."""
        height = tile_height(tokens * chosen // self.count)
        some = any(matmul.on_kernels for matmul in self.matmuls)
        return Room.of(tokens, chosen, experts, self.count, BLOCK if some else height)


class Sent(NamedTuple):
    """Tokens as they cross the mesh."""

    tokens: Operand
    lost: jax.Array | float = 0.0  # the share of this device's values that underflowed for that


class ExpertGradients(NamedTuple):
    """One projection's gradients and observations, by expert. Devices and rounds add theirs up."""

    weight: jax.Array | None
    addend: Any
    input_seen: jax.Array | None
    gradient_seen: jax.Array | None


class _Tensor(NamedTuple):
    """A projection's input, or its result's gradient. XLA drops `wide` if no addend reads it."""

    wide: Tiled
    rows: TileOperands
    lost: jax.Array | float = 0.0


class Rounds:
    """Runs one device's experts on the tokens that it has gathered, inside a `shard_map`."""

    def __init__(
        self,
        spec: ExpertMLP,
        shares: list[LocalExperts],
        seating: Seating,
        gates: Float[Array, "tokens chosen"],
    ) -> None:
        self.spec, self.seating, self.gates = spec, seating, gates
        self.first, self.second = map(_form, spec.matmuls, shares)
        self._fused = spec.activation is swiglu.reference  # which alone has kernels

    def forward(self, x: Sent) -> tuple[Float[Array, "tokens width"], Tiled]:
        """Sum these experts' results for each token. Also returns round 0's gate and up halves."""

        def one(seats: Round) -> tuple[jax.Array, Tiled]:
            halves = _projected(self.first, self._inputs(x, seats, ("rows",)), seats, SITES[0])
            y = _projected(self.second, self._activated(halves, seats, ("rows",)), seats, SITES[1])
            return self._combined(y, seats), halves

        y, halves = one(self.seating.round(0))
        return self._with_later_rounds(y, lambda seats: one(seats)[0]), halves

    def backward(
        self, x: Sent, g: Sent, halves: Tiled | None
    ) -> tuple[Any, Any, list[ExpertGradients]]:
        """Return the gradients of the tokens, of the gates and of both projections."""
        found = self._backward(x, g, halves, self.seating.round(0))
        return self._with_later_rounds(found, lambda seats: self._backward(x, g, None, seats))

    def _backward(self, x: Sent, g: Sent, halves: Tiled | None, seats: Round) -> Any:
        inputs = self._inputs(x, seats, BOTH)
        gates = seats.of_pairs(self.gates)[..., None]
        with jax.named_scope(SITES[1]):
            rows = self.second.cast_arrived(g.tokens, Role.GRADIENT, seats, BOTH)
        if halves is None:
            # The first projection's weights arrive first, while the tokens are laid out. The
            # second's arrive while it runs.
            first, rows = self._in_order(inputs.rows, rows)
            with jax.named_scope(RECOMPUTED):
                halves = _projected(self.first, inputs._replace(rows=first), seats, SITES[0])
            halves, rows = self._in_order(halves, rows)
            inputs = inputs._replace(rows=first)
        with jax.named_scope(SITES[1]):
            outer = _Tensor(arrived(g.tokens, seats), rows, g.lost)
        gated = self._activated(halves, seats, ("columns",))
        with jax.named_scope(SITES[1]):
            dgated, of_second = _gradients(self.second, gated, outer, seats)
            activated, pullback = jax.vjp(self.spec.activation, halves)
            dgates = (dgated.astype(jnp.float32) * activated.astype(jnp.float32)).sum(-1)
        with jax.named_scope(SITES[0]):
            (dhalves,) = pullback(_weighed(dgated.astype(halves.dtype), gates))
            by = (swiglu.BACKWARD_CAST, [halves, dgated, gates]) if self._fused else None
            inner = self.first.cast_made(dhalves, by, Role.GRADIENT, seats, BOTH)
            dx, of_first = _gradients(self.first, inputs, _Tensor(dhalves, inner), seats)
            return self._combined(dx, seats), seats.by_pair(dgates), [of_first, of_second]

    @jax.named_scope(SITES[0])
    def _inputs(self, x: Sent, seats: Round, ways: tuple[Way, ...]) -> _Tensor:
        rows = self.first.cast_arrived(x.tokens, Role.INPUT, seats, ways)
        return _Tensor(arrived(x.tokens, seats), rows, x.lost)

    @jax.named_scope(SITES[1])
    def _activated(self, halves: Tiled, seats: Round, ways: tuple[Way, ...]) -> _Tensor:
        gates = seats.of_pairs(self.gates)[..., None]
        wide = _weighed(self.spec.activation(halves), gates)
        by = (swiglu.CAST, [halves, gates]) if self._fused else None
        return _Tensor(wide, self.second.cast_made(wide, by, Role.INPUT, seats, ways))

    def _in_order(self, *arrays: Any) -> Any:
        """Have a GPU make all of these arrays before it starts anything that reads one."""
        on_gpu = self.spec.matmuls[0].backend.kernels.on_gpu
        return jax.lax.optimization_barrier(arrays) if on_gpu else arrays

    def _combined(self, y: Tiled, seats: Round) -> Float[Array, "tokens width"]:
        kernels, rows = self.spec.matmuls[0].backend.kernels, jax.lax.collapse(y, 0, 2)
        if kernels.fused:
            return kernels.run(combine.COMBINE, rows, seats.row)
        return combine.reference(rows, seats.row)

    def _with_later_rounds(self, total: Any, one: Callable[[Round], Any]) -> Any:
        def add(number: jax.Array, total: Any) -> Any:
            return jax.tree.map(jnp.add, total, one(self.seating.round(number)))

        if self.seating.room.rounds == 1:
            return total
        with jax.named_scope(LATER_ROUNDS):
            return jax.lax.fori_loop(1, self.seating.rounds, add, total)


def _form(spec: GroupedMatmul, share: LocalExperts) -> Looped:
    if spec.on_tensor_memory:
        return Microscaled(spec, share)
    return (OnKernels if spec.on_kernels else Looped)(spec, share)


def _weighed(x: Tiled, gates: Tiled) -> Tiled:
    return (x.astype(jnp.float32) * gates).astype(x.dtype)


def _projected(layer: Looped, x: _Tensor, seats: Round, site: str) -> Tiled:
    with jax.named_scope(site):
        y, addend = layer.forward(x.rows, seats), layer.share.addend
        return y + _added(seats, x.wide.astype(y.dtype), addend) if addend else y


def _gradients(
    layer: Looped, x: _Tensor, g: _Tensor, seats: Round
) -> tuple[Tiled, ExpertGradients]:
    """Run a projection's backward pass."""
    dx, addend = layer.input_grad(g.rows, seats), layer.share.addend
    if addend:
        _, pullback = jax.vjp(functools.partial(_added, seats), x.wide.astype(dx.dtype), addend)
        more, addend = pullback(g.wide.astype(dx.dtype))
        dx += more
    weight = None if layer.spec.frozen else layer.weight_grad(x.rows, g.rows, seats)
    seen = (layer.observed(own.rows, own.lost, seats) for own in (x, g))
    return dx, ExpertGradients(weight, addend, *seen)


def _added(seats: Round, x: Tiled, addend: Any) -> Tiled:
    """Apply each tile's own expert's addend. It is small enough for a copy for each tile."""
    by_tile = jax.tree.map(lambda arrays: arrays[seats.expert], addend)
    return jax.vmap(lambda own, tile: own(tile))(by_tile, x)
