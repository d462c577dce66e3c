"""The real step, traced for an abstract GPU and cut down to one device.

A trace takes a second or two, and a search has a hundred candidates. So candidates are first
costed from a *sketch*: one trace for all that share a remat policy and an "expert" axis, with its
arrays labelled by logical axis. A sketch is exact except where the step adapts to its shard's size.
"""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax

from fp8train.config.mesh import MeshShape, Rules
from fp8train.config.schema import Config
from fp8train.costs.graph import Node, Value
from fp8train.costs.lowering import Argument, Lowered, lower
from fp8train.costs.placement import Placement
from fp8train.costs.propagation import Riders
from fp8train.costs.reading import JaxprReader, spec_of
from fp8train.parallel.abstract import AbstractLayout
from fp8train.precision.backend import Backend
from fp8train.precision.experts.rounds import LATER_ROUNDS
from fp8train.precision.recipes.scalify import Scalify
from fp8train.tools.plan.gpu import as_on_gpu
from fp8train.tools.plan.space import Candidate, Space
from fp8train.training.abstract import AbstractProgram

# A sketch splits its batch in two, so that what has a row for each data shard stays distinct.
_GROUPS = 2
_TOKENS = 16_384  # on a device of a sketch: enough for the step to work in chunks, as at scale
_EVEN = {LATER_ROUNDS: 0}  # Times are those of even routing. Memory is that of any.
_RIDERS = {"rows": "batch", "microbatches": None}
# A `Linear` stores its operands split along these, and multiplies them whole. On a real mesh they
# share an axis with the batch or the heads, which forces that. A sketch must be told.
_GATHERED = ("hidden", "sequence", "embed")


@dataclass(frozen=True)
class Step:
    """One device's program."""

    lowered: Lowered
    placement: Placement
    weights: list[Value]
    optimizer: list[Value]
    uncosted: frozenset[str]
    emulated: bool  # whether any dot on FP8 values runs in a wider type
    microscaled: bool  # whether any runs in one of Blackwell's block-scaled GEMMs
    scalified: bool
    trained: dict[str, Value]  # the weights that have gradients
    moments: list[Value]  # the part of `optimizer` that an offload would move


def trace(config: Config) -> Step:
    """The step that `train` would run on the config's mesh."""
    mesh = (config.mesh_shape or MeshShape()).axes
    return _step(AbstractProgram(config, AbstractLayout(config.hardware, mesh, config.rules)))


class Sketches:
    """Traces each sketch when it is first needed. `candidates` are all that will be asked for."""

    def __init__(self, space: Space, candidates: Sequence[Candidate]) -> None:
        self._space = space
        splits = [space.splits(candidate) for candidate in candidates]
        self._axes = {"batch"} | {axis for split in splits for axis in split if split[axis]}
        self._axes -= {"experts"}
        self._rows = min(max(_TOKENS // space.config.seq_len, 1), max(map(space.rows, candidates)))
        self._traced: dict[tuple[str, int, int], Step] = {}

    def __call__(self, candidate: Candidate) -> Step:
        space, microbatches = self._space, min(candidate.accumulate, 2)
        across = candidate.shape.expert
        key = (candidate.remat, microbatches, across)
        if key not in self._traced:
            rows = microbatches * _GROUPS * across * self._rows
            config = replace(space.configure(candidate), batch_size=rows, accumulate=microbatches)
            layout = _LogicalLayout(config, self._axes, across)
            self._traced[key] = _step(_Sketch(config, layout), _RIDERS)
        splits = {
            axis: tuple(name for name in used if (name == "expert") == (axis == "experts"))
            for axis, used in space.splits(candidate).items()
        }
        traced = {"batch": _GROUPS, "experts": across}
        parts: dict[str, float] = {
            **{
                axis: math.prod(map(candidate.shape.axes.__getitem__, x))
                for axis, x in splits.items()
            },
            **traced,
            "rows": self._rows / space.rows(candidate),
            "microbatches": microbatches / candidate.accumulate,
        }
        placement = Placement(candidate.shape.axes, splits, parts, traced)
        return replace(self._traced[key], placement=placement)


class _Sketch(AbstractProgram):
    """One trace that stands for any number of rows, which only a loop's trips may grow with."""

    def _checked(self, backend: Backend) -> Backend:
        return replace(super()._checked(backend), peels_head=False)


class _LogicalLayout(AbstractLayout):
    """A mesh with an axis for each of these logical axes, and one of real size for any experts."""

    def __init__(self, config: Config, axes: Collection[str], experts: int) -> None:
        names = [field.name for field in dataclasses.fields(Rules) if field.name in axes]
        rules: Mapping[str, Any] = {name: (name,) for name in names}
        self._across = ("experts",) * (experts > 1)
        sizes = dict.fromkeys(names, 1) | {"batch": _GROUPS} | dict.fromkeys(self._across, experts)
        super().__init__(config.hardware, sizes, Rules(**rules))

    def _split(self, axis: str, size: int, of_experts: bool) -> tuple[str, ...] | None:
        also = axis in ("batch", "experts") or (axis == "hidden" and not of_experts)
        return getattr(self.rules, axis, ()) + self._across * also or None


class _SketchReader(JaxprReader):
    def add(self, node: Node, nodes: list[Node]) -> list[Value]:
        # Under `vmap`, JAX garbles a spec whose axes all have size 1. The step maps only over
        # stacked weights, whose sharding is known anyway.
        pins = node.name == "sharding_constraint"
        mapped = pins and jax.P.UNCONSTRAINED in tuple(node.params["sharding"].spec)
        return node.inputs if mapped else super().add(node, nodes)


def _step(program: AbstractProgram, riders: Riders | None = None) -> Step:
    state = program.state_shapes
    shapes = (state, program.window_shapes(), program.batch_shape)
    traced = program.step.trace(*shapes)
    arguments = [
        Argument(spec_of(shape.sharding.spec, shape.ndim), info.donated)
        for shape, info in zip(*map(jax.tree.leaves, (shapes, traced.args_info)), strict=True)
    ]
    if riders:
        by_row = jax.tree.leaves(program.batch_shape.sharding.spec[1])
        arguments[-1] = replace(arguments[-1], spec=[("microbatches",), (*by_row, "rows"), ()])
    reader = (_SketchReader if riders else JaxprReader)(_EVEN, dict(program.layout.mesh.shape))
    gathered = _GATHERED if riders else ()
    lowered = lower(
        traced.jaxpr, arguments, reader, riders=riders, gathered=gathered, adapt=as_on_gpu
    )
    weights, base, whole = (len(jax.tree.leaves(x)) for x in (state.weights, state.base, state))
    inputs = lowered.graph.inputs
    uncosted = frozenset().union(*(w.uncosted for node in lowered.graph.walk() for w in node.work))
    placement = Placement.on(lowered.sizes)
    held = inputs[:weights] + inputs[whole - base : whole], inputs[weights : whole - base]
    recipe = (
        program.emulated,
        bool(program.backend.microscaling),
        isinstance(program.recipe, Scalify),
    )
    trained = dict(zip(sorted(state.weights), inputs, strict=False))
    moments = [x for x in inputs[weights:][: len(jax.tree.leaves(state.optimizer))] if x.shape]
    return Step(lowered, placement, *held, uncosted, *recipe, trained, moments)
