"""MLflow."""

import os
import re
from pathlib import Path
from typing import Any

from fp8train.files import write_atomically
from fp8train.tracking.outbox import Client, Outbox
from fp8train.tracking.tracker import register_tracker


class _Run:
    def __init__(self, box: Path, title: str, config: dict[str, Any]) -> None:
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")  # The sender tries again.
        import mlflow.entities

        self._client, self._metric = mlflow.MlflowClient(), mlflow.entities.Metric
        if not (box / "id").exists():
            run = self._client.create_run(self._experiment(), run_name=title)
            write_atomically(box / "id", run.info.run_id)
        self._id = (box / "id").read_text()
        known = self._client.get_run(self._id).data.params
        self._client.update_run(self._id, status="RUNNING")
        # A parameter cannot change, so one that a resume has changed becomes a tag.
        values = {_allowed(key): str(value) for key, value in config.items()}
        new = [mlflow.entities.Param(key, x) for key, x in values.items() if key not in known]
        self._client.log_batch(self._id, params=new)
        for key in (key for key, x in values.items() if known.get(key, x) != x):
            self.note(f"resumed_with/{key}", values[key])

    def _experiment(self) -> str:
        if given := os.environ.get("MLFLOW_EXPERIMENT_ID"):
            return given
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "fp8train")
        found = self._client.get_experiment_by_name(name)
        return found.experiment_id if found else self._client.create_experiment(name)

    def log(self, step: int, scalars: dict[str, float], seconds: float) -> None:
        """The store keeps equal points once, so a message that is sent again does no harm."""
        when = round(1000 * seconds)
        points = [self._metric(_allowed(tag), x, when, step) for tag, x in scalars.items()]
        self._client.log_batch(self._id, points)

    def note(self, key: str, text: str) -> None:
        self._client.set_tag(self._id, key, text)

    def close(self, *, finished: bool) -> None:
        self._client.set_terminated(self._id, "FINISHED" if finished else "KILLED")


def _allowed(key: str) -> str:
    return re.sub(r"[^\w./ -]", "_", key)


class MLflow(Outbox):
    """Logs to the store and the experiment that the `MLFLOW_` variables name."""

    name, advice = (
        "mlflow",
        "Check MLFLOW_TRACKING_URI, and that it is the store that has this run.",
    )

    @classmethod
    def connect(cls, box: Path, title: str, config: dict[str, Any]) -> Client:
        return _Run(box, title, config)


register_tracker("mlflow", MLflow)
