"""`bench`, as a function that returns its JSON document."""

from typing import Any

import jax

from fp8train.config.schema import Config
from fp8train.data.tokenizer import load_tokenizer
from fp8train.errors import Failure
from fp8train.precision.recipe import build_recipe
from fp8train.sharding.devices import local_mesh
from fp8train.training.bench.dense import dense_contenders
from fp8train.training.bench.timing import compare
from fp8train.training.bench.whole_step import step_contenders


def bench(configs: dict[str, Config], rounds: int, dim: int | None = None) -> dict[str, Any]:
    """Time configs that differ only in their recipe: the step, or with `dim` one dense layer."""
    for config in configs.values():
        build_recipe(config.precision)  # A bad setting is refused before any compile.
    first = next(iter(configs.values()))
    mesh = local_mesh(first.mesh_shape)
    if dim:
        contenders = dense_contenders(configs, mesh, dim)
        flops, tokens = 6.0 * dim**3, dim
    else:
        size = first.model.vocab_size if hasattr(first.model, "vocab_size") else 1
        size = size or load_tokenizer(first.data.tokenizer).size
        resolved = {
            name: c.resolved(steps=100_000, tokenizer_size=size) for name, c in configs.items()
        }
        contenders, flops = step_contenders(resolved, mesh)
        tokens = first.batch_size * first.seq_len
        if not contenders:
            raise Failure(
                "no recipe's step fits the device. Raise accumulate, or set model.remat=full."
            )

    # The peak counts only if `hardware` describes the card that is really here.
    kind, hardware = mesh.devices.flat[0].device_kind, first.hardware
    tflops = hardware.bf16_tflops if kind.startswith(hardware.name) else None
    peak = tflops * 1e12 * mesh.size if tflops else None
    # One layer takes a GPU so little time that the host's wait for it would count.
    burst = 10 if dim and mesh.devices.flat[0].platform == "gpu" else 1
    return {
        "device": kind,
        "mesh": "x".join(map(str, mesh.axis_sizes)),
        "jax": jax.__version__,
        "flops": flops,
        "results": compare(contenders, rounds, tokens=tokens, flops=flops, peak=peak, burst=burst),
    }
