"""The public functions: `roofline`, `roofline_and_grad`, `on_chip` and rule registration."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.extend import core
from jax.sharding import AbstractMesh, AxisType, Mesh

from fp8train.config.parse import CountOrZero, convert
from fp8train.costs.account import account
from fp8train.costs.cost import Cost
from fp8train.costs.listing import listing
from fp8train.costs.lowering import lower
from fp8train.costs.placement import Placement
from fp8train.costs.primitives import ON_CHIP
from fp8train.costs.reading import JaxprReader, Trips, spec_of
from fp8train.costs.rules import USER_RULES

_PASSES = ("forward", "backward")


def roofline(
    function: Callable[..., Any],
    mesh: Mesh | AbstractMesh | None = None,
    in_specs: Any = None,
    out_specs: Any = None,
    *,
    trips: Trips = None,
    donate_argnums: int | Sequence[int] = (),
) -> Callable[..., tuple[Any, Cost]]:
    """Wrap `function` so that a call returns the shapes of its results, and its `Cost`.

    Nothing is compiled or run, so `jax.ShapeDtypeStruct`s will do for arrays. Arguments that are
    not arrays are static.

    Args:
        function: anything that `jax.jit` can trace.
        mesh: with one, the cost is one device's, and includes the collectives that XLA will add.
            Shapes stay global. A function that names the mesh's axes, as `psum` does, is taken to
            be one device's program, as by `jax.shard_map`.
        in_specs: `PartitionSpec`s for the positional arguments, as a prefix of their tree.
        out_specs: the same for the results.
        trips: how often each `while_loop` runs: one count, or counts by named scope.
        donate_argnums: the arguments whose memory the results may take.

    >>> x = jax.ShapeDtypeStruct((64, 64), "bfloat16")
    >>> def cubed(x):
    ...     return jax.lax.scan(lambda y, _: (y @ x, None), x, length=2)[0]
    >>> shape, cost = roofline(cubed)(x)
    >>> shape.shape, cost.flops == 2 * (2 * 64**3)
    ((64, 64), True)
    >>> mesh = jax.sharding.AbstractMesh((4,), ("model",))
    >>> by_terms = (jax.P(None, "model"), jax.P("model", None))
    >>> roofline(jnp.matmul, mesh, by_terms, jax.P())(x, x)[1].collective_bytes
    {'all-reduce': 8192}
    """
    for count in trips.values() if isinstance(trips, Mapping) else [trips]:
        convert(CountOrZero | None, int(count) if isinstance(count, np.integer) else count, "trips")
    if mesh is None and (in_specs is not None or out_specs is not None):
        raise ValueError("in_specs and out_specs name the axes of a mesh. Pass mesh too.")
    donated = np.atleast_1d(donate_argnums)

    @functools.wraps(function)
    def costed(*args: Any, **kwargs: Any) -> tuple[Any, Cost]:
        reader = JaxprReader(trips, dict(mesh.shape) if mesh else {})
        leaves, structure = jax.tree.flatten((args, kwargs))
        specs = _for_each_leaf(in_specs, args, "in_specs") + [None] * len(jax.tree.leaves(kwargs))
        gifts = [at in donated for at, x in enumerate((*args, kwargs)) for _ in jax.tree.leaves(x)]
        places = [at for at, x in enumerate(leaves) if hasattr(x, "shape")]
        placed = [_spec(reader, specs[at], leaves[at]) for at in places]

        def of_arrays(*arrays: jax.Array) -> Any:
            traced = dict(zip(places, arrays, strict=True))
            filled = [traced.get(at, x) for at, x in enumerate(leaves)]
            args, kwargs = jax.tree.unflatten(structure, filled)
            return _global(function, mesh, in_specs, out_specs)(*args, **kwargs)

        jaxpr, results = _trace(of_arrays, mesh, [(leaves[at], specs[at]) for at in places])
        pinned = _for_each_leaf(out_specs, results, "out_specs")
        for spec, aval in zip(pinned, jaxpr.out_avals, strict=True):
            if spec is not None:
                _spec(reader, spec, aval)
        lowered = lower(jaxpr, placed, [gifts[at] for at in places], reader, out_shardings=pinned)
        placement = Placement.on(reader.sizes)
        cost = _rounded(account(lowered, placement))
        return results, dataclasses.replace(cost, listing=listing(lowered.graph, placement))

    return costed


def roofline_and_grad(
    function: Callable[..., Any],
    mesh: Mesh | AbstractMesh | None = None,
    in_specs: Any = None,
    out_specs: Any = None,
    *,
    argnums: int | Sequence[int] | None = None,
    trips: Trips = None,
) -> Callable[..., tuple[Any, Cost, Cost]]:
    """Wrap `function` as `roofline` does, but return a forward cost and a backward cost.

    The forward pass writes what the backward pass needs. Each gradient is sharded like its
    argument. `argnums` picks the arguments to differentiate by; the default is all.

    >>> x = jax.ShapeDtypeStruct((64, 64), "float32")
    >>> _, forward, backward = roofline_and_grad(jnp.matmul)(x, x)
    >>> backward.flops / forward.flops
    2.0
    """
    whole = _global(function, mesh, in_specs, out_specs)

    @functools.wraps(function)
    def costed(*args: Any, **kwargs: Any) -> tuple[Any, Cost, Cost]:
        chosen = range(len(args)) if argnums is None else np.atleast_1d(argnums) % len(args)
        leaves = _for_each_leaf(in_specs, args, "in_specs")
        specs = jax.tree.unflatten(jax.tree.structure(args), leaves)

        def both(*args: Any, **kwargs: Any) -> Any:
            def of_chosen(*some: Any) -> Any:
                given = dict(zip(chosen, some, strict=True))
                results = whole(*(given.get(at, x) for at, x in enumerate(args)), **kwargs)
                return _pinned(results, out_specs)

            with jax.named_scope(_PASSES[0]):
                kept = jax.vjp(of_chosen, *(args[at] for at in chosen))
                results, pullback = jax.lax.optimization_barrier(kept)
            with jax.named_scope(_PASSES[1]):
                # The results stand in for their gradients, which have their shapes and shardings.
                gradients = pullback(jax.tree.map(_as_cotangent, results))
                return results, _pinned(gradients, tuple(specs[at] for at in chosen))

        (results, _), cost = roofline(both, mesh, in_specs, trips=trips)(*args, **kwargs)
        return results, *(_part(cost, name) for name in _PASSES)  # type: ignore[return-value]

    return costed


def on_chip(x: jax.Array) -> jax.Array:
    """Mark `x` as resident on the chip, so that a matmul that takes it reads no memory for it.

    Outside `roofline` the mark does nothing.

    >>> x = jax.ShapeDtypeStruct((64, 64), "float32")
    >>> roofline(lambda x, w: x @ on_chip(w))(x, x)[1].hbm_bytes // (64 * 64 * 4)
    2
    """
    return checkpoint_name(x, ON_CHIP)


def register_roofline_rule(primitive: str | core.Primitive, rule: Callable[..., Cost]) -> None:
    """Give `primitive` a cost rule, or replace the one that it has.

    `rule(*operands, **params)` gets `jax.ShapeDtypeStruct`s. Of the `Cost` that it returns,
    `flops`, `matmul_flops` and `hbm_bytes` are read.
    With no `hbm_bytes`, each array crosses once.

    >>> register_roofline_rule("cholesky", lambda a: Cost(flops=a.shape[0] ** 3 // 3))
    >>> factor = functools.partial(jax.lax.linalg.cholesky, symmetrize_input=False)
    >>> roofline(factor)(jax.ShapeDtypeStruct((300, 300), "float32"))[1].flops // 10**6
    9
    """
    USER_RULES[primitive if isinstance(primitive, str) else primitive.name] = rule


def _trace(function: Any, mesh: Any, arrays: list[tuple[Any, jax.P | None]]) -> tuple[Any, Any]:
    """Trace `function` under explicit mesh axes if it is written for them, else automatic."""
    attempt = jax.make_jaxpr(function, return_shape=True)

    def under(abstract: AbstractMesh) -> Any:
        placed = ((x, jax.NamedSharding(abstract, spec or jax.P())) for x, spec in arrays)
        with jax.sharding.use_abstract_mesh(abstract):
            return attempt(*(jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=s) for x, s in placed))

    if mesh is None:
        return attempt(*(x for x, _ in arrays))
    if AxisType.Explicit in mesh.axis_types:
        with contextlib.suppress(Exception):  # An error that is the function's own comes again.
            return under(getattr(mesh, "abstract_mesh", mesh))
    automatic = (AxisType.Auto,) * len(mesh.axis_names)
    return under(AbstractMesh(mesh.axis_sizes, mesh.axis_names, automatic))


def _global(function: Any, mesh: Any, in_specs: Any, out_specs: Any) -> Callable[..., Any]:
    """Make `function` take global arrays, through `shard_map` if it names a mesh axis."""

    def whole(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except NameError as error:
            if mesh is None or "unbound axis name" not in str(error):
                raise
        ins, outs = (jax.P() if x is None else x for x in (_as_tuple(in_specs), out_specs))
        local = functools.partial(function, **kwargs)
        return jax.shard_map(local, in_specs=ins, out_specs=outs, check_vma=False)(*args)

    return whole


def _as_tuple(specs: Any) -> Any:
    return tuple(specs) if isinstance(specs, list) else specs


def _for_each_leaf(specs: Any, tree: Any, name: str) -> list[Any]:
    """Return the spec of each of the tree's leaves, given specs for a prefix of the tree."""
    prefix = _as_tuple(specs) if isinstance(tree, tuple) else specs
    try:
        spread = jax.tree.broadcast(prefix, tree, is_leaf=lambda x: x is None)
    except ValueError:
        raise ValueError(f"{name}={specs} is no prefix of {jax.tree.structure(tree)}.") from None
    return jax.tree.structure(tree).flatten_up_to(spread)  # type: ignore[attr-defined]


def _spec(reader: JaxprReader, spec: Any, array: Any) -> Any:
    """Check and return an array's spec: the one stated, or else that of its own sharding."""
    sharding, shape = getattr(array, "sharding", None) if spec is None else spec, array.shape
    if isinstance(sharding, jax.NamedSharding):
        reader.sizes |= sharding.mesh.shape
        sharding = sharding.spec
    if not isinstance(sharding, jax.P):
        return None
    found = spec_of(sharding, len(shape))
    for size, axes in zip(shape, found, strict=True):
        if unknown := set(axes or ()) - set(reader.sizes):
            raise ValueError(f"{sharding} names {min(unknown)}, but the mesh is {reader.sizes}.")
        if size % (parts := math.prod(reader.sizes[axis] for axis in axes or ())):
            raise ValueError(f"{sharding} cannot split {size}, in shape {shape}, into {parts}.")
    return found


def _pinned(tree: Any, specs: Any) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    placed = [
        x if spec is None or not _is_inexact(x) else jax.lax.with_sharding_constraint(x, spec)
        for x, spec in zip(leaves, _for_each_leaf(specs, tree, "out_specs"), strict=True)
    ]
    return jax.tree.unflatten(structure, placed)


def _is_inexact(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)


def _as_cotangent(x: jax.Array) -> Any:
    return x if _is_inexact(x) else np.zeros(x.shape, jax.dtypes.float0)


def _part(cost: Cost, name: str) -> Cost:
    """Return the cost of the top-level scope `name`, with the scopes inside it."""
    paths = {path: path.partition("/") for path in cost.scopes}
    scopes = {rest: cost.scopes[path] for path, (top, _, rest) in paths.items() if top == name}
    return dataclasses.replace(sum(scopes.values(), Cost()), scopes=scopes, listing=cost.listing)


def _rounded(x: Any) -> Any:
    """Round each figure of a `Cost` to a whole number."""
    if isinstance(x, Cost):
        return Cost(**_rounded(vars(x)))
    if isinstance(x, Mapping):
        return {key: _rounded(value) for key, value in x.items()}
    return round(x) if isinstance(x, float) else x
