"""Keeps the trials' verdicts on disk, for one kind of card and the installed versions."""

import contextlib
import functools
import hashlib
import importlib.metadata
import json
from pathlib import Path
from typing import Any

from fp8train.files import default_cache_dir, read_object, write_atomically
from fp8train.kernels.trials.trial import Trial, Verdict

_DRIVER = Path("/proc/driver/nvidia/version")


class VerdictCache:
    """A folder of the cache, with a file for each trial. One that cannot be written stays empty."""

    def __init__(self, device: Any) -> None:
        self.folder = default_cache_dir() / "kernels" / _digest(device.device_kind, *versions())

    def get(self, trial: Trial) -> Verdict | None:
        with contextlib.suppress(OSError, KeyError, TypeError):
            verdict = Verdict(**read_object(self._path(trial))["verdict"])
            if verdict.fault or verdict.seconds or not trial.timed:
                return verdict
        return None

    def keep(self, trial: Trial, verdict: Verdict) -> None:
        text = json.dumps({"trial": trial.key, "verdict": verdict._asdict()}, indent=2)
        with contextlib.suppress(OSError):
            self.folder.mkdir(parents=True, exist_ok=True)
            write_atomically(self._path(trial), text + "\n")

    def _path(self, trial: Trial) -> Path:
        return self.folder / f"{_digest(trial.key)}.json"


@functools.cache
def versions() -> tuple[str, ...]:
    """List what may change a verdict: JAX, NVIDIA's libraries and driver, and our kernels."""
    installed = {f"{x.name}=={x.version}" for x in importlib.metadata.distributions()}
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    texts = (path.read_text("utf-8") for path in (*sources, *filter(Path.exists, [_DRIVER])))
    return (*sorted(x for x in installed if x.startswith(("jax", "nvidia"))), _digest(*texts))


def _digest(*texts: str) -> str:
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()[:16]
