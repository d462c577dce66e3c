"""How far 20 float32 steps of `tiny` differ from one device's, on each mesh and rule set.

With the argument `context`, it tries that axis on each kind of row and of mixer.
"""

import itertools
import logging
import sys

import jax
import numpy as np

from fp8train.parallel.devices import local_mesh
from fp8train.runs.settings import load_config
from fp8train.training.build import build_program
from fp8train.training.inputs import open_data

MESHES = ("4x2", "2x4", "8x1")
RULES = ("fsdp_tp", "embed_tp", "fsdp", "dp")
# The second has more devices than heads. The last splits no row, and shows what rounding does.
SPLIT_ROWS = ("{data:2,context:4}", "{context:8}", "2x1")
KINDS = (
    "data.pack=false",
    "data.pack=true",
    "model.sliding_window=9",
    "model.attention_sinks=true model.kv_heads=2 data.pack=true model.sliding_window=9",
    "model=tiny_latent",
    "model=tiny_hybrid seq_len=256 batch_size=2",
    "model=tiny_hybrid",  # A device's part is then shorter than a chunk of the delta rule.
    "model=tiny_moe",
)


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
    cases = [("1x1", RULES[0], 2), *itertools.product(MESHES, RULES, (1, 2))]
    by_kind = {"": [f"mesh={mesh} rules={rules} accumulate={n}" for mesh, rules, n in cases]}
    if sys.argv[1:] == ["context"]:
        by_kind = {kind: [f"mesh={mesh}" for mesh in SPLIT_ROWS] for kind in KINDS}
    gaps = []
    for kind, layouts in by_kind.items():
        reference = losses("mesh=1x1", *kind.split())
        for layout in layouts:
            gaps.append(np.abs(losses(*layout.split(), *kind.split()) - reference).max())
            print(f"{gaps[-1]:.1e}  {layout} {kind}", flush=True)
    print(f"Largest difference: {max(gaps):.1e} ({jax.default_backend()}, jax {jax.__version__})")


if __name__ == "__main__":
    main()
