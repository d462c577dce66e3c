"""The real step, traced for an abstract GPU and cut down to one device.

A trace takes a second or two, and a search has a hundred candidates. So candidates are first
costed from a *sketch*: one trace for all that share a remat policy, an "expert" axis and a way to
split rows, with its arrays labelled by logical axis. A sketch is exact except where the step adapts
to its shard's size.
"""

import dataclasses
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax

from fp8train.config.mesh import MeshShape, Rules
from fp8train.config.schema import Config
from fp8train.costs.graph import Node, Value
from fp8train.costs.lowering import Lowered, lower
from fp8train.costs.placement import Placement
from fp8train.costs.reading import JaxprReader, spec_of
from fp8train.parallel.abstract import AbstractLayout
from fp8train.precision.backend import Backend, in_stripes
from fp8train.precision.experts.rounds import LATER_ROUNDS
from fp8train.runs.state import TrainState
from fp8train.tools.plan.gpu import as_on_gpu
from fp8train.tools.plan.space import Candidate, Space
from fp8train.training.abstract import AbstractProgram
from fp8train.training.objective import Objective

# A sketch splits its batch in two, so that what has a row for each data shard stays distinct.
_GROUPS = 2
_TOKENS = 16_384  # on a device of a sketch: enough for the step to work in chunks, as at scale
_EVEN = {LATER_ROUNDS: 0}  # Times are those of even routing. Memory is that of any.
_RIDERS = {"rows": "batch", "microbatches": None}
# A `Linear` stores its operands split along these, and multiplies them whole. On a real mesh they
# share an axis with the batch or the heads, which forces that. A sketch must be told.
_GATHERED = ("hidden", "sequence", "embed")


@dataclass(frozen=True)
class TracedStep:
    """The training step, as one device runs it."""

    program: AbstractProgram
    lowered: Lowered
    placement: Placement
    state: TrainState  # with the graph's input in place of each array

    def bytes(self, values: Any) -> float:
        """Return what one device holds of a tree of the graph's values."""
        return sum(map(self.placement.bytes, jax.tree.leaves(values)))


def trace(config: Config) -> TracedStep:
    """Trace the step that `train` would run on the config's mesh."""
    mesh = (config.mesh_shape or MeshShape()).axes
    return _traced(AbstractProgram(config, AbstractLayout(config.hardware, mesh, config.rules)))


class Sketches:
    """Traces each sketch when it is first needed. `candidates` are all that will be asked for."""

    def __init__(self, space: Space, candidates: Sequence[Candidate]) -> None:
        self._space = space
        splits = [space.splits(candidate) for candidate in candidates]
        self._axes = {"batch"} | {axis for split in splits for axis in split if split[axis]}
        self._axes -= {"experts", "length"}
        self._rows = min(max(_TOKENS // space.config.seq_len, 1), max(map(space.rows, candidates)))
        self._traced: dict[tuple[Any, ...], TracedStep] = {}

    def __call__(self, candidate: Candidate) -> TracedStep:
        """Return the candidate's sketch, placed on the candidate's mesh."""
        space, microbatches = self._space, min(candidate.accumulate, 2)
        across, mesh = candidate.shape.expert, candidate.shape.axes
        context = candidate.shape.context  # A sketch cuts its rows by the least factor of that.
        along = next((n for n in range(2, context + 1) if context % n == 0), 1)
        striped = along > 1 and in_stripes(space.configure(candidate))
        key = (candidate.remat, microbatches, across, along, striped)
        if key not in self._traced:
            rows = microbatches * _GROUPS * across * self._rows
            config = replace(space.configure(candidate), batch_size=rows, accumulate=microbatches)
            layout = _LogicalLayout(config, self._axes, across, along)
            self._traced[key] = _traced(_Sketch(config, layout))
        splits = {
            axis: tuple(name for name in used if (name == "expert") == (axis == "experts"))
            for axis, used in space.splits(candidate).items()
        }
        splits["sequence"] = splits["sequence"][len(splits["length"]) :]  # It has both labels.
        traced = {"batch": _GROUPS, "experts": across}
        parts: dict[str, float] = {a: math.prod(mesh[x] for x in splits[a]) for a in splits}
        parts |= traced
        traced["length"] = along
        parts["rows"] = self._rows / space.rows(candidate)
        parts["microbatches"] = microbatches / candidate.accumulate
        return replace(self._traced[key], placement=Placement(mesh, splits, parts, traced))


class _Sketch(AbstractProgram):
    """One trace that stands for any number of rows, which only a loop's trips may grow with."""

    def _with_stand_ins(self, objective: Objective, backend: Backend) -> Backend:
        return replace(super()._with_stand_ins(objective, backend), peels_head=False)


class _LogicalLayout(AbstractLayout):
    """A mesh with an axis for each of these logical axes, and one of real size for any experts.

    If it cuts each row into several `parts`, it has an axis for those too.
    """

    def __init__(self, config: Config, axes: Collection[str], experts: int, parts: int) -> None:
        names = [field.name for field in dataclasses.fields(Rules) if field.name in axes]
        rules: dict[str, Any] = {name: (name,) for name in names}
        self._across = ("experts",) * (experts > 1)
        self._along = ("length",) * (parts > 1)
        sizes = dict.fromkeys(names, 1) | {"batch": _GROUPS} | dict.fromkeys(self._across, experts)
        sizes |= dict.fromkeys(self._along, parts)
        super().__init__(config.hardware, sizes, Rules(**rules))

    def _split(self, axis: str, size: int, of_experts: bool) -> tuple[str, ...] | None:
        if axis == "groups":
            return ("batch", *self._across, *self._along)
        also = axis in ("batch", "experts") or (axis == "hidden" and not of_experts)
        first = self._along * (axis in ("length", "sequence"))
        return first + getattr(self.rules, axis, ()) + self._across * also or None


class _SketchReader(JaxprReader):
    def add(self, node: Node, nodes: list[Node]) -> list[Value]:
        # Under `vmap`, JAX garbles a spec whose axes all have size 1. The step maps only over
        # stacked weights, whose sharding is known anyway.
        pins = node.name == "sharding_constraint"
        mapped = pins and jax.P.UNCONSTRAINED in tuple(node.params["sharding"].spec)
        return node.inputs if mapped else super().add(node, nodes)


def _traced(program: AbstractProgram) -> TracedStep:
    shapes = (program.state_shapes, program.window_shapes(), program.batch_shape)
    traced, sizes = program.step.trace(*shapes), dict(program.layout.mesh.shape)
    specs = [spec_of(x.sharding.spec, x.ndim) for x in jax.tree.leaves(shapes)]
    donated = [x.donated for x in jax.tree.leaves(traced.args_info)]
    reader, open_sizes = JaxprReader(_EVEN, sizes), dict[str, Any]()
    if isinstance(program, _Sketch):
        reader, open_sizes = _SketchReader(_EVEN, sizes), {"riders": _RIDERS, "gathered": _GATHERED}
        for spec in specs[-len(jax.tree.leaves(program.batch_shape)) :]:
            spec[:2] = ("microbatches",), (*(spec[1] or ()), "rows")
    lowered = lower(traced.jaxpr, specs, donated, reader, adapt=as_on_gpu, **open_sizes)
    state = jax.tree.unflatten(jax.tree.structure(shapes), lowered.graph.inputs)[0]
    return TracedStep(program, lowered, Placement.on(reader.sizes), state)
