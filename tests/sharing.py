"""Lets equal `Program`s share their jitted functions, and commands their parsed configs.

The programs are tiny, so tracing and lowering them is most of a test's time, and JAX's compilation
cache spares neither. A test that patches what a program traces must not share.
"""

import contextlib
import functools
import pickle
from dataclasses import asdict
from pathlib import Path
from unittest import mock

import hydra
import jax
from omegaconf import OmegaConf

from fp8train.config.changes import flatten
from fp8train.config.compose import CONFIG_DIR
from fp8train.training.step import Program

# The settings that no function reads, and the further ones that a pass with no update ignores.
_UNREAD = (
    *("run_dir", "init_from", "branch_from", "model.pretrained", "lora.base_path", "blanks"),
    *("data.path", "data.val_path", "data.tokenizer", "data.cache_dir", "mesh"),
    *("log", "eval", "checkpoint", "diagnostics", "guard"),
)
_UPDATING = ("steps", "seed", "optimizer", "max_skipped_steps")
_PASSES = ("calibrate", "evaluate", "survey", "diagnose")


@functools.lru_cache(128)  # Each keeps its executables in memory.
def _shared(key):
    """An empty dictionary at first, in which the key's function is then kept."""
    return {}


def _key(program, name):
    ignored = tuple(f"{key}." for key in _UNREAD + _UPDATING * (name in _PASSES))
    settings = flatten(asdict(program.config))
    read = {key: x for key, x in settings.items() if not f"{key}.".startswith(ignored)}
    watched = name not in _PASSES and program.config.guard.action != "off"
    return name, repr(read), watched, program.layout.mesh, program.device, repr(program.backend)


@contextlib.contextmanager
def sharing():
    """Give each new `Program` the functions of the first one that had its settings."""
    build = Program.__init__

    def build_and_share(program, *arguments, **options):
        build(program, *arguments, **options)
        for name, function in list(vars(program).items()):
            if isinstance(function, jax.stages.Wrapped):
                setattr(program, name, _shared(_key(program, name)).setdefault(name, function))

    with mock.patch.object(Program, "__init__", build_and_share):
        yield


def parse_shipped_configs_once():
    """Keep our YAML files and Hydra's, which every command parses. Each use gets its own copy."""
    load, shipped = OmegaConf.load, (str(CONFIG_DIR), str(Path(hydra.__file__).parent))
    parsed = functools.cache(lambda name: pickle.dumps(load(name)))

    def load_once(file):
        name = str(getattr(file, "name", "")) if hasattr(file, "read") else ""
        return pickle.loads(parsed(name)) if name.startswith(shipped) else load(file)

    OmegaConf.load = staticmethod(load_once)
