"""The whole step's peak memory, traffic and compile time, from compiles for H100s.

It needs the cuda extra.
"""

import argparse
import os
import time
from typing import Any

os.environ["JAX_PLATFORMS"] = "cpu"

from fp8train.runs.settings import load_config
from fp8train.tools.verify.report import verify

NODE = ["model=llama_8b", "mesh=8x1", "batch_size=8"]
LONG = [
    "model=llama_8b",
    "model.layers=2",
    "model.vocab_size=32000",
    "batch_size=1",
    "seq_len=32768",
]
CHANGES = [
    "unroll=false",
    "kernels=xla",
    "model.remat=dots",
    "precision=fp8_current",
    "precision=bf16",
]


def report(*overrides: str) -> dict[str, Any]:
    start = time.perf_counter()
    found = verify(load_config(overrides)).report
    print(
        f"{found['step_peak_bytes'] / 2**30:6.1f} GiB {found['traffic_bytes'] / 1e12:6.2f} TB "
        f"{time.perf_counter() - start:4.0f} s  {' '.join(overrides)}  ({found['kernels']})",
        flush=True,
    )
    return found


def whole_step() -> None:
    report("experiment=llama_8b_8k")
    for change in CHANGES:
        report("experiment=llama_8b_8k", change)


def length() -> None:
    reports = (report(*NODE, "model.remat=full", f"seq_len={n}") for n in (4096, 16384, 32768))
    short, middle, long = (found["step_peak_bytes"] / 2**30 for found in reports)
    slopes = (middle - short) / 12, (long - middle) / 16
    print(f"MiB for each further token: {slopes[0]:.2f}, then {slopes[1]:.2f}")


def masks() -> None:
    plain = report(*LONG)["step_peak_bytes"]
    for rows in ("data.pack=true", "model.sliding_window=4096"):
        print(f"{report(*LONG, rows)['step_peak_bytes'] / plain:.3f} x the plain step's memory")


def depth() -> None:
    for layers in (8, 48, 80):
        report(*NODE, "seq_len=4096", "model.remat=none", f"model.layers={layers}")


def main() -> None:
    parts = {part.__name__: part for part in (whole_step, length, masks, depth)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=list(parts))
    only = parser.parse_args().only
    for name in [only] if only else parts:
        parts[name]()


if __name__ == "__main__":
    main()
