"""`Stack`: a model's layers, which may be of several kinds.

Each array is stacked over the layers that have it. A *cycle* is one layer, or a pattern of a few,
that is repeated, and it is one loop. A *run* is the layers at one place of a cycle's pattern.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from fp8train.kernels.attention import ATTENDED
from fp8train.kernels.attention_forms import attends
from fp8train.models.stored import Arrays
from fp8train.models.template import Template
from fp8train.precision.frozen import FrozenWeight
from fp8train.precision.linear import PROJECTED
from fp8train.precision.matmul import MULTIPLIED
from fp8train.precision.sites import spans
from fp8train.precision.weight import Quantized, TrainedWeight

_SAVED_DOTS = jax.checkpoint_policies.save_from_both_policies(
    jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
    jax.checkpoint_policies.save_only_these_names(MULTIPLIED),
)
# A frozen projection may be the sum of several dots, and only that sum is worth saving.
_SAVED_FROZEN_DOTS = jax.checkpoint_policies.save_only_these_names(PROJECTED)
_SAVED_ATTENTION = jax.checkpoint_policies.save_from_both_policies(
    attends, jax.checkpoint_policies.save_only_these_names(ATTENDED)
)

_LONGEST_PATTERN = 16

QuantizedKernels = Mapping[str, Quantized]
"""Kernels that are quantized already, by name."""


class Stack:
    """The template of each layer. Layers of one kind share theirs."""

    def __init__(self, templates: Sequence[Template]) -> None:
        self.templates, self.cycles = templates, list(cycles_of(templates))
        self.runs = [run for cycle in self.cycles for run in cycle]
        self.layers_of: dict[str, list[int]] = {}  # for each array, the layers that have it
        for layer, template in enumerate(templates):
            for name in template.variables:
                self.layers_of.setdefault(name, []).append(layer)

    def init(self, keys: jax.Array) -> Arrays:
        """Create the stacked arrays, given a key for each layer."""
        groups: dict[tuple[str, ...], list[int]] = {}  # Kinds with the same arrays start alike.
        for layer, template in enumerate(self.templates):
            groups.setdefault(tuple(template.variables), []).append(layer)
        made = [
            (own, jax.vmap(self.templates[own[0]].init)(keys[np.array(own)]))
            for own in groups.values()
        ]

        def joined(name: str) -> Any:
            layers, parts = zip(*((own, x[name]) for own, x in made if name in x), strict=True)
            if len(parts) == 1:
                return parts[0]
            order = np.argsort(np.concatenate(layers))
            return jax.tree.map(lambda *some: jnp.concatenate(some)[order], *parts)

        return {name: joined(name) for name in self.layers_of}

    def cut(self, arrays: Mapping[str, Any]) -> list[dict[str, Any]]:
        """Split the stacked ones among `arrays` into those of each run."""
        pairs = zip(self.cycles, self._by_cycle(arrays), strict=True)
        return [self._picked(own, cycle, run, axis=1) for cycle, own in pairs for run in cycle]

    def scan(
        self,
        apply: Callable[..., tuple[jax.Array, Any, dict[str, Any]]],
        x: jax.Array,
        by_layer: Any,
        arrays: Mapping[str, Any],
        quantized: Sequence[QuantizedKernels],
        *,
        remat: str = "none",
        unroll: bool = False,
        in_order: bool = False,
    ) -> tuple[jax.Array, Any]:
        """Run `apply(module, x, own, lent)` for each layer. Returns the last `x`, and any results.

        `own` is the layer's entry in the pytree `by_layer`. `apply` returns the next `x`, a result
        or None, and what later runs also get in `lent`. `quantized` has an entry for each run.
        `_scan_in_order` explains `in_order`.
        """
        # Frozen values are not scanned: each pass reads its layer from the whole stack.
        frozen = {n: w for n in self.layers_of if isinstance(w := arrays[n], FrozenWeight)}
        scanned = {**arrays, **{n: replace(w, values=None) for n, w in frozen.items()}}
        dots = _SAVED_FROZEN_DOTS if frozen else _SAVED_DOTS
        policy = {"dots": dots, "attention": _SAVED_ATTENTION}.get(remat)
        results, lent, ready = [], dict[str, Any](), iter(quantized)
        for cycle, own in zip(self.cycles, self._by_cycle(scanned), strict=True):
            layers = [self._layer(apply, cycle, run, frozen, lent) for run in cycle]
            if remat != "none":
                # With no loop between the passes, XLA would merge the repeated work. Within a
                # pattern, it would repeat several layers at once.
                apart = unroll or len(cycle[0]) == 1 or len(cycle) > 1
                layers = [jax.checkpoint(f, policy=policy, prevent_cse=apart) for f in layers]
            kinds = (self.templates[run.start].variables.items() for run in cycle)
            names = dict.fromkeys(n for some in kinds for n, v in some if type(v) is nnx.Param)
            trained = {name: own.pop(name) for name in names}
            entries = [jax.tree.map(itemgetter(_as_slice(run)), by_layer) for run in cycle]
            repeats = jnp.arange(len(cycle[0])) if frozen else None
            others = own, [(next(ready), entry, repeats) for entry in entries]
            pattern = functools.partial(_in_turn, layers)
            if in_order:
                x, (result, new) = _scan_in_order(pattern, x, trained, others)
            else:
                x, (result, new) = jax.lax.scan(pattern, x, (trained, others), unroll=unroll)
            results += [jax.tree.map(_interleaved, *result)] if result else []
            lent = lent | jax.tree.map(lambda stacked: stacked[-1], new)
        return x, jax.tree.map(lambda *some: jnp.concatenate(some), *results or [None])

    def _having(self, name: str, cycle: Sequence[range]) -> list[range]:
        return [run for run in cycle if run.start in self.layers_of[name]]

    def _by_cycle(self, arrays: Mapping[str, Any]) -> list[dict[str, Any]]:
        """Split stacked arrays into each cycle's. One that several runs have gets a second axis."""
        found: list[dict[str, Any]] = [{} for _ in self.cycles]
        for name in sorted(arrays.keys() & self.layers_of.keys()):
            having = (self._having(name, cycle) for cycle in self.cycles)
            own = {n: (len(runs[0]), len(runs)) for n, runs in enumerate(having) if runs}
            leaves, tree = jax.tree.flatten(arrays[name])
            # The gradient of a split is one concatenation. Each slice's would be a whole array.
            sizes = [repeats * runs for repeats, runs in own.values()]
            parts = [jax.lax.split(x, sizes) if len(own) > 1 else [x] for x in leaves]
            for index, (n, shape) in enumerate(own.items()):
                some = [part[index] for part in parts]
                some = [x.reshape(shape + x.shape[1:]) for x in some] if shape[1] > 1 else some
                found[n][name] = jax.tree.unflatten(tree, some)
        return found

    def _picked(
        self, arrays: Mapping[str, Any], cycle: Sequence[range], run: range, axis: int
    ) -> dict[str, Any]:
        """Return one run's arrays among those of its cycle, which have their runs on `axis`."""
        found = {}
        for name, x in arrays.items():
            if run in (runs := self._having(name, cycle)):
                how = {"index": runs.index(run), "axis": axis, "keepdims": False}
                pick = functools.partial(jax.lax.index_in_dim, **how)  # type: ignore[arg-type]
                found[name] = jax.tree.map(pick, x) if len(runs) > 1 else x
        return found

    def _layer(
        self, apply: Any, cycle: Sequence[range], run: range, frozen: Mapping[str, Any], lent: Any
    ) -> Any:
        """Make the function that runs one of a run's layers.

        It picks its own arrays: picked before `remat`, copies would be saved for the backward pass.
        """

        def layer(x: jax.Array, trained: Any, others: Any, own: Any) -> Any:
            trained, others = (self._picked(some, cycle, run, 0) for some in (trained, others))
            ready, entry, repeat = own
            arrays = with_quantized(trained, ready) | others
            for name in sorted(frozen.keys() & others.keys()):
                first, step = self.layers_of[name].index(run.start), len(self._having(name, cycle))
                index = first + step * repeat if first or step > 1 else repeat
                arrays[name] = replace(others[name], values=frozen[name].values, layer=index)
            return apply(self.templates[run.start](arrays), x, entry, lent)

        return layer


