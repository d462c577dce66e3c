"""`Candidate`: an export on the devices, before it is written, in which any site can be wide."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from fp8train.inference.quantizing.losses import RowLosses, batches
from fp8train.inference.quantizing.quantizer import InputScales, Quantizer
from fp8train.inference.quantizing.rows import RowSample
from fp8train.inference.quantizing.sites import ExportSite
from fp8train.inference.runner import Runner
from fp8train.models.base import Freezing, filling
from fp8train.models.skeleton import Skeleton
from fp8train.models.stored import Arrays
from fp8train.models.transformer import TransformerBlueprint

Sites = frozenset[ExportSite]


class Candidate:
    """Runs a quantizer's model in bfloat16, as `eval` would run its export.

    One compiled program serves every choice of sites. A change of choice replaces only those
    sites' weights. No sample may have more than `most_rows`.
    """

    def __init__(self, quantizer: Quantizer, most_rows: int) -> None:
        self.quantizer, self._most_rows = quantizer, most_rows
        self.layout, read = quantizer.layout, quantizer.reader()
        plain: Any = {"tuning": Freezing(), "trained_in": None, "input_scales": dict}
        source = replace(quantizer.source, load=lambda *_: (read, {}), **plain)
        self._runner = Runner(replace(source, rounds_inputs=(quantizer.form.name,)))
        self.blueprint = replace(self._runner.blueprint, packed=True)
        skeleton, self._weights, self._blank = self._runner.whole_model(self.blueprint)
        self._backend, self._narrow = skeleton.backend, frozenset[ExportSite]()
        self._filling = functools.cache(functools.partial(filling, skeleton, self.layout))
        self._parameters = skeleton.frozen

        def score(weights: Arrays, scales: Arrays, rows: jax.Array) -> jax.Array:
            return skeleton.assemble(weights, scales, probing=True)(rows).losses()

        self._score = self.layout.jit(score)
        self._scored: dict[tuple[RowSample, Sites, bool], RowLosses] = {}

    def losses(
        self, sample: RowSample, narrow: Sites = frozenset(), scales: InputScales | None = None
    ) -> RowLosses:
        """Score rows with the weights of `narrow` quantized; with `scales`, their inputs too."""
        if (key := (sample, narrow, bool(narrow and scales))) not in self._scored:
            state = {name: np.zeros(x.shape, x.dtype) for name, x in self._blank.items()}
            dtype = self.quantizer.form.name
            for site in narrow:
                for path in site.tensors:
                    own = scales[path][site.index] if scales else 0
                    state[f"{path}.scales.{dtype}"][site.index] = own
            score = functools.partial(self._score, self.weights(narrow), state)
            self._scored[key] = RowLosses.of(score, self.batches(sample), sample)
        return self._scored[key]

    def weights(self, narrow: Sites = frozenset()) -> Arrays:
        """Return the frozen weights with those of `narrow` quantized, by an update in place."""
        read = self.quantizer.reader(narrow)
        for site in () if self.quantizer.as_trained else sorted(narrow ^ self._narrow):
            for name in (f"{path}.kernel" for path in site.tensors):
                parts = self._parameters[name].parts
                stored = {x.name: x.place(read, site.index, self.layout) for x in parts}
                filled = self._filling(name)[0](self._weights[name], stored, site.index)
                self._weights[name] = jax.block_until_ready(filled)
        self._narrow = narrow
        return self._weights

    def batches(self, sample: RowSample) -> Iterator[jax.Array]:
        """Yield the rows in batches on the devices."""
        return batches(self._runner, sample, self._most_rows)

    def skeleton_of(self, blueprint: TransformerBlueprint) -> Skeleton:
        """Describe a variant of `blueprint`, which runs on the same weights."""
        return Skeleton(blueprint, self._backend)
