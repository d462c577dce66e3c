"""Trains the pairs of a comparison, each run in a folder of its own, and resumes them."""

import contextlib
import json
import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

from fp8train.config.changes import changes
from fp8train.config.schema import Config
from fp8train.config.stored import config_today
from fp8train.errors import Diverged, UsageError
from fp8train.files import read_object, write_atomically
from fp8train.inference.samples import Sampler
from fp8train.tools.report.runs import COMPARISON
from fp8train.training.run import train

# Settings that may change while a comparison is under way: they leave what is judged as it is.
_FREE = {"run_dir", "mesh", "rules", "hardware", "checkpoint"}
_FREE |= {"profile", "compile_cache", "plugins", "trackers", "blanks"}


class Baseline(NamedTuple):
    """The settings in which the baseline's runs may differ from the recipe's."""

    precision: Any  # the whole section
    compact: bool = False

    def of(self, config: Config) -> Config:
        """Return the baseline's config."""
        return config.having({"precision": self.precision, "optimizer.compact": self.compact})


def _judged(config: dict[str, Any], baseline: Baseline) -> dict[str, Any]:
    settings = {key: value for key, value in config.items() if key not in _FREE}
    settings.get("data", {}).pop("cache_dir", None)
    return json.loads(
        json.dumps(
            settings | {"baseline": baseline.precision, "compact_baseline": baseline.compact}
        )
    )


class Comparison:
    """A folder of paired runs."""

    def __init__(self, folder: Path, config: Config, baseline: Baseline) -> None:
        if config.guard.action != "off":  # The recipe is judged as it is.
            config = replace(config, guard=replace(config.guard, action="warn"))
        self.folder, self.config, self._baseline = folder, config, baseline
        self._settings = _judged(asdict(config), baseline)
        record = read_object(folder / COMPARISON)
        self.earlier_result: dict[str, Any] | None = record.get("result")
        begun = any(folder.glob("*/metrics.jsonl"))
        if (folder / "config.yaml").exists() or (begun and not record):
            raise UsageError(f"{folder} holds runs, but no comparison. Choose a new run_dir.")
        if begun and (differences := changes(self._today(record), self._settings)):
            raise UsageError(
                f"{folder} holds another comparison. Restore these settings, or choose a new "
                "run_dir:\n  " + "\n  ".join(differences)
            )
        self.record(None)

    def _today(self, record: dict[str, Any]) -> dict[str, Any]:
        """Return the stored settings, with defaults for the keys that their release lacked."""
        stored = dict(record.get("settings", {}))
        baseline = Baseline(stored.pop("baseline", None), stored.pop("compact_baseline", False))
        free = {key: value for key, value in asdict(self.config).items() if key in _FREE}
        return _judged(config_today(stored | free), baseline)

    def record(self, result: dict[str, Any] | None) -> None:
        content = {"settings": self._settings, "result": result}
        write_atomically(self.folder / COMPARISON, json.dumps(content, indent=2) + "\n")

    def run_dir(self, arm: str, seed: int) -> Path:
        return self.folder / f"{arm}_seed{seed}"

    def pair(self, index: int) -> dict[str, Any]:
        """Train one pair, and return its final validation losses. A recipe that diverged has None.

        A pair shares a seed, and so the first weights and the batches.
        """
        config = replace(self.config, seed=self.config.seed + index)
        recipe = self._final_loss("recipe", config)  # First: a mistake in it shows at once.
        baseline = self._final_loss("baseline", self._baseline.of(config))
        if baseline is None:
            raise Diverged(
                f"the baseline diverged in {self.run_dir('baseline', config.seed)}, so there is "
                "nothing to compare with. Lower optimizer.lr, and choose a new run_dir."
            )
        return {"seed": config.seed, "baseline": baseline, "recipe": recipe}

    def _final_loss(self, arm: str, config: Config) -> float | None:
        run = self.run_dir(arm, config.seed)
        if read_object(run / "summary.json").get("status") not in ("finished", "diverged"):
            with contextlib.redirect_stdout(sys.stderr), contextlib.suppress(Diverged):
                train(replace(config, run_dir=str(run)), Sampler, advise=False)
        summary = read_object(run / "summary.json")
        return summary["val_loss"] if summary["status"] == "finished" else None
