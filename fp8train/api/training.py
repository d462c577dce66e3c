"""`train`, and the `Run` that it returns."""

import io
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from fp8train.api.calls import PathLike, folder_name, python_call
from fp8train.config.compose import compose, explain_hydra_errors
from fp8train.config.keywords import as_overrides
from fp8train.config.parse import convert
from fp8train.config.schema import Config
from fp8train.errors import UsageError
from fp8train.files import read_object, read_steps
from fp8train.parallel.cluster.place import COUNT, find_place
from fp8train.runs.mirror.restore import restore
from fp8train.runs.settings import load_config
from fp8train.tracking.trackers.jsonl import METRICS


@dataclass(frozen=True)
class Run:
    """A run as `train` left it. It serves as a path, and a notebook shows its loss curve.

    `path` is its folder, `summary` its summary.json, and `metrics` the rows of its metrics.jsonl.
    """

    path: Path
    summary: dict[str, Any] = field(repr=False)
    metrics: list[dict[str, Any]] = field(repr=False)

    def __fspath__(self) -> str:
        return str(self.path)

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        from matplotlib.figure import Figure  # Not `pyplot`, which would keep the figure.

        figure, picture = Figure(figsize=(6.4, 3.4), layout="constrained"), io.BytesIO()
        axes = figure.subplots()
        for key, label, marker in (("loss", "training", ""), ("val_loss", "validation", "o")):
            if points := [(x["step"], x[key]) for x in self.metrics if x.get(key) is not None]:
                axes.plot(*zip(*points, strict=True), marker=marker, label=label)
                axes.legend(frameon=False)
        axes.set(xlabel="step", ylabel="loss")
        axes.set_title(self.path.name, parse_math=False)
        axes.locator_params("x", integer=True)
        axes.grid(alpha=0.3)
        figure.savefig(picture, format="png", dpi=200)
        return picture.getvalue(), {"width": 640}


@python_call()
def train(*overrides: str, config_dir: PathLike | None = None, **settings: Any) -> Run:
    """Train a model, or resume the run in `run_dir`, and return the `Run`.

    `overrides` are as on the command line. Each keyword is an override too, with a Python value,
    and a dict sets keys of a section. `config_dir` is a folder of your own configs.

    Wrong input raises `UsageError`, and a run that cannot go on raises `Diverged`. After an
    interrupt it saves a checkpoint, and then raises `KeyboardInterrupt`.

        run = fp8train.train("data.path=corpus.txt", steps=200, optimizer={"lr": 1e-3})
        print(run.path, run.summary["val_loss"], run.metrics[-1]["loss"])
    """
    if place := find_place(os.environ):  # When one fails, the others can only be made to exit.
        raise UsageError(
            f"this is one of {place.count} processes, and from Python a run has one. Start the "
            f"command `fp8train train` on each, or set {COUNT}=1 to train alone."
        )
    asked, folder = as_overrides(overrides, settings), folder_name(config_dir)
    url, run_dir = mirror_and_folder(compose(asked, folder)[0])
    if url and (restored := restore(url, run_dir)) != run_dir:
        asked = [*asked, f"run_dir={restored}"]
    path = train_config(load_config(asked, folder))
    return Run(path, read_object(path / "summary.json"), list(read_steps(path / METRICS)))


def mirror_and_folder(composed: DictConfig) -> tuple[str | None, str | None]:
    """Read `checkpoint.mirror` and `run_dir`. The other settings may depend on what they hold."""
    with explain_hydra_errors():
        url, run_dir = (
            convert(str | None, OmegaConf.select(composed, key), key)
            for key in ("checkpoint.mirror", "run_dir")
        )
    return url, run_dir


def train_config(config: Config) -> Path:
    """Train with a config that is loaded already, and return the run's folder."""
    from fp8train.inference.samples import Sampler  # JAX takes seconds. A typo need not wait.
    from fp8train.training import run

    return run.train(config, Sampler)
