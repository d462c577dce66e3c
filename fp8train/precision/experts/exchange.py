"""A layer's experts on the mesh, under one custom derivative.

Along the mesh axis "expert", each device holds some of the experts. It gathers the tokens of all,
in FP8 if the recipe is, and sends back the sums of its experts' results. The weights stay, and the
traffic does not depend on the routing. Along the other axes, weights are gathered as any are.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from fp8train.kernels import cast, tiles
from fp8train.kernels.block_cast import BlockCast
from fp8train.numerics.blocks import BLOCK, Tiling
from fp8train.parallel.layout import Axes, constrain
from fp8train.parallel.manual import (
    device_count,
    mesh_axes_of,
    per_shard,
    shard_shape,
    spec_of,
    summed,
)
from fp8train.precision.experts.grouped import GroupedMatmul, LocalExperts
from fp8train.precision.experts.microscaled import laid_out
from fp8train.precision.experts.rounds import SITES, ExpertGradients, ExpertMLP, Rounds, Sent
from fp8train.precision.experts.seating import Seating
from fp8train.precision.fused import Held
from fp8train.precision.linear import Linear
from fp8train.precision.operand import Operand
from fp8train.precision.tiled import quantize_tiles
from fp8train.precision.weight import TrainedWeight

BY_TOKEN: Axes = ("batch", "sequence", None)
TOKENS = "exchange_tokens"
"""The named scope of the collectives that carry tokens to their experts, and results back."""

_WIRE = Tiling(1, 1, BLOCK)
# A shard is quicker to transpose than the whole. Unless it is then flat, XLA would put that off.
_FLAT: Axes = ("experts", "hidden")

Stream = Float[Array, "batch seq width"]


class Routed(NamedTuple):
    """Tokens, with their experts and those experts' gates."""

    x: Stream
    chosen: Int[Array, "batch seq chosen"]  # The number past the last expert stands for none.
    gates: Float[Array, "batch seq chosen"]


class Projection(NamedTuple):
    """What an `ExpertLinear` passes to the experts' MLP."""

    held: Held
    addend: Any = None  # a callable pytree, by expert: its result on the input is added


class ExpertLinear(Linear):
    """A `Linear` that is made under `vmap`, so that its arrays have a leading axis of experts."""

    def matmul(self) -> GroupedMatmul:
        return GroupedMatmul(self.recipe, self.backend, 1, self.axes, **self._of_weight())

    def projection(self) -> Projection:
        """Return its arrays as `expert_mlp` takes them."""
        return Projection(self.held(None))


class _Exchange:
    """Where one call's arrays lie, and how its tokens travel."""

    def __init__(
        self, spec: ExpertMLP, routed: Routed, layers: list[Projection], **how: Any
    ) -> None:
        self.spec, self.routed = spec, routed
        prepared = list(map(functools.partial(_gathered, **how), SITES, spec.matmuls, layers))
        self.shares, self.weights_seen = ([own[at] for own in prepared] for at in (0, 1))
        shape = routed.x.shape
        self.shard, by_token = shard_shape(shape, BY_TOKEN), mesh_axes_of(shape, BY_TOKEN)
        self.across = mesh_axes_of((spec.count,), ("experts",))
        self.others = tuple(axis for axis in by_token if axis not in self.across)
        # A batch that is too small to split along that axis is on all of its devices already.
        self.crossed = tuple(axis for axis in by_token if axis in self.across)
        self.experts = spec.count // device_count(self.across)
        tokens = self.shard[0] * self.shard[1] * device_count(self.crossed)
        self.room = spec.room(tokens, routed.chosen.shape[-1], self.experts)
        everywhere = self.others + self.across
        tiles = (device_count(everywhere) * self.room.tiles, self.room.height)
        self.halves = (*tiles, *self.shares[0].weights.values.shape[2:]), jax.P(everywhere or None)

    def run(self, function: Callable[..., Any], more: list[Any], results: list[Any]) -> Any:
        """Call `function` on each device with its `Rounds`, the tokens and its part of `more`."""
        arrays, tree = jax.tree.flatten(self.shares)

        def local(x: Array, chosen: Array, gates: Array, *rest: Array) -> Any:
            first = lax.axis_index(self.across) * self.experts if self.across else 0
            chosen, gates = (self._to_all(lax.collapse(own, 0, 2)) for own in (chosen, gates))
            seating = Seating.of(chosen - first, self.experts, self.room)
            rounds = Rounds(self.spec, jax.tree.unflatten(tree, rest[len(more) :]), seating, gates)
            return function(rounds, self.send(x, self.spec.matmuls[0]), *rest[: len(more)])

        by_token = [(own, BY_TOKEN) for own in self.routed]
        by_expert = [(own, jax.P(self.across or None)) for own in arrays]
        return per_shard(local, [*by_token, *more, *by_expert], results)

    def send(self, x: Stream, reader: GroupedMatmul) -> Sent:
        """Gather all devices' tokens. In FP8 they have blockwise scales, which suit any expert."""
        x, backend = lax.collapse(x, 0, 2).astype(reader.recipe.dtype), reader.backend
        rounds = reader.narrow and (bool(self.crossed) or reader.recipe.block_scaled)
        if not rounds or backend.diagnosing:  # A diagnosis needs the wide values.
            return Sent(Operand(self._to_all(x)))
        if backend.kernels.fused and tiles.fits(*x.shape):
            found: BlockCast = backend.kernels.run(cast.CAST.in_blocks, x, ways=("rows",))
            ((values, scale_inv),), seen = found.copies, found.summary()
            operand = Operand(values, scale_inv.T, _WIRE)
        else:
            operand, seen = quantize_tiles(x, _WIRE, backend.lowering)
        return Sent(jax.tree.map(self._to_all, operand), seen.underflows.sum() / x.size)

    @jax.named_scope(TOKENS)
    def back(self, y: Float[Array, "tokens n"]) -> Float[Array, "batch seq n"]:
        """Sum all devices' results, and return those of this device's tokens."""
        if self.crossed:
            y = lax.psum_scatter(y, self.crossed, tiled=True)
        elif self.across:
            y = lax.psum(y, self.across)
        return y.reshape(*self.shard[:2], -1)

    @jax.named_scope(TOKENS)
    def _to_all(self, x: jax.Array) -> jax.Array:
        return lax.all_gather(x, self.crossed, tiled=True) if self.crossed else x


