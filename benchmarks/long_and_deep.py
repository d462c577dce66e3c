"""Peak memory against the length, and compile time against the depth, from compiles for H100s.

It needs the cuda extra.
"""

import os
import time

os.environ["JAX_PLATFORMS"] = "cpu"

from fp8train.config.compose import load_config
from fp8train.training.verify import verify

NODE = ["model=llama_8b", "mesh=8x1", "batch_size=8"]


def peak(*overrides: str) -> float:
    gib = verify(load_config(overrides)).report["peak_bytes"] / 2**30
    print(f"{gib:7.1f} GiB  {' '.join(overrides)}", flush=True)
    return gib


def main() -> None:
    saving_all = [*NODE, "seq_len=4096", "model.remat=none"]
    bf16, fp8 = (peak(*saving_all, f"precision={recipe}") for recipe in ("bf16", "fp8"))
    print(f"fp8 / bf16: {fp8 / bf16:.2f}")

    short, middle, long = (
        peak(*NODE, "model.remat=dots", f"seq_len={n}") for n in (4096, 16384, 32768)
    )
    slopes = (middle - short) / 12, (long - middle) / 16
    print(f"MiB for each further token: {slopes[0]:.2f}, then {slopes[1]:.2f}")
    peak("experiment=llama_8b_8k")

    seconds = []
    for layers in (8, 80):
        start = time.perf_counter()
        verify(load_config([*NODE, "seq_len=4096", f"model.layers={layers}"]))
        seconds.append(time.perf_counter() - start)
    ratio = seconds[1] / seconds[0]
    print(f"8 and 80 layers: {seconds[0]:.1f} and {seconds[1]:.1f} s, {ratio:.2f} x")


if __name__ == "__main__":
    main()
