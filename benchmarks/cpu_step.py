"""What emulated FP8 costs on a CPU, and what the trainer costs over plain JAX.

The contenders take turns, a step each, so that a busy moment slows them all. A ratio is the
median over the rounds. Emulation is never a speed-up: this says nothing about a GPU.
"""

import argparse
import statistics

import jax
import numpy as np

from benchmarks.plain_llama import plain_step
from fp8train.config.schema import Config, ModelConfig
from fp8train.parallel.devices import local_mesh
from fp8train.runs.settings import load_config
from fp8train.tools.bench.timing import interleave
from fp8train.tools.bench.whole_step import step_contenders

SIZE = ["model.layers=4", "model.width=512", "model.heads=8", "batch_size=12", "seq_len=64"]
RATIOS = [
    ("fp8", "bf16"),
    ("scalify", "bf16"),
    ("fp8", "Flax FP8, scanned"),
    ("fp8", "Flax FP8, unrolled"),
    ("bf16", "plain bf16, scanned"),
    ("bf16", "plain bf16, unrolled"),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("overrides", nargs="*")
    args = parser.parse_args()

    def config(precision: str) -> Config:
        overrides = [*SIZE, "optimizer.lr=1e-4", *args.overrides, f"precision={precision}"]
        return load_config(overrides).resolved(steps=1000, tokenizer_size=256)

    base = config("bf16")
    assert isinstance(base.model, ModelConfig)
    rows = np.random.default_rng(0).integers(256, size=(base.batch_size, base.seq_len + 1))
    rows = rows.astype(np.int32)
    configs = {name: config(name) for name in ("bf16", "fp8", "scalify")}
    contenders, _ = step_contenders(configs, local_mesh((1, 1)))
    steps = {name: contender.run for name, contender in contenders.items()}
    for name, flax_fp8 in (("plain bf16", False), ("Flax FP8", True)):
        for form, scan in (("scanned", True), ("unrolled", False)):
            steps[f"{name}, {form}"] = plain_step(
                base.model, jax.device_put(rows), flax_fp8=flax_fp8, scan=scan
            )

    seconds = interleave(steps, args.rounds)
    print(f"Measured on {jax.devices()[0].device_kind}, jax {jax.__version__}")
    for name, times in seconds.items():
        print(f"{name:<32}{1000 * statistics.median(times):8.0f} ms")
    for a, b in RATIOS:
        low, middle, high = np.percentile(np.divide(seconds[a], seconds[b]), [25, 50, 75])
        print(f"{f'{a} / {b}':<32}{middle:8.2f} x  (quartiles {low:.2f} to {high:.2f})")


if __name__ == "__main__":
    main()
