"""What a run is, in words for its first lines and in figures for its summary."""

import importlib.metadata
import platform
from typing import Any

from fp8train.config.schema import MLPConfig
from fp8train.data.corpus import Corpus
from fp8train.data.images import Images
from fp8train.precision.matmul import PASSES
from fp8train.telemetry.console import source_line
from fp8train.training.step import Program

_PACKAGES = ("fp8train", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint")


def parameter_count(program: Program) -> int:
    return sum(x.size for x in program.skeleton.weight_shapes.values())


def run_facts(program: Program, data: Corpus | Images) -> list[tuple[str, str]]:
    config, mesh, model = program.config, program.layout.mesh, program.config.model
    assert config.steps
    virtual = program.device.platform == "cpu" and mesh.size > 1
    rows = config.steps * config.batch_size
    size = f"{parameter_count(program):,} parameters: {model.layers} layers of width {model.width}"
    if isinstance(model, MLPConfig):
        batch = f"{config.batch_size} images"
    else:
        size += f", vocabulary {model.vocab_size:,}"
        batch = f"{config.batch_size} x {config.seq_len:,} tokens, {rows * config.seq_len:,} in all"
    return [
        ("devices", f"{mesh.size} x {program.device.device_kind}{' (virtual)' * virtual}"),
        ("mesh", f"{program.layout} (data x model)"),
        ("model", size),
        ("precision", _precision(program)),
        ("kernels", kernels(program)),
        *(("data", source_line(source)) for source in data.describe(rows)),
        ("training", f"{config.steps:,} steps of {batch}"),
    ]


def kernels(program: Program) -> str:
    attention = "cuDNN" if program.cudnn else "plain JAX"
    return program.kernels.value + f"; attention in {attention}" * (not program.config.classifies)


def _precision(program: Program) -> str:
    each = len(PASSES) * (1 if program.config.classifies else program.config.model.layers)
    layers = program.skeleton.linears.values()
    narrow = sum(program.recipe.fp8 and not layer.wide_weight for layer in layers)
    count = f"{each * narrow} of {each * len(layers)} projection matmuls in FP8"
    if not narrow:
        return f"{count}; all are {program.recipe.dtype}"
    how = "native" if program.native else "emulated: no speed-up"
    return f"{count} ({program.config.precision['recipe']}), {how}"


def environment(program: Program) -> dict[str, Any]:
    def version(package: str) -> str | None:
        try:
            return importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:  # a checkout that is not installed
            return None

    fp8 = "native" if program.native else "emulated"
    return {
        "versions": {"python": platform.python_version()} | {p: version(p) for p in _PACKAGES},
        "devices": {
            "platform": program.device.platform,
            "kind": program.device.device_kind,
            "count": program.layout.mesh.size,
            "mesh": str(program.layout),
            "fp8": fp8 if program.recipe.fp8 else None,
        },
    }
