"""A model's description, read from its modules, and the way from plain arrays back into them."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from flax import nnx

from fp8train.models.stored import Arrays, Parameter, Part
from fp8train.precision.backend import Backend
from fp8train.precision.frozen import Frozen
from fp8train.precision.linear import Probe, Scales
from fp8train.precision.scales import dotted, linears


def named(tree: Any, kind: type[nnx.Variable]) -> Arrays:
    """The arrays of one kind in a module or an `nnx.State`, under their dotted paths."""
    found = nnx.to_flat_state(nnx.state(tree, kind))
    return {dotted(path): variable.get_value() for path, variable in found}


class Skeleton:
    """A model without its arrays. Training, decoding, checkpoints, export and `plan` read it."""

    def __init__(self, create: Callable[[Backend], nnx.Module], backend: Backend) -> None:
        self._create, self._backend = create, backend
        self._models: dict[Backend, Any] = {}
        self.model = self._abstract(probing=backend.probing)
        self.linears = linears(self.model)
        # Those that train; and the base, whose `frozen_shapes` also cover its scales.
        self.weight_shapes = named(self.model, nnx.Param)
        self.parameters = self._described(nnx.Param)
        self.frozen_shapes = named(self.model, Frozen)
        self.frozen = {n: x for n, x in self._described(Frozen).items() if ".rounding." not in n}
        every = self.parameters | self.frozen
        self.parts = {part.name: part for x in every.values() for part in x.parts}

    @property
    def trained_parts(self) -> list[Part]:
        return [part for parameter in self.parameters.values() for part in parameter.parts]

    def split(self, weights: Arrays) -> Arrays:
        """The weights as they are stored."""
        parts = (self.parameters[name].split(x) for name, x in weights.items())
        return {name: x for some in parts for name, x in some.items()}

    def join(self, stored: Arrays) -> Arrays:
        """The inverse of `split`."""
        return {name: parameter.join(stored) for name, parameter in self.parameters.items()}

    def scales(self, saved: Mapping[str, Any]) -> Arrays:
        """The recipe's state from `saved`. What that lacks is as before the first step."""
        found = {}
        for site, layer in self.linears.items():
            blanks = {
                key: x for recipe in set(layer.by_layer()) for key, x in recipe.init().items()
            }
            for key, variable in layer.scales.items():
                name = f"{site}.scales.{key}"
                blank = jnp.broadcast_to(blanks.get(key, 1.0), variable.shape)
                found[name] = saved.get(name, blank)
        return found

    def assemble(
        self,
        weights: Arrays,
        scales: Arrays,
        ready: Mapping[str, Any] | None = None,
        *,
        probing: bool = False,
        diagnosing: bool = False,
    ) -> Any:
        """The model around these arrays. `weights` holds the frozen ones too.

        `ready` has the kernels that are quantized already.
        """

        def fill(path: tuple[Any, ...], variable: nnx.Variable) -> nnx.Variable:
            if isinstance(variable, Probe):
                return variable.replace(jnp.zeros(variable.shape, variable.dtype))
            arrays = scales if isinstance(variable, Scales) else weights
            return variable.replace(arrays[dotted(path)])

        graph, variables = nnx.split(self._abstract(probing=probing, diagnosing=diagnosing))
        model = nnx.merge(graph, nnx.map_state(fill, variables), copy=True)
        for site, layer in linears(model).items() if ready else ():
            layer.ready = nnx.data(ready[site])  # type: ignore[index]
        return model

    def _described(self, kind: type[nnx.Variable]) -> dict[str, Parameter]:
        found = {}
        for path, variable in nnx.to_flat_state(nnx.state(self.model, kind)):
            name, declared = dotted(path), variable.get_metadata()
            axes, stored = declared.get("axes") or (), declared.get("stored")
            found[name] = Parameter.of(name, variable.shape, axes, stored)
        return found

    def _abstract(self, **how: Any) -> Any:
        """The model for one kind of pass, with shapes in place of its arrays."""
        backend = replace(self._backend, **how)
        if backend not in self._models:
            self._models[backend] = nnx.eval_shape(lambda: self._create(backend))
        return self._models[backend]
