"""Builds a config's `Program`: checks what it combines, and chooses and checks its backend."""

from dataclasses import asdict, replace
from typing import Any

import jax
from jax.sharding import Mesh

from fp8train.config.schema import Config
from fp8train.errors import warn
from fp8train.kernels.choice import Kernels
from fp8train.kernels.trials import choosing
from fp8train.models.base import load_base
from fp8train.models.skeleton import Skeleton
from fp8train.models.stored import Arrays
from fp8train.optim.updaters import updater_for
from fp8train.parallel.layout import Layout
from fp8train.precision.backend import Backend
from fp8train.precision.recipe import build_recipe
from fp8train.runs.base import Base
from fp8train.runs.preflight import check_recipe
from fp8train.runs.state import TrainState
from fp8train.training.objective import SECOND, Objective
from fp8train.training.objectives import objective_of
from fp8train.training.plugin_checks import check_plugins
from fp8train.training.step import Batch, Program, gradients


def build_program(
    config: Config, mesh: Mesh, *, chosen: frozenset[str] | None = None, hasty: bool = False
) -> Program:
    """Build the program of a resolved config. Its mesh's devices need not exist, to compile it.

    `chosen` repeats an earlier choice: those kernels give way, and no other is timed. `hasty`
    checks only attention's forms.
    """
    layout = Layout(mesh, config.rules, strict=objective_of(config).compares_passes)
    objective, backend = checked_objective(config, layout, mesh.devices.flat[0])
    present = [x for x in jax.local_devices() if x in mesh.devices]
    device = present[0] if present else mesh.devices.flat[0]
    if backend.notice:
        warn(backend.notice, once=True)
    if backend.kernels.fused or backend.forms or backend.microscaling:
        timed = bool(present) and config.kernels == "auto" and chosen is None
        interpret, limit = backend.kernels.interpret, config.timeout.kernel
        judge = choosing.Judge(device, interpret, bool(present), timed, limit)

        def trace(kernels: Kernels) -> None:
            own = replace(backend, kernels=kernels, unroll=False)
            with layout.active():
                _trace_passes(objective, Skeleton(objective.blueprint, own), bool(present))

        kernels = replace(backend.kernels, fallbacks=chosen or frozenset())
        kernels = choosing.chosen(kernels, trace, judge, backend.forms, only_forms=hasty)
        backend = replace(backend, kernels=kernels)
    return Program(objective, layout, backend, updater_for(config.optimizer))


def rebuilt(program: Program, config: Config) -> Program:
    """Build the program of another config, on this one's mesh and with its choice of kernels."""
    return build_program(config, program.layout.mesh, chosen=program.backend.kernels.fallbacks)


def with_frozen(program: Program, state: TrainState, base: Base | None) -> TrainState:
    """Return `state` with its frozen weights loaded: those of any `base`, and of a second model."""
    layout, frozen = program.layout, {}
    if base:
        frozen = load_base(base.reader(layout, in_order=True), program.skeleton, layout)
    if second := program.objective.second_skeleton(program.backend):
        read = program.objective.second_base.reader(layout, in_order=True)
        frozen |= {SECOND + name: x for name, x in load_base(read, second, layout).items()}
    return state._replace(base=frozen)


def checked_objective(config: Config, layout: Layout, device: Any) -> tuple[Objective, Backend]:
    """Refuse a config that cannot run. Returns its objective, and an unchecked backend."""
    layout.check_batch(config.batch_size, config.accumulate)
    check_recipe(asdict(config), build_recipe(config.precision))
    updater_for(config.optimizer).check(config.optimizer)
    objective = objective_of(config)
    check_plugins(objective)
    return objective, objective.backend(device, layout.mesh.size)


def _trace_passes(objective: Objective, skeleton: Skeleton, whole_run: bool) -> None:
    """Trace the step's passes, to list the kernels' calls. A run also calibrates and scores."""
    config = objective.config
    rows = (1, config.batch_size // config.accumulate)

    def passes(weights: Arrays, batch: Batch, held_out: jax.Array) -> None:
        scales = skeleton.first_scales()
        gradients(objective, skeleton, weights, scales, batch, probing=False)
        if whole_run:
            gradients(objective, skeleton, weights, scales, batch, probing=True)
            objective.scores(skeleton.assemble(weights, scales), held_out)

    held_out = jax.ShapeDtypeStruct((rows[1], objective.row_length), "int32")
    weights, dtype = objective.array_shapes(skeleton), updater_for(config.optimizer).weight_dtype
    weights |= {n: jax.ShapeDtypeStruct(x.shape, dtype(x)) for n, x in skeleton.parameters.items()}
    jax.eval_shape(passes, weights, objective.batch_shapes(rows), held_out)
