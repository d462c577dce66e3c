"""`Stack`: a model's layers, which may be of several kinds.

Each array is stacked over the layers that have it. Neighbours of one kind make a *run*, which is
scanned by itself.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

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

QuantizedKernels = Mapping[str, Quantized]
"""Kernels that are quantized already, by name."""


class Stack:
    """The template of each layer. Layers of one kind share theirs."""

    def __init__(self, templates: Sequence[Template]) -> None:
        self.templates, self.runs = templates, spans(templates)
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
        found: list[dict[str, Any]] = [{} for _ in self.runs]
        for name in sorted(arrays.keys() & self.layers_of.keys()):
            own = [n for n, run in enumerate(self.runs) if run.start in self.layers_of[name]]
            leaves, tree = jax.tree.flatten(arrays[name])
            # The gradient of a split is one concatenation. Each slice's would be a whole array.
            sizes = [len(self.runs[n]) for n in own]
            parts = [jax.lax.split(x, sizes) if len(own) > 1 else [x] for x in leaves]
            for index, n in enumerate(own):
                found[n][name] = jax.tree.unflatten(tree, [part[index] for part in parts])
        return found

    def scan(
        self,
        apply: Callable[..., tuple[jax.Array, Any, dict[str, Any]]],
        x: jax.Array,
        by_layer: jax.Array | None,
        arrays: Mapping[str, Any],
        quantized: Sequence[QuantizedKernels],
        *,
        remat: str = "none",
        unroll: bool = False,
        in_order: bool = False,
    ) -> tuple[jax.Array, Any]:
        """Run `apply(module, x, own, lent)` for each layer. Returns the last `x`, and any results.

        `own` is the layer's entry in `by_layer`. `apply` returns the next `x`, a result or None,
        and what later runs also get in `lent`. `quantized` has an entry for each run.
        `_scan_in_order` explains `in_order`.
        """
        # Frozen values are not scanned: each pass reads its layer from the whole stack.
        frozen = {n: w for n in self.layers_of if isinstance(w := arrays[n], FrozenWeight)}
        scanned = self.cut({**arrays, **{n: replace(w, values=None) for n, w in frozen.items()}})
        policy = None if remat == "full" else _SAVED_FROZEN_DOTS if frozen else _SAVED_DOTS
        results, lent, sizes = [], dict[str, Any](), list(map(len, self.runs))
        entries = [None] * len(sizes) if by_layer is None else jax.lax.split(by_layer, sizes)
        for run, own, ready, entry in zip(self.runs, scanned, quantized, entries, strict=True):
            template, layer = self.templates[run.start], self._layer(apply, run.start, frozen, lent)
            if remat != "none":
                # With no loop between the passes, XLA would merge the repeated work.
                layer = jax.checkpoint(layer, policy=policy, prevent_cse=unroll or len(run) == 1)
            trained = {n: own.pop(n) for n, v in template.variables.items() if type(v) is nnx.Param}
            others = own, ready, entry, jnp.arange(run.start, run.stop) if frozen else None
            if in_order:
                x, (result, new) = _scan_in_order(layer, x, trained, others)
            else:
                x, (result, new) = jax.lax.scan(layer, x, (trained, others), unroll=unroll)
            results += [] if result is None else [result]
            lent = lent | jax.tree.map(lambda stacked: stacked[-1], new)
        return x, jax.tree.map(lambda *some: jnp.concatenate(some), *results or [None])

    def _layer(self, apply: Any, first: int, frozen: Mapping[str, FrozenWeight], lent: Any) -> Any:
        """Make the body of the scan over the run that starts at the layer `first`."""

        def layer(x: jax.Array, scanned: Any) -> tuple[jax.Array, Any]:
            trained, (others, ready, entry, number) = scanned
            arrays = with_quantized(trained, ready) | others
            for name in sorted(frozen.keys() & others.keys()):
                lacking = first - self.layers_of[name].index(first)  # earlier layers without it
                index = number - lacking if lacking else number
                arrays[name] = replace(others[name], values=frozen[name].values, layer=index)
            x, *rest = apply(self.templates[first](arrays), x, entry, lent)
            return x, rest

        return layer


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
