"""Rules for the primitives that hold jaxprs: calls, remat, branches and loops."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from fp8train.compat import scan_arity
from fp8train.scaled.interpreter import Op, rule
from fp8train.scaled.value import ScaledValue, common_exponent, map_values, rescaled


def _pack(items: Sequence[Any]) -> list[Any]:
    """Convert each scaled value to a pair of arrays, which JAX's own control flow can carry."""
    return map_values(
        lambda x: (jnp.asarray(x.data, x.data.dtype), jnp.asarray(x.exponent, jnp.int32)), items
    )


def _unpack(items: Sequence[Any]) -> list[Any]:
    return [ScaledValue(*x) if isinstance(x, tuple) else x for x in items]


def _unified(items: Sequence[Any]) -> list[Any]:
    return map_values(ScaledValue.unified, items)


def _carried(op: Op, packed: Sequence[Any]) -> list[Any]:
    """Unpack a loop's carry at the start of a trip, and rescale it: a drift would compound."""
    return map_values(lambda x: rescaled(x, "l2", op.rounding), _unpack(packed))


@rule("jit pjit closed_call core_call eval_jaxpr custom_jvp_call custom_vjp_call")
def _call(op: Op, *operands: Any) -> list[Any]:
    # A custom derivative has done its work by now: gradients are traced before they are scaled.
    return op.interpreter.run(op.params.get("call_jaxpr") or op.params["jaxpr"], operands)


@rule("remat2 checkpoint")
def _remat(op: Op, *operands: Any) -> list[Any]:
    if op.params["differentiated"] and op.params["prevent_cse"]:
        # Without a barrier, XLA would merge the recomputation with the forward pass.
        operands = tuple(_unpack(lax.optimization_barrier(_pack(operands))))
    return _call(op, *operands)


@rule("cond")
def _cond(op: Op, index: jax.Array, *operands: Any) -> list[Any]:
    def branch(jaxpr: Any) -> list[Any]:
        return _pack(_unified(op.interpreter.run(jaxpr, operands)))

    return _unpack(lax.switch(index, [functools.partial(branch, b) for b in op.params["branches"]]))


@rule("scan")
def _scan(op: Op, *operands: Any) -> list[Any]:
    """Scan with an exponent for each trip's outputs, so a backward scan reads them as they are."""
    n_consts, n_carry = scan_arity(op.params)
    consts, init = _unified(operands[:n_consts]), _unified(operands[n_consts:][:n_carry])

    def by_trip(x: Any) -> Any:
        if not isinstance(x, tuple) or x[1].ndim:
            return x
        return x[0], jnp.broadcast_to(x[1], op.params["length"])

    def trip(carry: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
        inputs = [*consts, *_carried(op, carry), *_unpack(slices)]
        results = op.interpreter.run(op.params["jaxpr"], inputs)
        return _pack(_unified(results[:n_carry])), _pack(results[n_carry:])

    last, stacked = lax.scan(
        trip,
        _pack(init),
        [by_trip(x) for x in _pack(operands[n_consts + n_carry :])],
        **{name: op.params[name] for name in ("length", "reverse", "unroll")},
    )
    return _unpack([*last, *stacked])


@rule("while")
def _while(op: Op, *operands: Any) -> list[Any]:
    n_cond, n_body = op.params["cond_nconsts"], op.params["body_nconsts"]
    run = op.interpreter.run

    def going(carry: list[Any]) -> jax.Array:
        return jnp.asarray(run(op.params["cond_jaxpr"], [*operands[:n_cond], *_unpack(carry)])[0])

    def trip(carry: list[Any]) -> list[Any]:
        before = _carried(op, carry)
        after = _unified(run(op.params["body_jaxpr"], [*operands[n_cond:][:n_body], *before]))
        if op.params["cond_jaxpr"].out_avals[0].shape:  # Under vmap, each lane stops by itself.
            after = list(map(functools.partial(_where, going(carry)), after, before))
        return _pack(after)

    init = _pack(operands[n_cond + n_body :])
    return _unpack(lax.while_loop(lambda carry: going(carry).any(), trip, init))


def _where(lanes: jax.Array, new: Any, old: Any) -> Any:
    if not isinstance(new, ScaledValue):
        return lax.select(lax.broadcast_in_dim(lanes, new.shape, range(lanes.ndim)), new, old)
    exponent = common_exponent([new, old])
    data = _where(lanes, new.at(exponent), old.at(exponent))
    return ScaledValue(data.astype(new.data.dtype), exponent)