def cycles_of(kinds: Sequence[object]) -> Iterator[list[range]]:
    """Yield the runs of each cycle. A pattern is taken where it leaves fewer layers to compile."""
    start = 0
    while rest := list(kinds[start:]):
        saving, period, size = 0, 1, len(spans(rest)[0])
        for length in range(2, _LONGEST_PATTERN + 1):
            ends = (n for n in range(length, len(rest)) if rest[n] != rest[n - length])
            covered = next(ends, len(rest)) // length * length
            if (saved := len(spans(rest[:covered])) - length) > saving:
                saving, period, size = saved, length, covered
        yield [range(start + place, start + size, period) for place in range(period)]
        start += size


def _as_slice(run: range) -> slice:
    return slice(run.start, run.stop, run.step)


def _in_turn(layers: Sequence[Any], x: jax.Array, scanned: Any) -> tuple[jax.Array, Any]:
    """Run a pattern's layers once. Also returns their results, and what they lend."""
    trained, (others, by_run) = scanned
    results, lent = [], dict[str, Any]()
    for layer, own in zip(layers, by_run, strict=True):
        x, result, new = layer(x, trained, others, own)
        results += [] if result is None else [result]
        lent |= new
    return x, (results, lent)


def _interleaved(*by_run: jax.Array) -> jax.Array:
    """Put the results of a cycle's runs in the order of their layers."""
    return jax.lax.collapse(jnp.stack(by_run, 1), 0, 2) if len(by_run) > 1 else by_run[0]


def with_quantized(arrays: Mapping[str, Any], quantized: QuantizedKernels) -> dict[str, Any]:
    """Return `arrays`, with each of these kernels beside its quantized form."""
    return {**arrays, **{name: TrainedWeight(arrays[name], x) for name, x in quantized.items()}}


def _scan_in_order(layer: Callable[..., Any], x: jax.Array, weights: Any, others: Any) -> Any:
    """Scan unrolled, and finish each layer's weight gradients while the next one goes backward.

    Left alone, XLA puts all those GEMMs last, beside the gradients' sums. That is the fastest where
    their operands are kept anyway. Under tensor parallelism they would wait, gathered and whole.
    """

    def tied(carry: Any, own: Any) -> Any:
        x, baton, mine = _tie(*carry, own[0])
        x, result = layer(x, (mine, own[1]))
        return (x, baton), result

    baton = jax.tree.map(lambda stack: jnp.zeros(stack.shape[1:], stack.dtype), weights)
    (x, _), results = jax.lax.scan(tied, (x, baton), (weights, others), unroll=True)
    return x, results


@jax.custom_vjp
def _tie(x: jax.Array, baton: Any, weights: Any) -> Any:
    """Return the arguments. The unused baton's gradient carries the weights' to the next layer."""
    return x, baton, weights


def _backward(_: None, gradients: Any) -> Any:
    dx, handed, own = gradients
    return jax.lax.optimization_barrier((dx, handed))[0], own, own


_tie.defvjp(lambda *arguments: (arguments, None), _backward)
