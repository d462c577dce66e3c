"""GRPO's mismatch between sampler and trainer, beside that of a bf16 trainer on the same samples.

The prompts are lines of Shakespeare. Any adapters get small random values, as after some steps.
It takes overrides of `experiment=grpo`.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks.prompts import REWARD, write_prompts
from fp8train.parallel.devices import local_mesh
from fp8train.runs.settings import load_config
from fp8train.runs.state import TrainState
from fp8train.training.build import build_program, with_frozen
from fp8train.training.resolve import Resolved, resolve
from fp8train.training.step import Program

SETTINGS = ("experiment=grpo", REWARD, "steps=1")
SIZES = ("batch_size=8", "objective.group=2", "objective.max_tokens=256", "seq_len=272")


def first_state(program: Program, resolved: Resolved) -> TrainState:
    assert resolved.beginning
    state, rng = resolved.beginning.state(program) or program.init(), np.random.default_rng(0)
    weights = {
        name: x if x.any() else x + rng.normal(0, 2e-3, x.shape).astype(x.dtype)
        for name, x in state.weights.items()
    }
    return with_frozen(program, state._replace(weights=weights), resolved.beginning.base())


def mismatch(program: Program, state: TrainState, batch: Any) -> float:
    """Return the `sampler_kl` that a real step logs."""
    return jax.device_get(program.step(state, program.empty_window(), batch)[2]).of("sampler_kl")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*")
    with tempfile.TemporaryDirectory() as folder:
        path = write_prompts(Path(folder))
        config = load_config(
            [*SETTINGS, *SIZES, f"data.path={path}", *parser.parse_args().overrides]
        )
        resolved = resolve(config, mesh := local_mesh(config.mesh_shape or (1, 1)))
    program, data = build_program(resolved.config, mesh), resolved.inputs.data
    driver, state = program.objective.driver(program, data, Path()), first_state(program, resolved)
    prompts = driver.place(data.batch(data.start(), config.batch_size)[0][:: driver.group])
    state, batch = driver.calibrated(1, state, prompts, driver.batch(1, state, prompts))
    tokens = driver.figures["answer_tokens"]
    print(f"{config.batch_size} answers of {tokens:.0f} tokens, on {program.device.device_kind}")
    ours = mismatch(program, state, batch)
    print(f"this recipe's trainer  {ours:.5f}", flush=True)
    wide = build_program(resolved.config.in_high_precision("bfloat16"), mesh)
    theirs = mismatch(wide, first_state(wide, resolved), batch)
    print(f"a bf16 trainer         {theirs:.5f}\nratio                  {ours / theirs:.3f}")


if __name__ == "__main__":
    main()
