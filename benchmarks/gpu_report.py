"""For a GPU's owner: checks and times each kernel and recipe, and prints a table for the docs.

It also times the same step in PyTorch, if that is installed. It exits 1 if a check fails.
`--small` runs the same code at a size that a CPU can bear. `--only` picks some of its parts.
"""

import argparse
import dataclasses
import functools
import importlib.util
import itertools
import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import fp8train
from benchmarks import gemms
from fp8train.cli.bench import recipe_configs
from fp8train.cli.reporting import show_notices
from fp8train.config.memory import reserve_memory
from fp8train.config.schema import Config, KernelChoice
from fp8train.data import flags
from fp8train.parallel.devices import local_mesh
from fp8train.runs.settings import load_config
from fp8train.tools.bench.report import bench
from fp8train.tools.bench.timing import interleave
from fp8train.tools.bench.whole_step import compile_ahead
from fp8train.training.step import Program

KERNELS: tuple[KernelChoice, ...] = ("xla", "pallas")
PARTS = ("checks", "pytorch", "step", "blocks", "dense", "norm", "gemms", "experts")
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


@dataclasses.dataclass(frozen=True)
class Size:
    checked: list[str]
    timed: list[str]
    dim: int
    norm: tuple[int, int]
    rounds: int
    gemm_shapes: dict[str, gemms.Shape]
    experts: list[str]


FULL = Size(
    checked=["model.layers=2", "model.width=1024", "model.heads=8", "seq_len=1024"],
    timed=["model=llama_8b", "model.layers=4", "model.remat=none", "batch_size=2", "seq_len=8192"],
    dim=8192,
    norm=(32_768, 4096),
    rounds=10,
    gemm_shapes=gemms.FULL,
    experts=["model=qwen3_30b_a3b", "model.layers=2", "batch_size=4", "seq_len=4096"],
)
_TINY = ["model.layers=1", "model.width=64", "batch_size=8", "seq_len=16"]
SMALL = Size(_TINY, _TINY, 64, (64, 256), 2, gemms.SMALL, ["model=tiny_moe", *_TINY])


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


def check_steps(size: Size) -> Iterator[Check]:
    """Adam's first moment after one step is the gradient, by way of the whole real step.

    Building the step checks each of its kernels on the card, and none may have given way.
    """

    def built(config: Config) -> tuple[Program, jax.stages.Compiled]:
        program = Program(config.resolved(steps=10, tokenizer_size=256), local_mesh(None))
        return program, compile_ahead(program)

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
    every = [f"precision={x} {rows}" for rows, some in CHECKED.items() for x in (exactly, *some)]
    configs = [load_config([*size.checked, *settings.split()]) for settings in every]
    with ThreadPoolExecutor() as threads:  # Only the compiles: collectives must run in one order.
        programs = dict(zip(every, threads.map(built, configs), strict=True))
    for rows, recipes in CHECKED.items():
        exact = gradient(*programs[f"precision={exactly} {rows}"])[0]
        for recipe in recipes:
            found, fallbacks = gradient(*programs[f"precision={recipe} {rows}"])
            name = f"gradient in {recipe} {rows}".strip() + ", against fp32"
            yield name, difference(found, exact), 0.03 if recipe.startswith("bf16") else 0.25
            yield from ((f"{kernel}, in that step", np.inf, 0) for kernel in sorted(fallbacks))


def time_pytorch(size: Size) -> dict[str, Any] | None:
    """In a process of its own, before JAX takes the card's memory."""
    if not importlib.util.find_spec("torch"):
        return None
    command = [sys.executable, "-m", "benchmarks.torch_step", f"--rounds={size.rounds}"]
    output = subprocess.run([*command, *size.timed], check=True, stdout=subprocess.PIPE).stdout
    return json.loads(output.splitlines()[-1])


