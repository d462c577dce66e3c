"""`Skeleton`: a model's description, read from its modules, and the way back into them."""

import abc
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from fp8train.models.stack import QuantizedKernels, Stack, with_quantized
from fp8train.models.stored import STACK, Arrays, Parameter, Part
from fp8train.models.template import Template
from fp8train.precision.backend import Backend
from fp8train.precision.frozen import Frozen
from fp8train.precision.linear import Probe, Scales
from fp8train.precision.recipe import Recipe
from fp8train.precision.scales import Observations
from fp8train.precision.sites import Site
from fp8train.precision.weight import TrainedWeight


class Blueprint(abc.ABC):
    """All that decides a model but the backend. It makes the templates, and the model from them."""

    recipe: Recipe

    @abc.abstractmethod
    def templates(self, backend: Backend) -> tuple[Template, Stack]:
        """Return the template of what lies outside the stack of layers, and that stack."""

    def init(self, outer: Template, stack: Stack, key: jax.Array) -> Arrays:
        """Create a new model's arrays. A model that has a stack must add its layers'."""
        return outer.init(key)

    def model(self, outer: Any, stack: Stack, arrays: Any, quantized: Any, training: bool) -> Any:
        """Join the outer module and the layers' arrays into what an objective calls."""
        return outer

    def after_update(self, before: Arrays, after: Arrays, terms: Arrays, finite: Any) -> Arrays:
        """Return the weights `after` a step, with those that follow a rule of the model's own."""
        return after


