"""`bench`, as a function that returns its JSON document."""

import dataclasses
from typing import Any

import jax
from jax.sharding import Mesh

from fp8train.config.mesh import MeshShape
from fp8train.config.schema import Config
from fp8train.data.tokenizer import load_tokenizer
from fp8train.errors import Failure
from fp8train.parallel.devices import local_mesh
from fp8train.precision.recipe import build_recipe
from fp8train.runs.preflight import check_memory
from fp8train.tools.bench.dense import dense_contenders
from fp8train.tools.bench.rates import measure_rates
from fp8train.tools.bench.timing import results_of
from fp8train.tools.bench.whole_step import step_contenders
from fp8train.tools.plan.space import REMEDIES

_STEP_KEYS = (
    *("model", "precision", "rules", "optimizer", "objective", "kernels", "unroll"),
    *("steps", "batch_size", "seq_len", "accumulate"),
    *(override.partition(".")[0] for override in REMEDIES),  # Each way to save memory changes it.
)


def bench(configs: dict[str, Config], rounds: int, dim: int | None = None) -> dict[str, Any]:
    """Time configs that differ only in their recipe: the step, or with `dim` one dense layer."""
    for config in configs.values():
        build_recipe(config.precision)  # A bad setting is refused before any compile.
    first = next(iter(configs.values()))
    mesh = local_mesh(first.mesh_shape)
    device, resolved = mesh.devices.flat[0], {}
    if dim:
        contenders = dense_contenders(configs, mesh, dim)
        flops, tokens = 6.0 * dim**3, dim
    else:
        size = getattr(first.model, "vocab_size", 1)
        size = size or load_tokenizer(first.data.tokenizer).rows_needed(first.model)
        resolved = {n: x.resolved(steps=100_000, tokenizer_size=size) for n, x in configs.items()}
        if device.platform == "cpu":  # On a GPU, each compile says what fits.
            check_memory(first, build_recipe(first.precision), mesh)
        contenders, flops = step_contenders(resolved, mesh)
        tokens = first.batch_size * first.seq_len
    if not contenders:
        raise Failure(
            "no recipe's step fits the device. Raise accumulate, or set model.remat=full."
        )

    peak = first.hardware.peak_of(device.device_kind, mesh.size)
    # One layer takes a GPU so little time that the host's wait for it would count.
    burst = 10 if dim and device.platform == "gpu" else 1
    setting = _setting(mesh)
    return setting | {
        "dim": dim,
        "flops": flops,
        "results": results_of(contenders, rounds, burst, tokens, flops, peak),
        "configs": {name: _step_settings(c, setting["mesh"]) for name, c in resolved.items()},
    }


def bench_rates(config: Config, rounds: int, dim: int | None = None) -> dict[str, Any]:
    """Measure the rates that `plan` assumes, and return what `bench --rates --json` prints."""
    mesh = local_mesh(config.mesh_shape)
    return _setting(mesh) | {"rates": measure_rates(mesh, rounds, dim)}


def _setting(mesh: Mesh) -> dict[str, Any]:
    return {
        "device": mesh.devices.flat[0].device_kind,
        "devices": mesh.size,
        "mesh": str(MeshShape(**mesh.shape)),
        "jax": jax.__version__,
    }


def _step_settings(config: Config, mesh: str) -> dict[str, Any]:
    """Return what `plan --bench` needs to trace the same step, and none of the user's paths."""
    values = dataclasses.asdict(config)
    values["model"].pop("pretrained", None)
    kept = {key: values[key] for key in _STEP_KEYS}
    return kept | {"mesh": mesh, "data": {"pack": config.data.pack}}