def against_pytorch(peer: dict[str, Any] | None, ours: float) -> Iterator[tuple[str, str]]:
    """`ours` is the seconds of our default `fp8` step."""
    device = jax.devices()[0]
    if peer is None or peer["device"] != device.device_kind:
        yield "step in PyTorch", f"not timed: no PyTorch is installed for the {device.device_kind}"
        return
    if device.platform == "gpu" and jax.device_count() > 1:
        yield "step in PyTorch", "not compared: it takes one GPU. Set CUDA_VISIBLE_DEVICES=0"
        return
    for name, result in peer["results"].items():
        timed = f"not timed: {result}" if isinstance(result, str) else f"{1000 * result:.2f} ms"
        yield f"step in PyTorch {peer['torch']}: {name}", timed
    if seconds := [x for x in peer["results"].values() if not isinstance(x, str)]:
        speed = "emulated" if device.platform == "cpu" else f"{min(seconds) / ours:.2f} x its speed"
        yield "fp8 against PyTorch's fastest", speed


def timings(size: Size, parts: list[str], peer: dict[str, Any] | None) -> Iterator[tuple[str, str]]:
    medians: dict[str, float] = {}

    def usual(*overrides: str) -> dict[str, Config]:
        configs = recipe_configs([*overrides, "precision=fp8"])
        return configs | {"fp8 kernels=xla": dataclasses.replace(configs["fp8"], kernels="xla")}

    def rows(
        title: str, configs: dict[str, Config], dim: int | None = None
    ) -> Iterator[tuple[str, str]]:
        for result in bench(configs, size.rounds, dim)["results"]:
            share = f", {result['peak_share']:.0%} of the bf16 peak" if result["peak_share"] else ""
            ratio, name = result["time_ratio_to_bf16"], f"{title}: {result['recipe']}"
            speed = "emulated" if result["emulated"] else f"{1 / ratio:.2f} x bf16's speed"
            medians[name] = result["median_seconds"]
            yield name, f"{1000 * medians[name]:.2f} ms, {speed}{share}"

    if "step" in parts:
        yield from rows("step", usual(*size.timed))
    if "pytorch" in parts and "step: fp8" in medians:  # It may not fit the card.
        yield from against_pytorch(peer, medians["step: fp8"])
    if "blocks" in parts:
        yield from rows("blocks alone", usual(*size.timed, "model.vocab_size=256"))
    if "dense" in parts:
        yield from rows(f"dense {size.dim}", usual(), size.dim)
    if "norm" in parts:
        yield from time_rms_norm(size)
    if "gemms" in parts:
        yield from gemms.timings(size.gemm_shapes, size.rounds)
    if "experts" in parts:
        configs = recipe_configs([*size.experts, "precision=fp8_block"])
        yield from rows("step with experts", {x: configs[x] for x in ("bf16", "fp8_block")})


def time_rms_norm(size: Size) -> Iterator[tuple[str, str]]:
    x = jax.random.normal(jax.random.key(0), size.norm, jnp.bfloat16)
    gain = jnp.ones(size.norm[1])
    functions: dict[str, Callable[..., Any]] = {"copy": lambda x, gain: jnp.copy(x)}
    functions |= {k: functools.partial(fp8train.rms_norm, kernel=k) for k in KERNELS}
    runs = {name: functools.partial(jax.jit(f), x, gain) for name, f in functions.items()}
    seconds = interleave(runs, size.rounds, burst=5 * size.rounds)
    for kernel in KERNELS:
        share = np.median(seconds["copy"] / seconds[kernel])
        yield f"rms_norm {size.norm}: {kernel}", f"{share:.0%} of a copy's bandwidth"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    args = parser.parse_args()
    size, start = SMALL if args.small else FULL, time.perf_counter()
    show_notices()
    reserve_memory()
    peer = time_pytorch(size) if "pytorch" in args.only else None
    device = jax.devices()[0]
    print(f"| Measured on {device.device_kind}, jax {jax.__version__} | |\n| --- | --- |")
    right = True
    checks = itertools.chain(check_rms_norm(), check_steps(size)) if "checks" in args.only else ()
    for name, error, bound in checks:
        right &= error <= bound
        print(
            f"| {name} | error {error:.1e}: {'right' if error <= bound else 'WRONG'} |", flush=True
        )
    for name, result in timings(size, args.only, peer):
        print(f"| {name} | {result} |", flush=True)
    print(f"| this report | {time.perf_counter() - start:.0f} s |")
    sys.exit(0 if right else 1)


if __name__ == "__main__":
    main()