def _gathered(
    site: str, spec: GroupedMatmul, layer: Projection, *, forward: bool, after: Array | None
) -> tuple[LocalExperts, Any]:
    """Quantize a projection's weights, and then gather them. Also returns their measurements."""
    (weight, state, _), axes = layer.held, spec.axes.weight
    assert axes

    @jax.named_scope("gather_weight")
    def gathered(x: jax.Array, stored: Axes = axes) -> jax.Array:
        x = constrain(x, stored)
        if after is not None:
            x = lax.optimization_barrier((x, after))[0]
        return constrain(x, ("experts", *[None] * (x.ndim - 1)))

    def gathered_flat(x: jax.Array) -> jax.Array:
        return x if x.ndim == 1 else gathered(lax.collapse(x, 1), _FLAT).reshape(x.shape)

    with jax.named_scope(site):
        operand, seen = spec.weight_operand(weight, state)
        values, turned = operand.values, None
        whole = spec.on_kernels and not any(spec_of(values.shape, axes)[1:])
        if whole and spec.on_tensor_memory and (forward or operand.by_rows):
            turned = jax.tree.map(gathered_flat, laid_out(spec, operand))
        elif whole and forward:
            turned = gathered(lax.collapse(jnp.moveaxis(values, 1, -1), 1), _FLAT)
        return LocalExperts(operand.map(gathered), state, layer.addend, turned), seen


def _forward(
    spec: ExpertMLP, routed: Routed, layers: list[Projection], after: Array | None
) -> tuple[Stream, Any]:
    mesh = _Exchange(spec, routed, layers, forward=True, after=after)

    def local(rounds: Rounds, x: Sent) -> tuple[jax.Array, jax.Array]:
        y, halves = rounds.forward(x)
        return mesh.back(y).astype(routed.x.dtype), halves

    y, halves = mesh.run(local, [], [(routed.x.shape, BY_TOKEN), mesh.halves])
    return y, (routed, layers, None if spec.remat else halves)


def _backward(spec: ExpertMLP, kept: Any, g: Stream) -> tuple[Routed, list[Projection], None]:
    # Behind a barrier, so that XLA gathers again, and does not keep what the forward pass gathered.
    (routed, layers, halves), g = lax.optimization_barrier((kept, g))
    mesh = _Exchange(spec, routed, layers, forward=False, after=None)

    def local(rounds: Rounds, x: Sent, g: jax.Array, halves: Any = None) -> tuple[Any, ...]:
        dx, dgates, found = rounds.backward(x, mesh.send(g, spec.matmuls[1]), halves)
        terms = jax.tree.map(lambda x: x[None], found)
        return mesh.back(dx).astype(g.dtype), mesh.back(dgates), terms

    by_token = [(own.shape, BY_TOKEN) for own in (routed.x, routed.gates)]
    results = [*by_token, ((), jax.P(mesh.others or None, mesh.across or None))]
    saved = [] if halves is None else [(halves, mesh.halves[1])]
    dx, dgates, terms = mesh.run(local, [(g, BY_TOKEN), *saved], results)
    if mesh.crossed and spec.matmuls[0].backend.kernels.on_gpu:
        # The tokens' gradients go back first: all that follows waits for them.
        dx, dgates, terms = lax.optimization_barrier((dx, dgates, terms))
    found = list(map(_summed, SITES, spec.matmuls, terms, mesh.weights_seen))
    return Routed(dx, None, dgates), found, None  # type: ignore[arg-type]


def _summed(
    site: str, spec: GroupedMatmul, terms: ExpertGradients, weights_seen: Any
) -> Projection:
    """Sum the devices' terms into the gradient of a `Projection`."""
    with jax.named_scope(site):
        weight = None
        if terms.weight is not None:
            weight = TrainedWeight(summed(terms.weight, spec.axes.weight).astype(spec.master_dtype))
        addend, *seen = jax.tree.map(lambda x: x.sum(0), terms[1:])
        probe = None
        if weights_seen is not None:
            probe = jnp.stack([seen[0], spec.observed_each(weights_seen), seen[1]], axis=1)
    return Projection(Held(weight, None, probe), addend)  # type: ignore[arg-type]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def expert_mlp(
    spec: ExpertMLP, routed: Routed, layers: list[Projection], after: Array | None
) -> Stream:
    """Return the sum of each token's chosen experts' results, times their gates.

    The weights are not gathered until `after` has been made. Collectives run in the order of their
    starts, so these long ones would else hold up the short ones that come before it.
    """
    return _forward(spec, routed, layers, after)[0]


expert_mlp.defvjp(_forward, _backward)
