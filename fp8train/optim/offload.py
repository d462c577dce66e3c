"""`optimizer.offload`: the optimizer's state lies in host memory, and visits the device in pieces.

Each piece is an array of its own, and is copied whole: XLA's slices of arguments that lie in host
memory do not compile on every version.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fp8train.models.stored import STACK
from fp8train.optim.optimizer import Weights
from fp8train.parallel.placement import shard_bytes

IN_FLIGHT = 2  # rounds on the device at one time, so that one arrives while another leaves
MOST_PIECES = 16  # of a table

Update = Callable[[Weights, Any, Weights], tuple[Weights, Any]]
"""Given some weights, their optimizer state and their gradients: the next weights and state."""


class Cut(NamedTuple):
    """Into how many pieces a weight is cut, and along which axis."""

    parts: int = 1
    axis: int = 0

    def piece(self, x: jax.Array, index: int) -> jax.Array:
        size = x.shape[self.axis] // self.parts
        return jax.lax.slice_in_dim(x, index * size, (index + 1) * size, axis=self.axis)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Pieces:
    """An array that is shaped like a weight, in pieces."""

    pieces: tuple[Any, ...]
    axis: int = field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        shape = list(self.pieces[0].shape)
        shape[self.axis] *= len(self.pieces)
        return tuple(shape)

    @property
    def dtype(self) -> Any:
        return self.pieces[0].dtype

    def whole_shape(self) -> jax.ShapeDtypeStruct:
        """The shape, type and sharding of the whole array on the devices."""
        own = self.pieces[0].sharding
        sharding = jax.NamedSharding(own.mesh, own.spec)
        return jax.ShapeDtypeStruct(self.shape, self.dtype, sharding=sharding)

    def fetch(self) -> jax.Array:
        """Copy the whole array to the devices."""
        joined = jax.jit(_fetch, out_shardings=self.whole_shape().sharding, static_argnums=1)
        return joined(self.pieces, self.axis)

    def like(self, x: jax.Array) -> "Pieces":
        """`x`, cut and placed as this is."""
        cut = jax.jit(_split, out_shardings=self.whole_shape().sharding, static_argnums=1)
        pieces = cut(x, Cut(len(self.pieces), self.axis))
        return jax.block_until_ready(jax.device_put(pieces, self.pieces[0].sharding))


class Offloading:
    """Cuts the state for these weights, which come with their shardings, and updates it.

    A stack is cut into its layers, and a table along an axis that the mesh leaves whole.
    """

    def __init__(self, weights: Mapping[str, jax.ShapeDtypeStruct]) -> None:
        self._stacked = [n for n, x in weights.items() if n.startswith(STACK) and x.ndim > 2]
        self._cuts = {
            name: Cut(len(x)) if name in self._stacked else _cut_of_table(name, x)
            for name, x in weights.items()
        }

    def rounds(self) -> Iterator[tuple[list[str], int]]:
        """The weights that are updated together, and which piece of them."""
        groups = [[name] for name in self._cuts if name not in self._stacked] + [self._stacked]
        for names in filter(None, groups):
            yield from ((names, index) for index in range(self._cuts[names[0]].parts))

    def pieces(self, arrays: Weights, names: list[str], index: int) -> Weights:
        return {name: self._cuts[name].piece(arrays[name], index) for name in names}

    def to_host(self, state: Any) -> Any:
        """An optimizer's state, with each array that it has for a weight as `Pieces`."""
        cut = for_weights(lambda name, x: _split(x, self._cuts[name]), state, self._cuts)
        return _moved(cut, self._cuts, jax.memory.Space.Host)

    def update(
        self, update: Update, weights: Weights, state: Any, grads: Weights
    ) -> tuple[Weights, Any]:
        """Run `update` on one round's pieces after another's."""
        weights, done = dict(weights), list[Any]()
        for names, index in self.rounds():
            some = for_weights(functools.partial(_pick, index), state, self._cuts, only=names)
            # Left free, XLA would fetch every piece before the forward pass, and keep it.
            waited = done[-IN_FLIGHT] if len(done) >= IN_FLIGHT else None
            slopes = {name: grads[name] for name in names}
            some, slopes, waited = jax.lax.optimization_barrier((some, slopes, waited))
            grads = grads | slopes
            if waited is not None:
                done[-IN_FLIGHT] = waited
            own, slopes = (self.pieces(x, names, index) for x in (weights, grads))
            own, some = update(own, _moved(some, own, jax.memory.Space.Device), slopes)
            for name, x in own.items():
                axis = self._cuts[name].axis
                start = index * x.shape[axis]
                own[name] = jax.lax.dynamic_update_slice_in_dim(weights[name], x, start, axis)
            own, some = jax.lax.optimization_barrier((own, some))
            weights |= own
            done.append(_moved(some, own, jax.memory.Space.Host))
        by_weight = functools.partial(_is_by_weight, weights=self._cuts)
        return weights, jax.tree.map(self._join, state, *done, is_leaf=by_weight)

    def _join(self, before: Any, *rounds: Any) -> Any:
        if not _is_by_weight(before, self._cuts):
            return rounds[-1]  # A count, which every round has advanced alike.

        def one(name: str) -> Any:
            found = [some[name] for some in rounds if name in some]
            return jax.tree.map(lambda *x: Pieces(x, self._cuts[name].axis), *found)

        return {name: one(name) for name in before}


def is_pieces(x: Any) -> bool:
    return isinstance(x, Pieces)


def device_bytes(tree: Any) -> int:
    """What one device holds of a tree, whose `Pieces` lie on the host."""
    return shard_bytes([x for x in jax.tree.leaves(tree, is_leaf=is_pieces) if not is_pieces(x)])


def _cut_of_table(name: str, x: jax.ShapeDtypeStruct) -> Cut:
    local = x.sharding.shard_shape(x.shape) if x.sharding else x.shape
    for axis, size in enumerate(x.shape if x.ndim == 2 and not name.startswith(STACK) else ()):
        if local[axis] == size:
            return Cut(max(n for n in range(1, MOST_PIECES + 1) if size % n == 0), axis)
    return Cut()


def _split(x: jax.Array, cut: Cut) -> Pieces:
    return Pieces(tuple(jnp.split(x, cut.parts, cut.axis)), cut.axis)


def _fetch(pieces: tuple[jax.Array, ...], axis: int) -> jax.Array:
    return jnp.concatenate(jax.device_put(pieces, jax.memory.Space.Device), axis)


def _pick(index: int, name: str, x: Pieces) -> jax.Array:
    return x.pieces[index]


def _moved(state: Any, weights: Mapping[str, Any], space: Any) -> Any:
    return for_weights(lambda name, x: jax.device_put(x, space), state, weights)


def _is_by_weight(node: Any, weights: Mapping[str, Any]) -> bool:
    return isinstance(node, dict) and node.keys() == weights.keys()


def for_weights(
    function: Callable[[str, Any], Any],
    state: Any,
    weights: Mapping[str, Any],
    only: list[str] | None = None,
) -> Any:
    """Map `function` over the arrays that `state` has for each weight, and keep `only` some."""

    def visit(node: Any) -> Any:
        if not _is_by_weight(node, weights):
            return node
        return {
            name: jax.tree.map(functools.partial(function, name), node[name], is_leaf=is_pieces)
            for name in only or weights
        }

    return jax.tree.map(visit, state, is_leaf=lambda node: _is_by_weight(node, weights))