class Skeleton:
    """A model without its arrays. Training, decoding, checkpoints, export and `plan` read it."""

    def __init__(self, blueprint: Blueprint, backend: Backend) -> None:
        self.blueprint, self.backend = blueprint, backend
        self._by_pass: dict[Backend, tuple[Template, Stack]] = {}
        self.outer, self.stack = self._templates(probing=backend.probing)
        self._owners = dict.fromkeys(self.outer.variables, self.outer)
        self._owners |= {n: self.stack.templates[x[0]] for n, x in self.stack.layers_of.items()}
        self.weight_shapes, self.frozen_shapes = self._shapes(nnx.Param), self._shapes(Frozen)
        self.scale_shapes = self._shapes(Scales)
        self.probe_shapes = {n.removesuffix(".probe"): x for n, x in self._shapes(Probe).items()}
        self.parameters = self._described(self.weight_shapes)
        self.frozen = self._described(self.frozen_shapes)
        every = self.parameters | self.frozen
        self.parts = {part.name: part for x in every.values() for part in x.parts}
        self.whole_of = {part.name: name for name, x in every.items() for part in x.parts}
        self.sites = self._sites()  # under the path of each `Linear`

    @property
    def trained_parts(self) -> list[Part]:
        return [part for parameter in self.parameters.values() for part in parameter.parts]

    def init(self, key: jax.Array) -> Arrays:
        """Create a new model's trained weights."""
        arrays = self.blueprint.init(self.outer, self.stack, key)
        return {name: arrays[name] for name in self.weight_shapes}

    def split(self, weights: Arrays) -> Arrays:
        """Split the weights into their stored parts."""
        parts = (self.parameters[name].split(x) for name, x in weights.items())
        return {name: x for some in parts for name, x in some.items()}

    def join(self, stored: Arrays) -> Arrays:
        """Join stored parts into the weights."""
        return {name: parameter.join(stored) for name, parameter in self.parameters.items()}

    def first_scales(self) -> Arrays:
        """Return the recipes' state as it is before the first step."""
        found = {}
        for path, site in self.sites.items():
            recipes = (self.blueprint.recipe, *site.recipes)
            blanks = next(filter(None, (recipe.init() for recipe in recipes)), {})
            for key, x in blanks.items():
                name = f"{path}.scales.{key}"
                found[name] = jnp.broadcast_to(x, self.scale_shapes[name].shape)
        return found

    def updated_scales(self, scales: Arrays, observations: Observations) -> Arrays:
        """Return the next step's scales, given the sum of this step's observations."""
        new = dict(scales)
        for path, seen in observations.items():
            own = self.sites[path].updated(scales_at(path, scales), seen)
            new |= {f"{path}.scales.{key}": x for key, x in own.items()}
        return new

    def quantized(self, weights: Arrays, scales: Arrays, **how: bool) -> list[QuantizedKernels]:
        """Quantize the kernels that train, once for many passes: the outer ones, and each run's."""
        outer, stack = self._templates(**how)
        arrays = jax.lax.stop_gradient({name: weights[name] for name in self.parameters}) | scales

        def of(template: Template, own: Arrays) -> QuantizedKernels:
            found = {}
            for path, layer in template.linears.items():
                if (name := f"{path}.kernel") in own:
                    matmul, weight = layer.matmul(), TrainedWeight(own[name])
                    weight = weight.astype("float32") if matmul.recipe.wraps_step else weight
                    make = matmul.weight_operand if template is outer else matmul.weight_operands
                    found[name] = make(weight, scales_at(path, own))
            return found

        firsts = (stack.templates[run.start] for run in stack.runs)
        return [of(outer, arrays), *map(of, firsts, stack.cut(arrays))]

    def probes(self) -> Observations:
        """Return the zeros whose gradients are the observations."""
        return {path: jnp.zeros(x.shape, x.dtype) for path, x in self.probe_shapes.items()}

    def assemble(
        self,
        weights: Arrays,
        scales: Arrays,
        probes: Observations | None = None,
        quantized: Sequence[QuantizedKernels] = (),
        *,
        probing: bool = False,
        diagnosing: bool = False,
    ) -> Any:
        """Build the model around these arrays. `weights` holds the frozen ones too.

        Only a pass that trains has `probes`.
        """
        outer, stack = self._templates(probing=probing, diagnosing=diagnosing)
        arrays = weights | scales | {f"{n}.probe": x for n, x in (probes or self.probes()).items()}
        first, *runs = quantized or [{}] * (1 + len(stack.runs))
        module = outer(with_quantized(arrays, first))
        return self.blueprint.model(module, stack, arrays, runs, training=probes is not None)

    def _templates(self, **how: Any) -> tuple[Template, Stack]:
        backend = replace(self.backend, **how)
        if backend not in self._by_pass:
            self._by_pass[backend] = self.blueprint.templates(backend)
        return self._by_pass[backend]

    def _layers(self, name: str) -> tuple[int, ...]:
        """Return the shape of an array's leading axis of layers, which is empty if it has none."""
        return (len(self.stack.layers_of[name]),) if name in self.stack.layers_of else ()

    def _shapes(self, kind: type[nnx.Variable]) -> dict[str, Any]:
        def stacked(name: str, value: Any) -> Any:
            layers = self._layers(name)
            return jax.tree.map(lambda x: jax.ShapeDtypeStruct(layers + x.shape, x.dtype), value)

        found = ((name, owner.variables[name]) for name, owner in sorted(self._owners.items()))
        return {name: stacked(name, x.get_value()) for name, x in found if isinstance(x, kind)}

    def _described(self, shapes: Mapping[str, Any]) -> dict[str, Parameter]:
        return {name: self._owners[name].describe(name, self._layers(name)) for name in shapes}

    def _sites(self) -> dict[str, Site]:
        found = {}
        for path, layer in self.outer.linears.items():  # Such as "dense.2", in a list of layers.
            name, _, number = path.rpartition(".")
            found[path] = Site(name, (int(number),), (layer.matmul(),))
        templates = self.stack.templates
        for path in sorted({path for template in templates for path in template.linears}):
            layers = tuple(self.stack.layers_of[f"{path}.kernel"])
            matmuls = tuple(templates[layer].linears[path].matmul() for layer in layers)
            found[path] = Site(path.removeprefix(STACK), layers, matmuls)
        return found


def scales_at(path: str, scales: Mapping[str, Any]) -> Arrays:
    """Pick the scale state of the `Linear` at `path` from a model's arrays."""
    start = f"{path}.scales."
    return {name.removeprefix(start): x for name, x in scales.items() if name.startswith(start)}
