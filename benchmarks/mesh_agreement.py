"""How far 20 float32 steps of `tiny` differ from one device's, on each mesh and rule set."""

import itertools
import logging

import jax
import numpy as np

from fp8train.parallel.devices import local_mesh
from fp8train.runs.settings import load_config
from fp8train.training.build import build_program
from fp8train.training.inputs import open_data

MESHES = ("4x2", "2x4", "8x1")
RULES = ("fsdp_tp", "embed_tp", "fsdp", "dp")


def losses(*overrides: str) -> np.ndarray:
    config = load_config(["precision=fp32", "steps=20", "seq_len=32", *overrides])
    config, corpus = open_data(config)
    program = build_program(config, local_mesh(config.mesh_shape))
    state, window, position = program.init(), program.empty_window(), corpus.start()
    found = []
    for _ in range(20):
        rows, position = corpus.batch(position, config.batch_size)
        state, window, metrics = program.step(state, window, program.place(rows))
        found.append(float(metrics.loss))
    return np.array(found)


def main() -> None:
    logging.disable(logging.WARNING)
    local_mesh((8, 1))
    reference = losses("mesh=1x1")
    cases = [("1x1", RULES[0], 2), *itertools.product(MESHES, RULES, (1, 2))]
    gaps = []
    for mesh, rules, accumulate in cases:
        settings = (f"mesh={mesh}", f"rules={rules}", f"accumulate={accumulate}")
        gaps.append(np.abs(losses(*settings) - reference).max())
        print(f"{' '.join(settings):<40}{gaps[-1]:.1e}", flush=True)
    print(f"Largest difference: {max(gaps):.1e} ({jax.default_backend()}, jax {jax.__version__})")


if __name__ == "__main__":
    main()
