"""Converts a jaxpr to a `Graph`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
from jax.extend import core

from fp8train import compat
from fp8train.costs.graph import Graph, Node, Spec, Value
from fp8train.costs.primitives import CALLS, REMAT
from fp8train.costs.rules import USER_RULES

Trips = int | Mapping[str, int] | None

_TRANSFORMATION = re.compile(r"\b(?:jvp|transpose|vmap)\(([^()]*)\)")


def scope_of(stack: str) -> str:
    """Return the named scopes in a name stack, without JAX's transformations.

    >>> scope_of("transpose(jvp(mlp))/vmap()/down")
    'mlp/down'
    """
    while (bare := _TRANSFORMATION.sub(r"\1", stack)) != stack:
        stack = bare
    return "/".join(filter(None, stack.split("/")))


def spec_of(partition: jax.P, rank: int) -> Spec:
    """Convert a `PartitionSpec` to the `Spec` of an array of that rank."""
    if len(partition) > rank:
        raise ValueError(f"the spec {partition} has more entries than its array's {rank} axes.")
    entries = (*partition, *(None,) * (rank - len(partition)))
    return [None if x is jax.P.UNCONSTRAINED else tuple(jax.tree.leaves(x)) for x in entries]


@dataclass
class JaxprReader:
    """Reads one program into a `Graph`, and collects its mesh axes, constants and donations."""

    trips: Trips = None
    sizes: dict[str, int] = field(default_factory=dict)  # of every mesh axis met
    constants: list[Value] = field(default_factory=list)
    donated: set[Value] = field(default_factory=set)

    def graph(self, program: Any, inputs: Sequence[Any], stack: str = "") -> Graph:
        """Convert a jaxpr to a `Graph`. `inputs` need only shapes and types."""
        graph = Graph([Value.like(x) for x in inputs], [], [])
        graph.outputs = self.inline(program, graph.inputs, graph.nodes, stack)
        return graph

    def inline(
        self, program: Any, operands: Sequence[Value], nodes: list[Node], stack: str
    ) -> list[Value]:
        """Append a jaxpr's equations to `nodes`, and return its results."""
        jaxpr = getattr(program, "jaxpr", program)
        constants = [Value.like(var.aval) for var in jaxpr.constvars]
        self.constants += constants
        env = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*constants, *operands), strict=True))

        def read(atom: Any) -> Value:
            if isinstance(atom, core.Literal):
                return Value.like(atom.aval, literal=True)
            return env[atom]

        for eqn in jaxpr.eqns:
            own = str(eqn.source_info.name_stack)
            node = Node(
                eqn.primitive.name,
                [read(atom) for atom in eqn.invars],
                [Value.like(var.aval) for var in eqn.outvars],
                eqn.params,
                f"{stack}/{own}" if stack and own else stack or own,
                # A collective has an effect only to say which axes it uses.
                effectful=any(type(x).__name__ != "NamedAxisEffect" for x in eqn.effects),
            )
            env.update(zip(eqn.outvars, self.add(node, nodes), strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def constrain(self, value: Value, sharding: Any, nodes: list[Node], stack: str = "") -> Value:
        """Return `value`, pinned to `sharding` if that is a spec or names a mesh."""
        if isinstance(sharding, jax.NamedSharding):
            self.sizes |= sharding.mesh.shape
            sharding = sharding.spec
        if not isinstance(sharding, jax.P):
            return value
        return _then(value, "constraint", nodes, stack, spec=spec_of(sharding, len(value.shape)))

    def add(self, node: Node, nodes: list[Node]) -> list[Value]:
        """Append what stands for one equation, and return its results."""
        name, params, stack = node.name, node.params, node.stack
        if name in USER_RULES:
            nodes.append(node)
        elif name in CALLS:
            return self._call(node, nodes)
        elif name == "shard_map":
            return self._shard_map(node, nodes)
        elif name == "sharding_constraint":
            return [self.constrain(node.inputs[0], params["sharding"], nodes, stack)]
        elif name == "reshard":
            return [self.constrain(node.inputs[0], _explicit(params["dst_sharding"]), nodes, stack)]
        elif name == "optimization_barrier":
            return [_then(value, "barrier", nodes, stack) for value in node.inputs]
        elif name == "scan":
            nodes.append(self._scan(node))
        elif name == "while":
            nodes.append(self._while(node, nodes))
        else:
            if name == "cond":
                node.bodies = [self.graph(x, node.inputs[1:], stack) for x in params["branches"]]
            nodes.append(node)
            sharding = _explicit(params.get("out_sharding"))
            return [self.constrain(x, sharding, nodes, stack) for x in node.outputs]
        return node.outputs

    def _call(self, node: Node, nodes: list[Node]) -> list[Value]:
        params, operands, stack = node.params, node.inputs, node.stack
        gifts = zip(operands, params.get("donated_invars", ()), strict=False)
        self.donated.update(value for value, donated in gifts if donated)
        if node.name in REMAT and params["differentiated"] and params["prevent_cse"]:
            operands = [_then(value, "barrier", nodes, stack) for value in operands]

        def pinned(values: list[Value], key: str) -> list[Value]:
            pairs = zip(values, params.get(key) or [None] * len(values), strict=True)
            return [self.constrain(value, sharding, nodes, stack) for value, sharding in pairs]

        body = next(iter(core.jaxprs_in_params(params)))
        results = self.inline(body, pinned(operands, "in_shardings"), nodes, stack)
        return pinned(results, "out_shardings")

    def _shard_map(self, node: Node, nodes: list[Node]) -> list[Value]:
        params, stack = node.params, node.stack
        self.sizes |= params["mesh"].shape
        body = getattr(params["jaxpr"], "jaxpr", params["jaxpr"])
        shards = [Value.like(var.aval) for var in body.invars]
        for value, spec, shard in zip(node.inputs, params["in_specs"], shards, strict=True):
            placed = self.constrain(value, spec, nodes, stack)
            nodes.append(Node("enter", [placed], [shard], stack=stack))
        results = self.inline(body, shards, nodes, stack)
        for shard, spec, value in zip(results, params["out_specs"], node.outputs, strict=True):
            placement = {"spec": spec_of(spec, len(value.shape))}
            nodes.append(Node("leave", [shard], [value], placement, stack))
        return node.outputs

    def _scan(self, node: Node) -> Node:
        program = node.params["jaxpr"]
        consts, carry = compat.scan_arity(node.params)
        node.name, node.bodies = "loop", [self.graph(program, program.in_avals, node.stack)]
        trips, unroll = node.params["length"], node.params["unroll"]
        unrolled = unroll == 0 or unroll >= trips
        node.params = {"consts": consts, "carry": carry, "trips": trips, "unrolled": unrolled}
        return node

    def _while(self, node: Node, nodes: list[Node]) -> Node:
        """Convert a `while` to a "loop" node.

        The condition is tested once before the loop, and again at the end of each trip.
        """
        params, stack = node.params, node.stack
        tested = params["cond_nconsts"]
        consts = tested + params["body_nconsts"]

        def test(operands: list[Value], into: list[Node]) -> None:
            verdict = self.inline(params["cond_jaxpr"], operands, into, stack)
            into.append(Node("barrier", verdict, [Value.like(verdict[0])], {}, stack, [], True))

        test(node.inputs[:tested] + node.inputs[consts:], nodes)
        body = Graph([Value.like(value) for value in node.inputs], [], [])
        body.outputs = self.inline(params["body_jaxpr"], body.inputs[tested:], body.nodes, stack)
        test(body.inputs[:tested] + body.outputs, body.nodes)
        node.name, node.bodies = "loop", [body]
        node.params = {"consts": consts, "carry": len(node.outputs), "trips": self._trips(stack)}
        return node

    def _trips(self, stack: str) -> int | None:
        if not isinstance(self.trips, Mapping):
            return self.trips
        innermost_first = reversed(scope_of(stack).split("/"))
        return next((self.trips[name] for name in innermost_first if name in self.trips), None)


def _explicit(sharding: Any) -> Any:
    """Return `sharding` if its mesh has an explicit axis, or else None.

    A sharding that is part of a type says nothing of a mesh whose axes are automatic.
    """
    types = sharding.mesh.axis_types if hasattr(sharding, "mesh") else ()
    return sharding if jax.sharding.AxisType.Explicit in types else None


def _then(value: Value, name: str, nodes: list[Node], stack: str, **params: Any) -> Value:
    """Append a node that takes `value` and gives an array like it, and return that array."""
    nodes.append(Node(name, [value], [Value.like(value)], params, stack))
    return nodes[-1].outputs[0]
