"""Small data, a reward and a started program, for the tests of the objectives."""

import json
from pathlib import Path

from fp8train.parallel.devices import local_mesh
from fp8train.runs.settings import load_config
from fp8train.training.build import build_program, with_frozen
from fp8train.training.resolve import resolve

WORDS = [
    "sky",
    "sea",
    "stone",
    "fire",
    "rain",
    "wind",
    "snow",
    "sand",
    "leaf",
    "moon",
    "star",
    "ice",
]
PAIRS = [
    {"prompt": f"{x}:", "chosen": f" {x[: n % 3 + 1]}!", "rejected": f" {n}"}
    for n, x in enumerate(WORDS)
]
PROMPTS = [{"prompt": f"{x}:"} for x in WORDS]
REWARD = "objective.rewards=[tests.objectives.made.low]"


def low(completion_ids, **_):
    """The share of an answer's tokens that lie in the lower half of the bytes."""
    return [sum(token < 128 for token in ids) / len(ids) for ids in completion_ids]


def said(role, content):
    return {"role": role, "content": content}


def swap_two_tokens(folder):
    """Make a model's tokenizer another one."""
    definition = json.loads((path := folder / "tokenizer.json").read_text())
    definition["model"]["vocab"] |= {"a": 98, "b": 97}
    path.write_text(json.dumps(definition))


def begun(*overrides):
    """Return a new run's program, driver and state, and its progress."""
    config = load_config(["steps=4", *overrides])
    resolved = resolve(config, mesh := local_mesh(config.mesh_shape or (1, 1)))
    program, first = build_program(resolved.config, mesh), resolved.beginning
    state = with_frozen(program, first.state(program) or program.init(), first.base())
    driver = program.objective.driver(program, resolved.inputs.data, Path())
    return program, driver, state, first.progress
