"""How long a save holds up training, beside a plain copy of the state and the whole save.

python -m benchmarks.checkpoint_pause [KEY=VALUE ...]
"""

import collections
import statistics
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

from fp8train.parallel.devices import local_mesh
from fp8train.runs.checkpoint.manifest import Manifest, Progress
from fp8train.runs.checkpoint.writer import CheckpointWriter
from fp8train.runs.settings import load_config
from fp8train.training.build import build_program

ROUNDS = 5


def main() -> None:
    config = load_config(["model.layers=4", "model.width=512", "checkpoint.keep=1", *sys.argv[1:]])
    config = config.resolved(steps=100, tokenizer_size=256)
    program = build_program(config, local_mesh(config.mesh_shape))
    state = program.init()
    # Moments of zero would compress to nothing.
    state = state._replace(optimizer=state.optimizer._replace(mu=state.weights, nu=state.weights))
    size = sum(x.nbytes for x in jax.tree.leaves(state))

    pinned = jax.tree.map(lambda x: x.sharding.with_memory_kind("pinned_host"), state)
    seconds = collections.defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        writer = CheckpointWriter(Path(folder), program, Manifest({}, {}, {}), config.checkpoint)
        for step in range(ROUNDS + 1):  # The first round compiles.
            fresh = jax.block_until_ready(jax.tree.map(lambda x: x.copy(), state))
            times = [time.perf_counter()]
            jax.tree.map(np.array, fresh)
            times.append(time.perf_counter())
            jax.block_until_ready(jax.device_put(fresh, pinned, may_alias=False))
            times.append(time.perf_counter())
            writer.save(state, Progress(step, {}))
            times.append(time.perf_counter())
            writer.wait()
            seconds["a plain copy to the host"].append(times[1] - times[0])
            seconds["JAX's, to pinned memory"].append(times[2] - times[1])
            seconds["the pause of a save"].append(times[3] - times[2])
            seconds["the whole save"].append(time.perf_counter() - times[2])
        writer.close()

    print(f"{size / 2**20:,.0f} MiB on {program.device.device_kind}, median of {ROUNDS}:")
    medians = {name: statistics.median(each[1:]) for name, each in seconds.items()}
    for name, median in medians.items():
        print(f"  {name:<26}{median:7.3f} s  {median / medians['the pause of a save']:5.2f}x")


if __name__ == "__main__":
    main()
