"""Runs a jaxpr on scaled values, by one rule for each primitive."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core, source_info_util

from fp8train.scaled.exponents import Rounding
from fp8train.scaled.value import ScaledValue, constant, is_float, map_values, measured

ScaleRule = Callable[..., Any]
"""A rule takes an `Op` and the operands, with the floating-point ones as `ScaledValue`s. It returns
the results likewise, or `NotImplemented` for a case that it leaves to the fallback."""

RULES: dict[str, ScaleRule] = {}
"""Each primitive's rule, under its name, which outlives changes to its parameters."""


def rule(names: str) -> Callable[[ScaleRule], ScaleRule]:
    """Register a rule for the primitives in `names`, separated by spaces."""

    def register(function: ScaleRule) -> ScaleRule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


class Fallback(NamedTuple):
    """A place where a primitive had no rule."""

    primitive: str
    source: str  # the file, line and function that called it


@dataclass(frozen=True)
class Op:
    """One equation, as a rule sees it."""

    eqn: core.JaxprEqn
    interpreter: "Interpreter"

    @property
    def params(self) -> dict[str, Any]:
        return self.eqn.params

    @property
    def dtype(self) -> Any:
        """The type of the first result."""
        return self.eqn.outvars[0].aval.dtype  # type: ignore[attr-defined]

    @property
    def rounding(self) -> Rounding:
        return self.interpreter.rounding

    def bind(self, *operands: Any, **changed: Any) -> Any:
        """Apply the primitive itself."""
        primitive = self.eqn.primitive
        return primitive.bind(*operands, **primitive.get_bind_params(self.params | changed))


@dataclass
class Interpreter:
    """Runs jaxprs under `scalify`'s settings, and notes each primitive that has no rule."""

    rounding: Rounding
    scale_dtype: Any
    strict: bool
    fallbacks: dict[Fallback, None] = field(default_factory=dict)  # a set, in order

    def run(self, program: Any, operands: Sequence[Any]) -> list[Any]:
        """Run a jaxpr, closed or not, and return its results."""
        jaxpr, consts = getattr(program, "jaxpr", program), getattr(program, "consts", ())
        names = [*jaxpr.constvars, *jaxpr.invars]
        env = dict(zip(names, [*map(self.admit, consts), *operands], strict=True))

        def read(atom: Any) -> Any:
            if not isinstance(atom, core.Literal):
                return env[atom]
            if is_float(atom.aval) and atom.aval.shape == ():  # type: ignore[attr-defined]
                return constant(atom.val, atom.aval.dtype)  # type: ignore[attr-defined]
            return self.admit(atom.val)

        for eqn in jaxpr.eqns:
            # Named scopes survive, so that profiles and `verify` find each matmul's site.
            scope = source_info_util.current_name_stack() + eqn.source_info.name_stack
            where = source_info_util.user_context(eqn.source_info.traceback, name_stack=scope)
            with where, eqn.ctx.manager:
                results = self._apply(Op(eqn, self), [read(atom) for atom in eqn.invars])
            env.update(zip(eqn.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def admit(self, x: Any) -> Any:
        """Give a floating-point array that has no scale one from its data."""
        if not is_float(x):
            return x
        return replace(measured(jnp.asarray(x), x.dtype, self.rounding), plain=True)

    def _apply(self, op: Op, operands: list[Any]) -> list[Any]:
        primitive = op.eqn.primitive
        if primitive.name != "scan":  # Only a scan can use an exponent for each trip.
            operands = map_values(ScaledValue.unified, operands)
        values = [x for x in operands if isinstance(x, ScaledValue)]
        nested = any(True for _ in core.jaxprs_in_params(op.params))
        results: Any = NotImplemented
        scaled = values or nested or primitive.name == "convert_element_type"
        if scaled and primitive.name in RULES:
            results = RULES[primitive.name](op, *operands)
        if results is NotImplemented:
            if values:
                self._note_fallback(op)
            # It computes on the numbers themselves. A primitive's own jaxprs fix their types.
            numbers = op.bind(*map_values(lambda x: x.unscaled(widely=not nested), operands))
            results = list(map(self._measured, jax.tree.leaves(numbers), op.eqn.outvars))
        elif not primitive.multiple_results:
            results = [results]
        plain = not nested and all(x.plain for x in values)
        return map_values(lambda x: replace(x, plain=True), results) if plain else list(results)

    def _measured(self, result: jax.Array, var: Any) -> Any:
        return measured(result, var.aval.dtype, self.rounding) if is_float(result) else result

    def _note_fallback(self, op: Op) -> None:
        place = Fallback(op.eqn.primitive.name, source_info_util.summarize(op.eqn.source_info))
        if self.strict:
            raise NotImplementedError(
                f"scalify has no rule for {place.primitive}, used at {place.source}. Add one with "
                "fp8train.register_scalify_rule, or pass strict=False to compute it unscaled."
            )
        self.fallbacks[place] = None
