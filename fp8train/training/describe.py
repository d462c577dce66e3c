"""What a run is, in words for its first lines and in figures for its summary."""

import collections
import math
from collections.abc import Iterator
from typing import Any

import jax

from fp8train.config.objectives import ObjectiveConfig
from fp8train.data.dataset import Dataset
from fp8train.kernels import block_gemm
from fp8train.parallel.cluster.group import current_group
from fp8train.precision.experts.grouped import GroupedMatmul
from fp8train.precision.recipe import Role
from fp8train.precision.sites import spans
from fp8train.runs.base import Base
from fp8train.runs.checkpoint.manifest import Progress
from fp8train.runs.preflight import versions
from fp8train.training.step import Program


def parameter_count(program: Program) -> int:
    """Count the model's parameters, frozen or not."""
    frozen = program.skeleton.frozen.values()
    return trainable_count(program) + sum(math.prod(x.shape) for x in frozen)


def trainable_count(program: Program) -> int:
    return sum(x.size for x in program.skeleton.weight_shapes.values())


def run_facts(
    program: Program, data: Dataset, start: Progress, base: Base | None = None
) -> list[tuple[str, str]]:
    """Return the run's first lines, each as a name and a text."""
    config, mesh, model = program.config, program.layout.mesh, program.config.model
    objective = program.objective
    assert config.steps
    virtual = program.device.platform == "cpu" and mesh.size > 1
    rows = (config.steps - start.step) * config.batch_size
    size = f"{parameter_count(program):,} parameters: {model.layers} layers of width {model.width}"
    more, lines, batch = objective.facts(data, start.tokens(config.seq_len) + rows * config.seq_len)
    devices = f"{mesh.size} x {program.device.device_kind}{' (virtual)' * virtual}"
    if (group := current_group()).count > 1:
        hosts = len(set(group.hosts))
        devices += f", in {group.count} processes on {hosts} host{'s' * (hosts > 1)}"
    return [
        ("devices", devices),
        ("mesh", str(program.layout) + " (data x model)" * ("{" not in str(program.layout))),
        ("model", size + more),
        *_experts(program),
        *_mixers(program),
        *(_frozen(program, base) if base else ()),
        *(("" if row else "precision", line) for row, line in enumerate(_precision(program))),
        ("kernels", kernels(program)),
        *[("optimizer", note) for note in filter(None, [program.updater.note])],
        *[("objective", objective.summary())] * (config.objective != ObjectiveConfig()),
        *(("data", objective.source_line(source)) for source in data.describe(rows, start.rows)),
        *lines,
        ("training", f"{config.steps:,} steps of {batch}, at a rate of {config.optimizer.lr:g}"),
    ]


def kernels(program: Program) -> str:
    """Describe the backend in words."""
    backend = program.backend
    parts = [str(backend.kernels)]
    if program.objective.attends:
        parts.append(backend.form.name if backend.form else "attention in plain JAX")
        parts += ["layers unrolled"] * backend.unroll
    if failed := backend.kernels.fallbacks:
        parts.append(f"fallback for {', '.join(sorted(failed))}")
    return "; ".join(parts)


def _experts(program: Program) -> list[tuple[str, str]]:
    model: Any = program.config.model
    every = [x for x in program.matmuls if isinstance(x, GroupedMatmul)]
    if not every:
        return []
    room = f"a capacity of {model.expert_capacity:g}x" if model.expert_capacity else "none dropped"
    parts = [f"{model.experts_per_token} of {model.experts} for each token", room]
    if all(matmul.on_kernels for matmul in every):
        parts.append("grouped GEMMs")
    else:
        parts.append("a loop of plain matmuls")
        if (kernels := program.backend.kernels).on_gpu:
            parts[-1] += ", which is slow"
        if kernels.on_gpu and kernels.has(*block_gemm.KERNELS):
            others = "mxfp8, nvfp4, nvfp4_forward, " * kernels.tensor_memory
            parts[-1] += f". {others}fp8_block and bf16 have grouped GEMMs"
    return [("experts", "; ".join(parts))]


