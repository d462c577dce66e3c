"""Where a step's time goes on a GPU: each kernel's milliseconds, from a trace. Takes overrides."""

import collections
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from fp8train.parallel.devices import local_mesh
from fp8train.runs.settings import load_config
from fp8train.tools.bench.whole_step import step_contenders


def kernel_times(run: Callable[[], Any], rounds: int = 3) -> dict[str, tuple[float, float]]:
    """Each GPU kernel's launches and seconds in one call of `run`."""
    jax.block_until_ready(run())
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            for _ in range(rounds):
                jax.block_until_ready(run())
        trace = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    seconds = collections.defaultdict(list)
    streams = (line for plane in trace.planes if "GPU:0" in plane.name for line in plane.lines)
    for event in (e for stream in streams if "Stream" in stream.name for e in stream.events):
        operation = dict(event.stats).get("hlo_op", "")
        seconds[f"{operation} {event.name[:60]}"].append(event.duration_ns / 1e9)
    return {name: (len(all_) / rounds, sum(all_) / rounds) for name, all_ in seconds.items()}


def main() -> None:
    config = load_config(sys.argv[1:]).resolved(steps=100_000, tokenizer_size=256)
    contenders, _ = step_contenders({"step": config}, local_mesh(config.mesh_shape))
    times = kernel_times(contenders["step"].run)
    if not times:
        sys.exit("The trace holds no GPU kernel. This benchmark needs a GPU.")
    for name, (launches, seconds) in sorted(times.items(), key=lambda item: -item[1][1]):
        print(f"{1000 * seconds:9.3f} ms {launches:5.0f} x  {name}")


if __name__ == "__main__":
    main()
