"""For a GPU's owner: checks and times each kernel and recipe, and prints a table for the docs.

It exits 1 if a check fails. `--small` runs the same code at a size that a CPU can bear.
"""

import argparse
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import fp8train
from fp8train.cli.bench import recipe_configs
from fp8train.cli.reporting import show_notices
from fp8train.config.compose import load_config
from fp8train.config.schema import KernelChoice
from fp8train.kernels import cast, norm, swiglu
from fp8train.kernels.choice import Kernels
from fp8train.numerics.formats import E4M3
from fp8train.numerics.observation import measure
from fp8train.numerics.quantize import quantize
from fp8train.sharding.devices import local_mesh
from fp8train.training.bench.report import bench
from fp8train.training.bench.timing import interleave
from fp8train.training.step import Program

KERNELS: tuple[KernelChoice, ...] = ("xla", "pallas")
Check = tuple[str, float, float]  # its name, the error, and the most that is right


@dataclasses.dataclass(frozen=True)
class Size:
    checked: list[str]
    timed: list[str]
    dim: int
    norm: tuple[int, int]
    rounds: int


FULL = Size(
    checked=["model.layers=2", "model.width=1024", "model.heads=8", "seq_len=1024"],
    timed=["model=llama_8b", "model.layers=4", "model.remat=none", "batch_size=2", "seq_len=8192"],
    dim=8192,
    norm=(32_768, 4096),
    rounds=10,
)
_TINY = ["model.layers=1", "model.width=64", "batch_size=8", "seq_len=16"]
SMALL = Size(checked=_TINY, timed=_TINY, dim=64, norm=(64, 256), rounds=2)


def difference(got: Any, want: Any) -> float:
    """Relative, in the L2 norm over all leaves."""
    got, want = fp8train.as_array((got, want), jnp.float32)
    return float(optax.tree.norm(optax.tree.sub(got, want)) / optax.tree.norm(want))


def check_kernels(interpret: bool) -> Iterator[Check]:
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

        halves = jnp.stack([x, g], axis=2)
        found = swiglu.backward_kernel(halves, g, interpret)
        yield (
            f"SwiGLU's gradient, width {width}",
            difference(found, *swiglu.backward(halves, g)),
            1e-5,
        )


def check_casts(interpret: bool) -> Iterator[Check]:
    norms, scale = norm.NormKernels(1e-5, interpret), jnp.float32(150)
    for shape, both_ways in (((37, 1000), False), ((256, 512), True)):
        x, up = jax.random.normal(jax.random.key(0), (2, *shape))
        gain, halves = 1 + up[0] / 4, jnp.stack([x, up], axis=1)
        sources = (x, norm.reference(x, gain, 1e-5), swiglu.reference(halves[None])[0])
        if both_ways:
            casts = (
                cast.cast_both_ways(x, scale, E4M3, interpret),
                norms.cast_both_ways(x, gain, scale, E4M3),
                swiglu.cast_both_ways(jnp.hstack([x, up]), scale, E4M3, interpret),
            )
        else:
            casts = (
                cast.cast(x, scale, E4M3, interpret),
                norms.cast(x, gain, scale, E4M3),
                swiglu.cast(halves, scale, E4M3, interpret),
            )
        for name, got, source in zip(("", "norm + ", "SwiGLU + "), casts, sources, strict=True):
            # A last bit in float32 can tip a few elements into the next FP8 value.
            want, seen = quantize(source, scale, E4M3), measure(source, scale, E4M3)
            errors = (
                difference(got.values, want),
                difference(got.transposed, want.T) if both_ways else 0,
                difference(got.amax, seen.amax),
                difference(got.counts, jnp.stack(seen[1:3])) / 10,
            )
            yield f"{name}cast{' + transpose' * both_ways}, {shape}", max(errors), 2e-3


def check_recipes(size: Size) -> Iterator[Check]:
    """Adam's first moment after one step is the gradient, by way of the whole real step."""

    def gradient(*settings: str) -> Any:
        config = load_config([*size.checked, *settings]).resolved(steps=10, tokenizer_size=256)
        program = Program(config, local_mesh(None))
        rows = np.random.default_rng(0).integers(
            256, size=program.batch_shape.shape, dtype=np.int32
        )
        state, batch = program.init(), program.place(rows)
        if state.scales:
            state = state._replace(scales=program.calibrate(state, batch))
        return program.step(state, program.empty_window(), batch)[0].optimizer.mu

    exact = gradient("precision=fp32")
    for settings, bound in (
        ("bf16", 0.03),
        ("fp8 kernels=xla", 0.25),
        ("fp8 kernels=pallas", 0.25),
        ("scalify", 0.25),
        ("fp8_current", 0.25),
        ("fp8_block", 0.25),
        ("mxfp8", 0.25),
    ):
        found = gradient(*f"precision={settings}".split())
        yield f"gradient in {settings}, against fp32", difference(found, exact), bound


def timings(size: Size) -> Iterator[tuple[str, str]]:
    def rows(title: str, overrides: list[str], dim: int | None = None) -> Iterator[tuple[str, str]]:
        configs = recipe_configs([*overrides, "precision=fp8"])
        fp8 = configs.pop("fp8")
        configs |= {f"fp8 kernels={k}": dataclasses.replace(fp8, kernels=k) for k in KERNELS}
        for result in bench(configs, size.rounds, dim)["results"]:
            share = f", {result['peak_share']:.0%} of the bf16 peak" if result["peak_share"] else ""
            ratio = result["time_ratio_to_bf16"]
            speed = "emulated" if result["emulated"] else f"{1 / ratio:.2f} x bf16's speed"
            yield (
                f"{title}: {result['recipe']}",
                f"{1000 * result['median_seconds']:.2f} ms, {speed}{share}",
            )

    yield from rows("step", size.timed)
    yield from rows("blocks alone", [*size.timed, "model.vocab_size=256"])
    yield from rows(f"dense {size.dim}", [], size.dim)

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
    size = SMALL if parser.parse_args().small else FULL
    show_notices()
    device = jax.devices()[0]
    interpret = Kernels.choose("pallas", device) is Kernels.INTERPRETED
    print(f"| Measured on {device.device_kind}, jax {jax.__version__} | |\n| --- | --- |")
    right = True
    for name, error, bound in (
        *check_kernels(interpret),
        *check_casts(interpret),
        *check_recipes(size),
    ):
        right &= error <= bound
        print(
            f"| {name} | error {error:.1e}: {'right' if error <= bound else 'WRONG'} |", flush=True
        )
    for name, result in timings(size):
        print(f"| {name} | {result} |", flush=True)
    sys.exit(0 if right else 1)


if __name__ == "__main__":
    main()
