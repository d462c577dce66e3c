"""`plan`'s predicted speeds against real runs, and the time and memory that planning takes."""

import os
import resource
import subprocess
import sys
import time

os.environ["JAX_PLATFORMS"] = "cpu"

from fp8train.tools.plan.request import read_request
from fp8train.tools.plan.search import estimate
from fp8train.tracking.console import say, say_table

_NODE = "model=llama_8b seq_len=8192 mesh=8x1 rules=fsdp"
_HBM2E = "hardware.memory_bytes=96e9 hardware.memory_bytes_per_second=2.4e12"
_TITAN = f"{_NODE} {_HBM2E} batch_size=16 accumulate=1 model.remat=dots"
# Those cards were capped at 500 W, of 700. That their peaks fall in proportion is only a guess.
_CAPPED = f"{_TITAN} hardware.bf16_tflops={989 * 5 / 7} hardware.fp8_tflops={1979 * 5 / 7}"
_A100S = "hardware=a100 precision=bf16 seq_len=8192 mesh=64x1 rules=fsdp batch_size=64 accumulate=1"

# Tokens a second on each GPU, by other trainers. From docs/performance-summary.md of
# NVIDIA-NeMo/Megatron-Bridge, and docs/performance.md of pytorch/torchtitan. No factor uses them.
PUBLISHED = [
    ("Megatron-Bridge, FP8", f"{_NODE} batch_size=128 accumulate=16 model.remat=none", 14_451),
    ("torchtitan, FP8", _TITAN, 8_532),
    ("torchtitan, bf16", f"{_TITAN} precision=bf16", 6_667),
    ("torchtitan, FP8, peaks x 5/7", _CAPPED, 8_532),
    ("torchtitan, bf16, peaks x 5/7", f"{_CAPPED} precision=bf16", 6_667),
    # From an earlier version of torchtitan's page, which does not say what joins the nodes.
    ("torchtitan, 8B, 64 A100s", f"{_A100S} model=llama_8b model.remat=dots", 2_973),
    ("torchtitan, 70B, 64 A100s", f"{_A100S} model=llama_70b model.remat=full", 331),
]

_FOUR = "model=llama_8b model.layers=4 seq_len=8192 batch_size=2 accumulate=1 model.remat=none"

# This trainer's own steps on one GPU, in seconds.
MEASURED = [
    ("H200 bf16", f"{_FOUR} hardware=h200 precision=bf16 kernels=xla", 0.3107),
    ("H200 fp8", f"{_FOUR} hardware=h200 kernels=pallas", 0.2374),
    ("H200 fp8 xla", f"{_FOUR} hardware=h200 kernels=xla", 0.2477),
]

LARGE = "model=llama_70b devices=512 hardware=h100 batch_size=1024 seq_len=8192"


def predict(overrides: str) -> tuple[float, float]:
    """The step's seconds, and the tokens a second on each GPU."""
    request = read_request(overrides.split())
    (candidate,) = request.space.candidates(request.devices)
    seconds, config = estimate(request.space, candidate).timing.seconds, request.space.config
    return seconds, config.batch_size * config.seq_len / seconds / request.devices


def main() -> None:
    start = time.perf_counter()
    command = [sys.executable, "-m", "fp8train", "plan", *LARGE.split()]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    say(
        f"plan {LARGE}: {time.perf_counter() - start:.1f} s, "
        f"{used.ru_utime + used.ru_stime:.1f} s of CPU, {used.ru_maxrss * 1024 / 1e9:.2f} GB\n"
    )

    rows = []
    for name, overrides, real in PUBLISHED:
        speed = predict(overrides)[1]
        rows.append([name, f"{real:,}", f"{speed:,.0f}", f"{speed / real - 1:+.1%}"])
    say_table(["published run", ">tokens/s a GPU", ">predicted", ">error"], rows)
    rows = []
    for name, overrides, measured in MEASURED:
        seconds = predict(overrides)[0]
        error = f"{seconds / measured - 1:+.1%}"
        rows.append([name, f"{1000 * measured:,.1f}", f"{1000 * seconds:,.1f}", error])
    say_table(["measured step", ">ms", ">predicted", ">error"], rows)


if __name__ == "__main__":
    main()
