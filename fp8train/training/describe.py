"""What a run is, in words for its first lines and in figures for its summary."""

import importlib.metadata
import platform
from typing import Any

from fp8train.data.corpus import Corpus
from fp8train.precision.matmul import PASSES
from fp8train.telemetry.console import source_line
from fp8train.training.step import Program

_PACKAGES = ("fp8train", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint")


def parameter_count(program: Program) -> int:
    return sum(x.size for x in program.state_shapes.weights.values())


def run_facts(program: Program, corpus: Corpus) -> list[tuple[str, str]]:
    config, mesh, model = program.config, program.layout.mesh, program.config.model
    assert config.steps
    virtual = program.device.platform == "cpu" and mesh.size > 1
    rows = config.steps * config.batch_size
    return [
        ("devices", f"{mesh.size} x {program.device.device_kind}{' (virtual)' * virtual}"),
        ("mesh", f"{program.layout} (data x model)"),
        (
            "model",
            f"{parameter_count(program):,} parameters: {model.layers} layers of width "
            f"{model.width}, vocabulary {model.vocab_size:,}",
        ),
        ("precision", _precision(program)),
        *(("data", source_line(source)) for source in corpus.describe(rows)),
        (
            "training",
            f"{config.steps:,} steps of {config.batch_size} x {config.seq_len:,} tokens, "
            f"{rows * config.seq_len:,} in all",
        ),
    ]


def _precision(program: Program) -> str:
    layers = program.skeleton.linears.values()
    total = len(PASSES) * len(layers) * program.config.model.layers
    if not program.recipe.fp8:
        return f"{program.recipe.dtype}; 0 of the blocks' {total} projection matmuls in FP8"
    how = "native" if program.native else "emulated (no FP8 units here, so no speed-up)"
    return f"{total} of the blocks' {total} projection matmuls in FP8, {how}"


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
