"""Small configs, data and runners that many tests share."""

import contextlib
import io
import json
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jax.extend.core import jaxprs_in_params
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fp8train.cli.main import main
from fp8train.parallel.devices import local_mesh
from fp8train.runs.checkpoint.assembly import Assembly
from fp8train.runs.checkpoint.items import stored_slots
from fp8train.runs.checkpoint.staging import Staging
from fp8train.runs.settings import load_config
from fp8train.runs.state import is_calibrated
from fp8train.training.build import build_program

ROOT = Path(__file__).parents[1]
SMALL = ["model.layers=2", "model.width=32", "batch_size=8", "seq_len=16"]


def prose(characters):
    """Text with something to learn, made without any library's random stream."""
    words = ["scale", "tensor", "the", "of", "a", "gradient", "rounds", "to", "eight", "bits"]
    picks = (
        words[(n * n + n // 7) % 97 % 10] + (".\n" if n % 9 == 8 else " ")
        for n in range(characters)
    )
    return "".join(picks)[:characters]


class Outcome(NamedTuple):
    code: int
    out: str
    err: str


def run_command(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            main([str(argument) for argument in arguments])
        except SystemExit as exit:
            return Outcome(exit.code or 0, out.getvalue(), err.getvalue())


def read_metrics(run):
    return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def read_summary(run):
    return json.loads(Path(run, "summary.json").read_text())


def curve(run):
    """Everything logged that does not depend on the clock."""
    keys = ("step", "loss", "grad_norm", "lr", "val_loss")
    return [[row.get(key) for key in keys] for row in read_metrics(run)]


def scalars(run):
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    return {tag: events.Scalars(tag) for tag in events.Tags()["scalars"]}


def equations(jaxpr):
    """At every depth, those whose results are used."""
    used = set(map(id, jaxpr.outvars))
    for eqn in reversed(jaxpr.eqns):
        if any(id(var) in used for var in eqn.outvars):
            used.update(map(id, eqn.invars))
            yield eqn
            for inner in jaxprs_in_params(eqn.params):
                yield from equations(inner)


def snapshot(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock")
    return {path: path.read_bytes() for path in files}


def small_config(*overrides):
    config = load_config([*SMALL, "steps=20", *overrides])
    return config.resolved(steps=config.steps, tokenizer_size=256)


def small_program(*overrides):
    config = small_config(*overrides)
    return build_program(config, local_mesh(config.mesh_shape or (1, 1)))


def batch_for(program, step=0):
    shape = program.batch_shape
    text = np.frombuffer(prose((step + 1) * shape.size).encode(), np.uint8)[-shape.size :]
    return program.place(text.astype(np.int32))


def started(program):
    """A calibrated first state."""
    if is_calibrated(state := program.init()):
        return state
    return state._replace(scales=program.calibrate(state, batch_for(program)))


def check_that_a_bad_step_is_skipped(program):
    """A step that is not finite leaves the weights and the optimizer's state as they were."""
    state = program.step(started(program), program.empty_window(), batch_for(program))[0]
    weights = state.weights | {"final_norm.weight": state.weights["final_norm.weight"] * np.inf}
    state = state._replace(weights=weights)
    before = jax.tree.map(np.array, state[:2])
    after = program.step(state, program.empty_window(), batch_for(program))[0]
    jax.tree.map(np.testing.assert_array_equal, jax.tree.map(np.array, after[:2]), before)
    assert int(after.counters.skipped) == 1


def through_the_host(program, state):
    """The state as a save and a load would leave it, with no file between them."""
    items = Staging(program)(stored_slots(program, state))

    def read(shapes):
        return {
            item: {
                n: jax.device_put(np.asarray(items[item][n]), x.sharding) for n, x in some.items()
            }
            for item, some in shapes.items()
        }

    return Assembly(program)(read, items)


def train_steps(program, steps):
    """The last state, and each step's loss."""
    state, window, losses = started(program), program.empty_window(), []
    for step in range(steps):
        state, window, metrics = program.step(state, window, batch_for(program, step))
        losses.append(float(metrics.loss))
    return state, losses
