"""Cuts an offloaded optimizer's state into pieces, which visit the device one round at a time."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax

from fp8train.models.stored import STACK
from fp8train.optim.optimizer import Weights
from fp8train.parallel.host_array import HostArray, on_host

IN_FLIGHT = 2  # rounds on the device at one time, so that one arrives while another leaves
MOST_PIECES = 16  # of a table

Update = Callable[[Weights, Any, Weights], tuple[Weights, Any]]
"""Given some weights, their optimizer state and their gradients: the next weights and state."""


class Division(NamedTuple):
    """Into how many pieces a weight is cut, and along which axis."""

    parts: int = 1
    axis: int = 0

    def piece(self, x: jax.Array, index: int) -> jax.Array:
        size = x.shape[self.axis] // self.parts
        return jax.lax.slice_in_dim(x, index * size, (index + 1) * size, axis=self.axis)


class Offloading:
    """Cuts the state for these weights, which come with their shardings, and updates it.

    A stack is cut into its layers, and a table along an axis that the mesh leaves whole.
    """

    def __init__(self, weights: Mapping[str, jax.ShapeDtypeStruct]) -> None:
        self._stacked = [n for n, x in weights.items() if n.startswith(STACK) and x.ndim > 2]
        self._cuts = {
            name: Division(len(x)) if name in self._stacked else _cut_of_table(name, x)
            for name, x in weights.items()
        }

    def rounds(self) -> Iterator[tuple[list[str], int]]:
        """Yield the weights that are updated together, with the index of their piece."""
        groups = [[name] for name in self._cuts if name not in self._stacked]
        for cut in dict.fromkeys(map(self._cuts.get, self._stacked)):  # stacks of equal depth
            groups.append([name for name in self._stacked if self._cuts[name] == cut])
        for names in groups:
            yield from ((names, index) for index in range(self._cuts[names[0]].parts))

    def pieces(self, arrays: Weights, names: list[str], index: int) -> Weights:
        return {name: self._cuts[name].piece(arrays[name], index) for name in names}

    def to_host(self, state: Any) -> Any:
        """Move each array that the optimizer's state has for a weight to the host, in pieces."""
        cut = for_weights(lambda name, x: HostArray.split(x, *self._cuts[name]), state, self._cuts)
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
            return jax.tree.map(lambda *x: HostArray(x, self._cuts[name].axis), *found)

        return {name: one(name) for name in before}


def _cut_of_table(name: str, x: jax.ShapeDtypeStruct) -> Division:
    local = x.sharding.shard_shape(x.shape) if x.sharding else x.shape
    for axis, size in enumerate(x.shape if x.ndim == 2 and not name.startswith(STACK) else ()):
        if local[axis] == size:
            return Division(max(n for n in range(1, MOST_PIECES + 1) if size % n == 0), axis)
    return Division()


def _pick(index: int, name: str, x: HostArray) -> jax.Array:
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
            name: jax.tree.map(functools.partial(function, name), node[name], is_leaf=on_host)
            for name in only or weights
        }

    return jax.tree.map(visit, state, is_leaf=lambda node: _is_by_weight(node, weights))
