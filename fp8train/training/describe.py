"""What a run is, in words for its first lines and in figures for its summary."""

import collections
import importlib.metadata
import platform
from collections.abc import Iterator
from typing import Any

from fp8train.config.schema import MLPConfig
from fp8train.data.corpus import Corpus
from fp8train.data.images import Images
from fp8train.data.rows import PackedRows
from fp8train.parallel.cluster.group import current_group
from fp8train.precision.matmul import PASSES
from fp8train.precision.stacks import spans
from fp8train.runs.checkpoint.manifest import Progress
from fp8train.tracking.console import source_line
from fp8train.tracking.statistics import place_of
from fp8train.training.step import Program

_PACKAGES = ("fp8train", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint")


def parameter_count(program: Program) -> int:
    return sum(x.size for x in program.skeleton.weight_shapes.values())


def run_facts(program: Program, data: Corpus | Images, start: Progress) -> list[tuple[str, str]]:
    config, mesh, model = program.config, program.layout.mesh, program.config.model
    assert config.steps
    virtual = program.device.platform == "cpu" and mesh.size > 1
    rows = (config.steps - start.step) * config.batch_size
    size = f"{parameter_count(program):,} parameters: {model.layers} layers of width {model.width}"
    if isinstance(model, MLPConfig):
        batch = f"{config.batch_size} images"
    else:
        size += f", vocabulary {model.vocab_size:,}"
        imported = model.pretrained and not (config.init_from or config.branch_from)
        size += f", from {model.pretrained}" * bool(imported)
        tokens = start.tokens(config.seq_len) + rows * config.seq_len
        batch = f"{config.batch_size} x {config.seq_len:,} tokens, {tokens:,} in all"
    devices = f"{mesh.size} x {program.device.device_kind}{' (virtual)' * virtual}"
    if (group := current_group()).count > 1:
        hosts = len(set(group.hosts))
        devices += f", in {group.count} processes on {hosts} host{'s' * (hosts > 1)}"
    return [
        ("devices", devices),
        ("mesh", f"{program.layout} (data x model)"),
        ("model", size),
        *(("" if row else "precision", line) for row, line in enumerate(_precision(program))),
        ("kernels", kernels(program)),
        *(("data", source_line(source)) for source in data.describe(rows, start.rows)),
        *(_packing(data) if isinstance(data, Corpus) and data.packed else []),
        ("training", f"{config.steps:,} steps of {batch}"),
    ]


def _packing(data: Corpus) -> Iterator[tuple[str, str]]:
    packed = [p.train_rows for p in data.parts.values() if isinstance(p.train_rows, PackedRows)]
    fill = sum(rows.fill * rows.count for rows in packed) / data.size
    yield "packing", f"{data.size:,} rows, {fill:.1%} full; a document attends only to itself"
    if data.template:
        yield "chat", f"{data.template.label}; the loss is on the answers"


def kernels(program: Program) -> str:
    backend = program.backend
    parts = [str(backend.kernels)]
    if not program.config.classifies:
        parts.append(backend.form.name if backend.form else "attention in plain JAX")
        parts += ["layers unrolled"] * backend.unroll
    if failed := backend.kernels.fallbacks:
        parts.append(f"fallback for {', '.join(sorted(failed))}")
    return "; ".join(parts)


def _precision(program: Program) -> list[str]:
    """One line for all, and under rules one for each run of layers that agree."""
    every = [matmul for site in program.matmuls().values() for matmul in site]
    narrow = [matmul for matmul in every if matmul.narrow]
    line = f"{len(PASSES) * len(narrow)} of {len(PASSES) * len(every)} projection matmuls in FP8"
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
    return [line, *(_recipe_map(program) if program.recipe.per_layer else ()), *savings]


def _recipe_map(program: Program) -> Iterator[str]:
    layers: dict[int, dict[str, str]] = collections.defaultdict(dict)
    for name, matmuls in program.matmuls().items():
        site, first = place_of(name)
        for layer, matmul in enumerate(matmuls, first):
            layers[layer][site] = matmul.recipe.name
    for span in spans([layers[layer] for layer in sorted(layers)]):
        own = layers[span.start]
        sites = {name: [site for site in own if own[site] == name] for name in own.values()}
        parts = [f"{name} for {', '.join(some)}" for name, some in sites.items()]
        which = f"layers {span.start}-{span[-1]}" if len(span) > 1 else f"layer {span.start}"
        yield f"{which}: {'; '.join(parts if len(sites) > 1 else sites)}"


def versions() -> dict[str, str | None]:
    def version(package: str) -> str | None:
        try:
            return importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:  # a checkout that is not installed
            return None

    return {"python": platform.python_version()} | {name: version(name) for name in _PACKAGES}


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
