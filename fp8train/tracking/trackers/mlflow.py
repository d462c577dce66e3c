"""Sends a run's numbers to MLflow."""

import os
import re
import shlex
from pathlib import Path

from fp8train.errors import warn
from fp8train.files import write_atomically
from fp8train.tracking.mailbox import Mailbox
from fp8train.tracking.outbox import Outbox
from fp8train.tracking.tracker import RunInfo, register_tracker

_STATUSES: dict[str | None, str] = {"finished": "FINISHED", "stopped": "KILLED"}


class _MLflowRun:
    immediate = True

    def __init__(self, mailbox: Mailbox) -> None:
        box, title, config = mailbox.folder, mailbox.start["title"], mailbox.start["config"]
        if store := _own_store(box):
            os.environ["MLFLOW_TRACKING_URI"] = store
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")  # The sender tries again.
        import mlflow.entities

        self._client, self._metric = mlflow.MlflowClient(), mlflow.entities.Metric
        if not (box / "id").exists():
            run = self._client.create_run(self._experiment(), run_name=title)
            write_atomically(box / "id", run.info.run_id)
        self._id = (box / "id").read_text()
        run = self._client.get_run(self._id)
        if run.info.lifecycle_stage == "deleted":  # A sender was cut off as it abandoned it.
            self._client.restore_run(self._id)
        known = run.data.params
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
        """Record a step. The store keeps equal points once, so a repeat does no harm."""
        when = round(1000 * seconds)
        points = [self._metric(_allowed(tag), x, when, step) for tag, x in scalars.items()]
        self._client.log_batch(self._id, points)

    def note(self, key: str, text: str) -> None:
        self._client.set_tag(self._id, key, text)

    def close(self, status: str | None) -> None:
        self._client.set_terminated(self._id, _STATUSES.get(status, "FAILED"))

    def abandon(self) -> None:
        """Delete the run. MLflow only hides it, and can restore it."""
        self._client.set_terminated(self._id, "KILLED")
        self._client.delete_run(self._id)


def _own_store(box: Path) -> str | None:
    """Return a store in the run's folder, unless one is named. MLflow's own is in the cwd."""
    path = box.absolute() / "mlflow.db"
    elsewhere = (box / "id").exists() and not path.exists()  # where an earlier start made the run
    return None if os.environ.get("MLFLOW_TRACKING_URI") or elsewhere else f"sqlite:///{path}"


def _allowed(key: str) -> str:
    return re.sub(r"[^\w./ -]", "_", key)


class MLflow(Outbox):
    """Logs to the store and the experiment that the `MLFLOW_` variables name."""

    name, client = "mlflow", _MLflowRun
    advice = "Check MLFLOW_TRACKING_URI, and that it is the store that has this run."

    def __init__(self, run: RunInfo) -> None:
        if store := _own_store(run.folder / "trackers" / self.name):
            how = shlex.join(["mlflow", "ui", "--backend-store-uri", store])
            warn(f"MLFLOW_TRACKING_URI is not set. To see the run: {how}", once=True)
        super().__init__(run)


register_tracker("mlflow", MLflow)
