"""Each recipe's gradient on the card, by way of the whole real step, against float32's."""

import functools
import itertools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import fp8train
from benchmarks.gpu_report.setting import WRONG, Rows, Setting
from fp8train.data import flags
from fp8train.kernels.choice import BLACKWELL
from fp8train.parallel.devices import compute_capability, local_mesh
from fp8train.runs.settings import load_config
from fp8train.tools.bench.whole_step import compile_ahead
from fp8train.training.build import build_program
from fp8train.training.step import Program

Check = tuple[str, float, float]  # its name, the error, and the most that is right

# For each kind of rows, the recipes whose gradients are checked.
CHECKED = {
    "": [
        *("bf16", "fp8 kernels=xla", "fp8 kernels=pallas", "scalify", "fp8_block", "mxfp8"),
        "fp8_current kernels=pallas precision.fp8_head=true precision.bf16_reduction=true",
    ],
    "data.pack=true": ["bf16 kernels=pallas"],
    "model.sliding_window=9": ["bf16"],
    # Each token takes every expert, so that rounding cannot change the routing.
    "model.experts=2 model.experts_per_token=2": ["bf16", "fp8", "fp8_block"],
}
IN_FP4 = ["nvfp4 precision.wide_share=0", "nvfp4_forward precision.wide_share=0"]  # on a B200
BOUNDS = {"bf16": 0.03, "nvfp4": 0.6, "": 0.25}  # by the start of a recipe's name


def difference(got: Any, want: Any) -> float:
    """Relative, in the L2 norm over all leaves."""
    got, want = fp8train.as_array((got, want), jnp.float32)
    return float(optax.tree.norm(optax.tree.sub(got, want)) / optax.tree.norm(want))


def check_rms_norm() -> Iterator[Check]:
    for width in (1000, 4096):
        x, g = jax.random.normal(jax.random.key(width), (2, 1, 37, width))
        gain = 1 + g[0, 0] / 4

        def both_passes(
            kernel: str, x: jax.Array = x, gain: jax.Array = gain, g: jax.Array = g
        ) -> Any:
            y, pullback = jax.vjp(functools.partial(fp8train.rms_norm, kernel=kernel), x, gain)
            return y, pullback(g)

        yield (
            f"rms_norm, width {width}",
            difference(both_passes("pallas"), both_passes("xla")),
            1e-5,
        )


def check_steps(overrides: str, kinds: list[str]) -> Iterator[Check]:
    """Adam's first moment after one step is the gradient, by way of the whole real step.

    Building the step checks each of its kernels on the card, and none may have given way.
    """

    def gradient(program: Program, step: jax.stages.Compiled) -> tuple[Any, frozenset[str]]:
        config = program.config
        rng, shape = np.random.default_rng(0), program.batch_shape.shape
        rows = rng.integers(256, size=shape, dtype=np.int32)
        if config.data.pack:  # Each row holds about four documents.
            rows[rng.random(shape) < 4 / config.seq_len] |= flags.FIRST | flags.UNSCORED
        state, batch = program.init(), program.place(rows)
        if state.scales:
            state = state._replace(scales=program.calibrate(state, batch))
        moments = step(state, program.empty_window(), batch)[0].optimizer
        return moments.mu, program.backend.kernels.fallbacks

    exactly = "fp32 kernels=xla"
    in_fp4 = IN_FP4 * (compute_capability(jax.devices()[0]) >= BLACKWELL)
    checked = CHECKED | {"": CHECKED[""] + in_fp4}
    every = [f"precision={x} {rows}" for rows in kinds for x in (exactly, *checked[rows])]
    configs = [load_config(f"{overrides} {settings}".split()) for settings in every]
    built = [  # With a choice given, a kernel gives way only if it is wrong.
        build_program(
            x.resolved(steps=10, tokenizer_size=256), local_mesh(None), chosen=frozenset()
        )
        for x in configs
    ]
    with ThreadPoolExecutor() as threads:  # Only the compiles: collectives must run in one order.
        steps = zip(built, threads.map(compile_ahead, built), strict=True)
        programs = dict(zip(every, steps, strict=True))
    for rows in kinds:
        exact = gradient(*programs[f"precision={exactly} {rows}"])[0]
        for recipe in checked[rows]:
            found, fallbacks = gradient(*programs[f"precision={recipe} {rows}"])
            name = f"gradient in {recipe} {rows}".strip() + ", against fp32"
            bound = BOUNDS[next(filter(recipe.startswith, BOUNDS))]
            yield name, difference(found, exact), bound
            yield from ((f"{kernel}, in that step", np.inf, 0) for kernel in sorted(fallbacks))


def dense(setting: Setting) -> Rows:
    return _rows(itertools.chain(check_rms_norm(), check_steps(setting.size.checked, [""])))


def others(setting: Setting) -> Rows:
    return _rows(check_steps(setting.size.checked, list(filter(None, CHECKED))))


def _rows(checks: Iterator[Check]) -> Rows:
    for name, error, bound in checks:
        yield name, f"error {error:.1e}: {'right' if error <= bound else WRONG}"
