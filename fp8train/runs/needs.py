"""Tells the user which plugins a run folder needs. It names them, and imports none."""

import contextlib
import shlex
from collections.abc import Iterator
from pathlib import Path

from fp8train.config.registry import MIXERS, OBJECTIVES, Unregistered
from fp8train.errors import UsageError
from fp8train.hub import local_path
from fp8train.models.family import FAMILIES
from fp8train.optim.registry import OPTIMIZERS
from fp8train.runs.folder import stored_config


def require_plugins(run_dir: str) -> None:
    """Refuse to go on with a run that names something which no loaded plugin registers."""
    run = local_path(run_dir)
    if not (stored := stored_config(run)).get("plugins"):
        return
    from fp8train.precision.recipe import build_recipe  # Only such a run waits for JAX here.

    with naming_plugins(run, flags=False):
        for mixer in stored["model"].get("mixers", ()):
            MIXERS.check(mixer, "model.mixers")
        OBJECTIVES.check(stored.get("objective", {}).get("name", "next_token"), "objective.name")
        build_recipe(stored["precision"])
        OPTIMIZERS.check(stored["optimizer"]["name"], "optimizer.name")
        if family := stored["model"].get("family"):
            FAMILIES.check(family, "model.family")


@contextlib.contextmanager
def naming_plugins(run: Path | None, *, flags: bool = True) -> Iterator[None]:
    """Where a name is not registered, say which plugins `run` was trained with."""
    try:
        yield
    except Unregistered as error:
        if not (run and (plugins := stored_config(run).get("plugins"))):
            raise
        names = list(map(str, plugins if isinstance(plugins, list | tuple) else [plugins]))
        words = [word for name in names for word in ("--plugin", name)]
        fix = shlex.join(words if flags else [f"plugins=[{','.join(names)}]"])
        raise UsageError(
            f"{run} needs {error.what}, which comes from a plugin that is not loaded. If you trust "
            f"the code that it was trained with, pass {fix}"
        ) from error
