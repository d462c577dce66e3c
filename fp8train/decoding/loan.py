"""Makes a decoder's weights from a trainer's arrays, without leaving the devices.

A frozen base whose values the decoder takes as they are is *lent*: each stack is cut into layers,
freed, and put together again afterwards. So it is held once, in the layout that each use needs.
"""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from fp8train.decoding.decoder import Decoder, DecoderWeights, prepared
from fp8train.models.skeleton import scales_at
from fp8train.models.stored import Arrays, sharded
from fp8train.parallel.layout import Axes
from fp8train.precision.frozen import FrozenWeight
from fp8train.precision.matmul import Matmul
from fp8train.precision.operand import Transposed
from fp8train.precision.weight import PreparedWeight


class Loan:
    """Converts the arrays of a training state, which have these shapes, for a `decoder`."""

    def __init__(self, decoder: Decoder, arrays: dict[str, Any], scales: Arrays) -> None:
        self._decoder, self._layout, self._held = decoder, decoder.layout, arrays
        skeleton = decoder.skeleton
        self._layers_of, self._scales = skeleton.stack.layers_of, scales
        self._axes = {n: x.axes for n, x in (skeleton.parameters | skeleton.frozen).items()}
        self._matmuls = {f"{path}.kernel": site.matmuls for path, site in skeleton.sites.items()}
        self._preparing = functools.cache(self._make_preparing)
        self._others = [
            n for n in (*arrays, *scales) if n in self._layers_of.keys() - self._matmuls
        ]

        by_name = {n: [self._preparing(n, x)[1] for x in own] for n, own in self._matmuls.items()}
        self.lent = {name for name, layers in by_name.items() if self._can_lend(name, layers)}
        self._joining = {n: self._make_joining(n) for n in self.lent}
        self.shared: set[str] = set()  # the tables that serve as they are
        self._cut, rest = self._placed(self._small_arrays, self._small(arrays | scales))
        self.shapes = self._assembled(arrays, rest, by_name)

    @contextlib.contextmanager
    def __call__(
        self, weights: Arrays, base: dict[str, Any], scales: Arrays
    ) -> Iterator[DecoderWeights]:
        """Give the decoder's weights. Meanwhile `base` lacks what is lent."""
        arrays: dict[str, Any] = weights | base
        by_name: dict[str, list[PreparedWeight]] = {}
        try:
            for name, matmuls in self._matmuls.items():
                own, held = scales_at(name.removesuffix(".kernel"), scales), arrays[name]
                by_name[name] = [
                    self._preparing(name, x)[0](held, own, n) for n, x in enumerate(matmuls)
                ]
                if name in self.lent:
                    _free(held.values, after=by_name[name])
            yield self._assembled(arrays, self._cut(self._small(arrays | scales)), by_name)
        finally:
            for name in sorted(self.lent & by_name.keys()):
                layers = by_name[name]
                base[name] = replace(base[name], values=self._joining[name](layers))
                _free([x.quantized[0].values for x in layers], after=base[name])

    def _make_preparing(self, name: str, matmul: Matmul) -> tuple[Any, PreparedWeight]:
        """Return the program that prepares one layer of a kernel, and its result's shapes."""

        def prepare(held: Any, scales: Arrays, layer: jax.Array) -> PreparedWeight:
            return prepared(matmul, *jax.tree.map(lambda x: x[layer], (held, scales)))

        scales = scales_at(name.removesuffix(".kernel"), self._scales)
        found = self._layout.jit(prepare).eval_shape(self._held[name], scales, 0)
        operand, axes = found.quantized[0], self._axes[name]
        if isinstance(operand.form, Transposed):
            axes = axes[matmul.contracted :] + axes[: matmul.contracted]
        shapes = jax.tree.map(
            lambda x: sharded(self._layout, x, axes if x is operand.values else ()), found
        )
        return self._layout.jit(prepare, out_shardings=_shardings(shapes)), shapes

    def _can_lend(self, name: str, layers: list[PreparedWeight]) -> bool:
        """Whether the prepared layers hold the stack's very numbers, in its type."""
        if not isinstance(held := self._held[name], FrozenWeight):
            return False
        recipes, form = [x.recipe for x in self._matmuls[name]], held.storage.form
        as_held = all(not x.fp8 if isinstance(form, str) else x == form for x in recipes)
        return as_held and all(x.quantized[0].values.dtype == held.values.dtype for x in layers)

    def _make_joining(self, name: str) -> Any:
        lead = self._matmuls[name][0].contracted

        def values(layer: PreparedWeight) -> jax.Array:
            x, form = layer.quantized[0].values, layer.quantized[0].form
            return (
                jnp.moveaxis(x, range(-lead, 0), range(lead)) if isinstance(form, Transposed) else x
            )

        def join(layers: list[PreparedWeight]) -> jax.Array:
            return jnp.stack(list(map(values, layers)))

        return self._layout.jit(join, out_shardings=self._held[name].values.sharding)

    def _small(self, arrays: Mapping[str, Any]) -> Arrays:
        return {name: x for name, x in arrays.items() if name not in self._matmuls}

    def _small_arrays(self, arrays: Arrays) -> dict[str, Any]:
        """Convert the tables, and cut all other stacks that are no kernels into their layers."""
        decoder, found = self._decoder, dict[str, Any]()
        blueprint = decoder.blueprint
        whole = blueprint.tuning.whole_tables(lambda name, _: arrays[name], blueprint.recipe.dtype)
        for name in decoder.ends.variables:
            found[name] = decoder.as_end(name, whole(name, None))
            held = self._held[name]
            wanted = self._layout.sharding(self._axes[name], held.shape)
            if found[name] is arrays[name] and wanted.is_equivalent_to(held.sharding, held.ndim):
                self.shared.add(name)
                del found[name]
        return found | {name: list(arrays[name]) for name in self._others}

    def _placed(self, function: Any, arrays: Arrays) -> tuple[Any, dict[str, Any]]:
        """Return `function` as a program that shards each result by its name, and their shapes."""

        def place(name: str, own: Any) -> Any:
            axes: Axes = self._axes.get(name, ())
            axes = axes[::-1] if self._decoder.transposes(name) else axes
            return jax.tree.map(lambda x: sharded(self._layout, x, axes), own)

        found = self._layout.jit(function).eval_shape(arrays)
        shapes = {name: place(name, own) for name, own in found.items()}
        return self._layout.jit(function, out_shardings=_shardings(shapes)), shapes

    def _assembled(self, arrays: Any, rest: dict[str, Any], kernels: Any) -> DecoderWeights:
        layers: list[dict[str, Any]] = [{} for _ in self._decoder.kinds]
        for name in (*self._others, *kernels):
            for layer, x in zip(self._layers_of[name], (rest | kernels)[name], strict=True):
                layers[layer][name] = x
        ends = {n: (arrays if n in self.shared else rest)[n] for n in self._decoder.ends.variables}
        return DecoderWeights(ends, layers)


def _shardings(shapes: Any) -> Any:
    return jax.tree.map(lambda x: x.sharding, shapes)


def _free(arrays: Any, after: Any) -> None:
    """Delete arrays once those that are made from them exist. Else the host would run ahead."""
    jax.block_until_ready(after)
    for x in jax.tree.leaves(arrays):
        x.delete()
