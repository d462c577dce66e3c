"""A model as plain arrays under dotted names, and their way back into it."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from fp8train.parallel.layout import Axes
from fp8train.precision.linear import Probe, Scales
from fp8train.precision.scales import dotted, linears

Arrays = dict[str, jax.Array]


def named(tree: Any, kind: type[nnx.Variable]) -> Arrays:
    """The arrays of one kind in a module or an `nnx.State`."""
    found = nnx.to_flat_state(nnx.state(tree, kind))
    return {dotted(path): variable.get_value() for path, variable in found}


class Skeleton:
    """A model without its arrays, split once."""

    def __init__(self, create: Callable[[], nnx.Module], **settings: Any) -> None:
        """`settings` go to every module that has such an attribute."""
        model = nnx.eval_shape(create)
        self.linears = linears(model)
        self.packed = getattr(model, "packed", False)
        self._graphs = {}
        for probing in (False, True):
            model.set_attributes(**settings, probing=probing, raise_if_not_found=False)
            self._graphs[probing], self._variables = nnx.split(model)
        self.weight_shapes = named(model, nnx.Param)
        self.weight_axes: dict[str, Axes] = {
            dotted(path): param.get_metadata().get("axes") or ()
            for path, param in nnx.to_flat_state(nnx.state(model, nnx.Param))
        }

    def scales(self, saved: Mapping[str, Any]) -> Arrays:
        """The recipe's state from `saved`. What that lacks is as before the first step."""
        found = {}
        for site, layer in self.linears.items():
            blanks = {
                key: x for recipe in set(layer.by_layer()) for key, x in recipe.init().items()
            }
            for key, variable in layer.scales.items():
                name = f"{site}.scales.{key}"
                found[name] = saved.get(
                    name, jnp.broadcast_to(blanks.get(key, 1.0), variable.shape)
                )
        return found

    def assemble(self, weights: Arrays, scales: Arrays, *, probing: bool = False) -> Any:
        """The model around these arrays."""

        def fill(path: tuple[Any, ...], variable: nnx.Variable) -> nnx.Variable:
            if isinstance(variable, Probe):
                return variable.replace(jnp.zeros(variable.shape, variable.dtype))
            arrays = scales if isinstance(variable, Scales) else weights
            return variable.replace(arrays[dotted(path)])

        return nnx.merge(self._graphs[probing], nnx.map_state(fill, self._variables), copy=True)
