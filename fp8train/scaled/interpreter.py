"""Runs a jaxpr on scaled values, by one rule for each primitive."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core, source_info_util

from fp8train.scaled.exponents import Rounding
from fp8train.scaled.value import Value, constant, is_float, measured

Rule = Callable[..., Any]
"""Takes an `Op` and the operands, the floating-point ones as `Value`s. Returns the results
likewise, or `NotImplemented` for a case that it leaves to the fallback."""

RULES: dict[str, Rule] = {}
"""By the primitive's name, which outlives changes to its parameters."""


def rule(names: str) -> Callable[[Rule], Rule]:
    """Register a rule for the primitives in `names`, separated by spaces."""

    def register(function: Rule) -> Rule:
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
        """Of the first result."""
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
    rounding: Rounding
    scale_dtype: Any
    strict: bool
    fallbacks: dict[Fallback, None] = field(default_factory=dict)  # a set, in order

    def run(self, program: Any, operands: Sequence[Any]) -> list[Any]:
        """The results of a jaxpr, closed or not."""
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
        """An array that comes with no scale gets one from its data."""
        if not is_float(x):
            return x
        return replace(measured(jnp.asarray(x), x.dtype, self.rounding), plain=True)

    def _apply(self, op: Op, operands: list[Any]) -> list[Any]:
        primitive = op.eqn.primitive
        if primitive.name != "scan":  # Only a scan can use an exponent for each turn.
            operands = [x.unified() if isinstance(x, Value) else x for x in operands]
        values = [x for x in operands if isinstance(x, Value)]
        nested = any(True for _ in core.jaxprs_in_params(op.params))
        results: Any = NotImplemented
        if primitive.name in RULES and (
            values or nested or primitive.name == "convert_element_type"
        ):
            results = RULES[primitive.name](op, *operands)
        if results is NotImplemented:
            if values:
                self._note_fallback(op)
            results = self._unscaled(op, operands, widely=not nested)
        results = list(results) if primitive.multiple_results else [results]
        if nested or not all(x.plain for x in values):
            return results
        return [replace(x, plain=True) if isinstance(x, Value) else x for x in results]

    def _unscaled(self, op: Op, operands: list[Any], *, widely: bool) -> Any:
        """Compute on the numbers themselves. A primitive's own jaxprs fix their types."""

        def numbers(x: Any) -> Any:
            if not isinstance(x, Value):
                return x
            return x.unscaled() if widely else x.unscaled().astype(x.data.dtype)

        def scaled(result: jax.Array, name: Any) -> Any:
            return measured(result, name.aval.dtype, self.rounding) if is_float(result) else result

        results = op.bind(*map(numbers, operands))
        if op.eqn.primitive.multiple_results:
            return list(map(scaled, results, op.eqn.outvars))
        return scaled(results, op.eqn.outvars[0])

    def _note_fallback(self, op: Op) -> None:
        place = Fallback(op.eqn.primitive.name, source_info_util.summarize(op.eqn.source_info))
        if self.strict:
            raise NotImplementedError(
                f"scalify has no rule for {place.primitive}, used at {place.source}. Add one with "
                "fp8train.register_scalify_rule, or pass strict=False to compute it unscaled."
            )
        self.fallbacks[place] = None