def _mixers(program: Program) -> list[tuple[str, str]]:
    counts = collections.Counter(getattr(program.config.model, "layer_mixers", ()))
    parts = (f"{name} in {count} layer{'s' * (count > 1)}" for name, count in counts.items())
    return [("mixers", ", ".join(parts))] if counts.keys() - {"attention"} else []


def _frozen(program: Program, base: Base) -> list[tuple[str, str]]:
    skeleton, by_type = program.skeleton, collections.defaultdict(list)
    for path, site in skeleton.sites.items():
        form = skeleton.frozen_shapes[f"{path}.kernel"].storage.form
        by_type[form if isinstance(form, str) else "FP8"].append(site.name)
    held = "; ".join(
        f"{', '.join(some) if len(by_type) > 1 else 'projections'} in {kind}"
        for kind, some in by_type.items()
    )
    size = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(skeleton.frozen_shapes))
    trained = f"{trainable_count(program):,} parameters train: {program.objective.blueprint.tuning}"
    return [("adapters", trained), ("base", f"{base}, frozen in {size / 2**20:,.1f} MiB: {held}")]


def _precision(program: Program) -> list[str]:
    """Describe the recipe in one line, and under rules each run of layers that agree in another."""
    every = program.matmuls
    narrow = [matmul for matmul in every if matmul.narrow]
    passes = len(every[0].passes)
    kinds = {x.recipe.format(Role.INPUT).family for x in narrow} or {"FP8"}
    line = f"{passes * len(narrow)} of {passes * len(every)} projection matmuls"
    line += f" in {' or '.join(sorted(kinds))}"
    mixed = program.recipe.per_layer or len({matmul.recipe for matmul in every}) > 1
    if narrow:
        names = ", ".join(dict.fromkeys(matmul.recipe.name for matmul in narrow))
        emulated = dict.fromkeys(m.recipe.name for m in narrow if not m.native)
        some = f"{', '.join(emulated)} " if any(m.native for m in narrow) else ""
        card = " on this card" if program.native else ""
        line += f" ({names}), {f'{some}emulated{card}: no speed-up' if emulated else 'native'}"
    elif not program.recipe.per_layer:
        line += f"; all are {program.recipe.dtype}"
    head = f"the output head trains in FP8, {'native' if program.native else 'emulated'}"
    savings = [head] * program.recipe.fp8_head
    savings += ["gradients are summed over devices in bfloat16"] * program.recipe.bf16_reduction
    return [line, *(_recipe_map(program) if mixed else ()), *savings]


def _recipe_map(program: Program) -> Iterator[str]:
    layers: dict[int, dict[str, str]] = collections.defaultdict(dict)
    for site in program.skeleton.sites.values():
        for layer, matmul in zip(site.layers, site.matmuls, strict=True):
            layers[layer][site.name] = matmul.recipe.name
    for span in spans([layers[layer] for layer in sorted(layers)]):
        own = layers[span.start]
        sites = {name: [site for site in own if own[site] == name] for name in own.values()}
        parts = [f"{name} for {', '.join(some)}" for name, some in sites.items()]
        which = f"layers {span.start}-{span[-1]}" if len(span) > 1 else f"layer {span.start}"
        yield f"{which}: {'; '.join(parts if len(sites) > 1 else sites)}"


def environment(program: Program) -> dict[str, Any]:
    fp8 = "emulated" if program.emulated else "native"
    return {
        "versions": versions(),
        "devices": {
            "platform": program.device.platform,
            "kind": program.device.device_kind,
            "count": program.layout.mesh.size,
            "processes": current_group().count,
            "mesh": str(program.layout),
            "fp8": fp8 if program.in_fp8 else None,
        },
    }
