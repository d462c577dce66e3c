"""`Quantizer`: each site's weights as an export holds them, quantized or wide."""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fp8train.config.per_layer import read_rules
from fp8train.errors import UsageError, warn
from fp8train.inference.quantizing.formats import FP8, NVFP4, ServingFormat
from fp8train.inference.quantizing.sites import ExportSite, export_sites
from fp8train.inference.source import Source
from fp8train.kernels.lowering import Lowering
from fp8train.models import quantized
from fp8train.models.hub_tensors import HubTensor
from fp8train.models.skeleton import Skeleton, scales_at
from fp8train.models.stored import Arrays, Parameter, Read
from fp8train.models.transformer import TransformerBlueprint, stored_skeleton
from fp8train.numerics.formats import E4M3
from fp8train.parallel.layout import Layout
from fp8train.precision.backend import Backend
from fp8train.precision.matmul import Matmul
from fp8train.precision.operand import Operand
from fp8train.precision.recipe import ScaleState, build_recipe
from fp8train.precision.recipes.nvfp4_forward import NVFP4Forward
from fp8train.precision.weight import TrainedWeight
from fp8train.runs.needs import naming_plugins

InputScales = Mapping[str, np.ndarray]
"""The state of `Served` for each `Linear`, by its path: a number for each layer that has it."""


class Choice(NamedTuple):
    """Which sites an export quantizes, and how. Without `input_scales`, inputs stay wide."""

    narrow: frozenset[ExportSite]
    input_scales: InputScales | None
    report: dict[str, Any]  # the keys that the export's description gains


class RoundedKernel(NamedTuple):
    """One layer of a rounded kernel, by stored part. Only a quantized one has the last three."""

    finite: jax.Array
    restored: Arrays  # in bfloat16
    values: Arrays | None = None  # in E4M3, which also holds those of E2M1
    scales: Arrays | None = None  # one for each value
    overall: jax.Array | None = None  # NVFP4's outer scale, by any expert


