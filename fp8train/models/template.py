"""`Template`: a module without its arrays, which is filled from a flat dictionary."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
from flax import nnx

from fp8train.models.stored import Arrays, Parameter
from fp8train.precision.scales import dotted, linears


class Template:
    """The structure of what `create(key)` builds. Its arrays' names start with `prefix`."""

    def __init__(self, create: Callable[[jax.Array], nnx.Module], prefix: str = "") -> None:
        self._create, self._prefix = create, prefix
        self._graph, self._state = jax.eval_shape(lambda: nnx.split(create(jax.random.key(0))))
        self.variables = self._named(self._state)
        self.module: Any = nnx.merge(self._graph, self._state)  # with shapes in place of arrays
        self.linears = {prefix + path: layer for path, layer in linears(self.module).items()}

    def __call__(self, arrays: Mapping[str, Any]) -> Any:
        """Build the module around its own among these arrays."""

        def fill(path: tuple[Any, ...], variable: nnx.Variable) -> nnx.Variable:
            return variable.replace(arrays[self._prefix + dotted(path)])

        return nnx.merge(self._graph, nnx.map_state(fill, self._state), copy=True)

    def init(self, key: jax.Array) -> Arrays:
        """Create the arrays of a new module."""
        found = self._named(nnx.state(self._create(key)))
        return {name: variable.get_value() for name, variable in found.items()}

    def describe(self, name: str, layers: tuple[int, ...] = ()) -> Parameter:
        """Describe one of its arrays from its metadata, as stacked for so many `layers`."""
        variable = self.variables[name]
        axes, stored, role = map(variable.get_metadata().get, ("axes", "stored", "role"))
        return Parameter.of(name, layers + variable.get_value().shape, axes or (), stored, role)

    def _named(self, state: nnx.State) -> dict[str, nnx.Variable]:
        return {self._prefix + dotted(path): x for path, x in nnx.to_flat_state(state)}
