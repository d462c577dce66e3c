"""A device's memory during a save and a load, over the state's, from compiles for H100s.

It needs the cuda extra.
"""

import os

os.environ["JAX_PLATFORMS"] = "cpu"

from fp8train.parallel.placement import shard_bytes
from fp8train.runs.settings import load_config
from fp8train.tools.verify.footprint import load_bytes, save_bytes
from fp8train.tools.verify.target import compile_only_mesh
from fp8train.training.build import build_program

RUNS = [
    "model=llama_8b mesh=8x1",
    "model=llama_70b mesh=32x1",
    "model=llama_70b mesh=8x4",
    "model=llama_8b mesh=8x1 precision=scalify",
    "model=llama_8b mesh=8x1 optimizer=sgd",
]


def main() -> None:
    print("state GiB    save    load")
    for run in RUNS:
        config = load_config([*run.split(), "batch_size=32", "kernels=xla"])
        config = config.resolved(steps=1000, tokenizer_size=256)
        program = build_program(config, compile_only_mesh(config.hardware, config.mesh_shape))
        state = shard_bytes(program.state_shapes)
        save, load = save_bytes(program) / state, load_bytes(program) / state
        print(f"{state / 2**30:9.1f}  {save:.3f}x  {load:.3f}x  {run}", flush=True)


if __name__ == "__main__":
    main()