class Quantizer:
    """Rounds the projections among a source's `tensors` to a format, a site at a time.

    A run in `nvfp4_forward` goes to NVFP4 under its own recipes, so each weight comes out as its
    forward pass read it. That holds for a site that stays wide, too.
    """

    def __init__(
        self, source: Source, tensors: Sequence[HubTensor], form: ServingFormat, layout: Layout
    ) -> None:
        self.source, self.form, self.layout = source, form, layout
        self._plain = stored_skeleton(source.model)
        self._run = _trained_skeleton(source) if form is NVFP4 else None
        read, self._scales = source.load(layout, self._run is not None)
        self._merged = source.tuning.merged(source.model, read)
        self.sites = export_sites(source.model, tensors)
        self._site_of = {(path, x.index): x for x in self.sites for path in x.tensors}
        self.reasons = {site: why for site in self.sites if (why := self._why_wide(site))}
        self.eligible = frozenset(self.sites).difference(self.reasons)
        self._programs: dict[tuple[Any, ...], Callable[..., RoundedKernel]] = {}

    @property
    def as_trained(self) -> bool:
        """Whether the weights are those of the run's forward pass, whichever sites are wide."""
        return self._run is not None

    def unmeasured(self) -> Choice:
        """Return the choice to make with no data: every site, and any inputs that need none."""
        ones = {path: np.ones(len(x.layers), np.float32) for path, x in self._plain.sites.items()}
        return Choice(self.eligible, None if self.form.calibrated else ones, {})

    def reader(self, narrow: Collection[ExportSite] = ()) -> Read:
        """Return a `Read` of the weights that an export stands for, if it quantizes `narrow`."""
        rounded = functools.lru_cache(1)(self._round)  # A kernel's parts are read in turn.

        def read(name: str, index: int | None) -> Any:
            path = self._plain.whole_of[name].removesuffix(".kernel")
            site = None if index is None else self._site_of.get((path, index))
            if site and (site in narrow or self.as_trained):
                return rounded(site, path, site in narrow).restored[name]
            return self._merged(name, index)

        return read

    def tensors(
        self, site: ExportSite, input_scales: InputScales | None
    ) -> Iterator[tuple[str, dict[str, np.ndarray]]]:
        """Yield each module of a quantized site, with its tensors by the ends of their names."""
        for path, tensors in site.tensors.items():
            kernel = jax.device_get(self._round(site, path, True)._replace(restored={}))
            for tensor in tensors:
                values, scales = (
                    tensor.theirs([own[part.name] for part in tensor.parts])
                    for own in (kernel.values, kernel.scales)
                )
                if self.form is FP8:
                    by_row = scales[:, :1].astype(np.float32)
                    yield tensor.module, {".weight": values, quantized.BLOCK_SCALES: by_row}
                    continue
                outer = kernel.overall if tensor.expert is None else kernel.overall[tensor.expert]
                found = {
                    quantized.PACKED: quantized.to_bytes(values),
                    quantized.BLOCK_SCALES: scales[:, :: self.form.block].astype(E4M3.dtype),
                    quantized.WEIGHT_GLOBAL: np.array([1 / outer], np.float32),
                }
                if input_scales is not None:
                    found[quantized.INPUT_GLOBAL] = input_scales[path][[site.index]]
                yield tensor.module, found

    def _why_wide(self, site: ExportSite) -> str | None:
        """Return why a site cannot be quantized, if it cannot. A surprise gets a notice."""
        if any(tensor.experts for tensor in site.every_tensor):
            why = "this family stores them together, with no scales"
            warn(f"the experts stay in bfloat16: {why}.", once=True)
            return "stacked"
        for width in (x.matrix[1] for x in site.every_tensor if x.matrix[1] % self.form.block):
            why = f"{self.form.block} does not divide the width of its input, {width:,}"
            warn(f"{site.name} stays in bfloat16: {why}.", once=True)
            return "width"
        if self._run:
            recipes = (self._run.sites[path].matmuls[site.index].recipe for path in site.tensors)
            if not all(type(recipe) is NVFP4Forward for recipe in recipes):
                return "trained"
        return None

    def _round(self, site: ExportSite, path: str, narrow: bool) -> RoundedKernel:
        matmul, state = (self._run or self._plain).sites[path].matmuls[site.index], {}
        if not self._run:
            matmul = replace(matmul, recipe=self.form.recipe)
        elif matmul.recipe.init():
            state = {key: x[site.index] for key, x in scales_at(path, self._scales).items()}
        kernel = self._plain.parameters[f"{path}.kernel"]
        if (key := (kernel.of_one_layer, matmul, narrow)) not in self._programs:
            self._programs[key] = self.layout.jit(functools.partial(_rounded, *key))
        stored = {x.name: x.place(self._merged, site.index, self.layout) for x in kernel.parts}
        if not (found := self._programs[key](stored, state)).finite:
            name = site.tensors[path][0].name
            raise UsageError(
                f"{name}, or a weight that is fused with it, is not finite, so it has no scale. "
                "Use another step."
            )
        return found


def _rounded(
    parameter: Parameter, matmul: Matmul, narrow: bool, stored: Arrays, state: ScaleState
) -> RoundedKernel:
    """Round one layer of a kernel by the steps of `Linear.matrix`, and in the same layout."""
    wide = parameter.join({n: x.astype(jnp.float32) for n, x in stored.items()})
    operand = matmul.weight_operand(TrainedWeight(wide), state)[0].over_rows()
    each = jax.vmap if parameter.parts[0].by_expert else lambda function: function
    restored = each(Operand.restored)(operand).astype(jnp.bfloat16)
    found = RoundedKernel(jnp.isfinite(wide).all(), parameter.split(restored))
    if not narrow:
        return found
    scales = each(Operand.each_scale_inv)(operand._replace(overall=None))
    return found._replace(
        values=parameter.split(operand.values.astype(E4M3.dtype)),
        scales=parameter.split(scales.astype(jnp.bfloat16)),  # exactly, in both formats
        overall=operand.overall,
    )


def _trained_skeleton(source: Source) -> Skeleton | None:
    """Describe a run as it was trained, if any of it was in `nvfp4_forward`.

    Adapters add to a rounded base, and that sum is not in NVFP4. So they merge into the wide one.
    """
    section = source.trained_in or {}
    sections = [section, *(own for _, own in read_rules(section.get("per_layer") or []))]
    if source.base or not any(own.get("recipe") == NVFP4.recipe.name for own in sections):
        return None
    with naming_plugins(source.run):
        blueprint = TransformerBlueprint(source.model, build_recipe(section))
    return Skeleton(blueprint, Backend(Lowering.CPU))
