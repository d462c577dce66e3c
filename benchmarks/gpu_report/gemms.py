"""Times our block-scaled GEMMs beside the libraries', at the sizes of Llama 3 8B and Qwen3-30B-A3B.

The operands are quantized beforehand, so these are the GEMMs alone and not a step's gain.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.gpu_report.setting import Rows, Setting
from fp8train.kernels import block_gemm
from fp8train.kernels.choice import Kernels
from fp8train.numerics.blocks import BLOCK
from fp8train.numerics.formats import E4M3
from fp8train.parallel.compiler import compiler_options
from fp8train.precision.block_dot import grouped_gemm
from fp8train.tools.bench.timing import interleave


class Shape(NamedTuple):
    """Even groups, so that a batched GEMM with no padding is a rival."""

    groups: int
    rows: int  # of each
    inputs: int
    outputs: int


_PLAIN = "XLA's plain FP8"  # cuBLASLt's, with no scales


def contenders(shape: Shape, kernels: Kernels) -> dict[str, dict[str, tuple[Any, ...]]]:
    """For the forward pass and the weights' gradient: each form, as a function and its arrays.

    The input's gradient is the forward kernel, on the transposed weight.
    """
    groups, rows, inputs, outputs = shape
    ends, total = jnp.arange(1, groups + 1) * (rows // BLOCK), groups * rows

    def random(dtype: Any, *sizes: int) -> jax.Array:
        return jax.random.normal(jax.random.key(sizes[-2]), sizes, jnp.bfloat16).astype(dtype)

    def ours(kernel: Any, dtype: Any, *sides: tuple[tuple[int, ...], tuple[int, ...]]) -> Any:
        scaled = dtype == E4M3.dtype
        pairs = ((random(dtype, *x), jnp.ones(scales) if scaled else None) for x, scales in sides)
        function = functools.partial(grouped_gemm, kernels, kernel, dtype=jnp.bfloat16)
        return function, *(x for pair in pairs for x in pair), ends

    def library(dtype: Any, left: int, right: int, depth: int) -> Any:
        batch = (groups,) * (groups > 1)
        dot = functools.partial(
            jnp.einsum, "...mk,...nk->...mn", preferred_element_type=jnp.bfloat16
        )
        return dot, random(dtype, *batch, left, depth), random(dtype, *batch, right, depth)

    blocks = inputs // BLOCK
    of_rows = (
        ((total, inputs), (blocks, total)),
        ((groups, outputs, inputs), (groups, outputs // BLOCK, blocks)),
    )
    of_weights = [((n, total), (total // BLOCK, n)) for n in (inputs, outputs)]
    passes = {
        "forward": (block_gemm.PROJECT, of_rows, (rows, outputs, inputs)),
        "weight gradient": (block_gemm.WEIGHT_GRADIENT, of_weights, (inputs, outputs, rows)),
    }
    return {
        name: {
            "ours": ours(kernel, E4M3.dtype, *sides),
            "ours in bf16": ours(kernel, jnp.bfloat16, *sides),
            "XLA's bf16": library(jnp.bfloat16, *sizes),
            _PLAIN: library(E4M3.dtype, *sizes),
        }
        for name, (kernel, sides, sizes) in passes.items()
    }


def timings(setting: Setting) -> Rows:
    """Rows for a table. Only a card that runs the kernels gives speeds."""
    device, rounds = jax.devices()[0], setting.size.rounds
    kernels = Kernels.choose("pallas" if device.platform == "cpu" else "auto", device)
    if not kernels.fused:
        yield "block-scaled GEMMs", f"not timed: the {device.device_kind} does not run them"
        return
    jit = functools.partial(jax.jit, compiler_options=compiler_options(device.platform))
    for title, shape in setting.size.gemms.items():
        for name, forms in contenders(Shape(*shape), kernels).items():
            runs: dict[str, Callable[[], Any]] = {
                form: functools.partial(jit(function), *arrays)
                for form, (function, *arrays) in forms.items()
            }
            seconds = {
                form: float(np.median(x)) for form, x in interleave(runs, rounds, rounds).items()
            }
            own, wide = seconds["ours"], min(seconds["ours in bf16"], seconds["XLA's bf16"])
            ratios = f"{2 * math.prod(shape) / own / 1e12:.0f} TFLOP/s, {wide / own:.2f} x the "
            ratios += f"faster bf16 form's speed, {seconds[_PLAIN] / own:.2f} x plain FP8's"
            yield f"{title} block-scaled GEMM, {name}", ratios if kernels.on_gpu else "interpreted"
