"""Reads which tokens a run has begun on, before its data is opened."""

import contextlib
from pathlib import Path
from typing import Any

from fp8train.data.sources import Begun
from fp8train.errors import Failure
from fp8train.parallel.cluster.group import current_group
from fp8train.runs.checkpoint.manifest import read_manifest
from fp8train.runs.checkpoint.store import list_checkpoints
from fp8train.runs.folder import RunFolder


def begun_on(run_dir: str | None) -> Begun | None:
    """The digests that the run in `run_dir` has recorded. None if it has no checkpoint of text."""
    data, held_out = current_group().decide(lambda: _recorded(run_dir))
    if "sources" not in data:
        return None
    digests = {(name, False): source["content"] for name, source in data["sources"].items()}
    return Begun(
        digests | {(name, True): x for name, x in held_out.items()}, data.get("pack", False)
    )


def _recorded(run_dir: str | None) -> tuple[dict[str, Any], dict[str, str]]:
    run = Path(run_dir or "").expanduser()
    for checkpoint in reversed(list_checkpoints(run).values()) if run_dir else ():
        with contextlib.suppress(Failure):  # A resume says what is wrong with it.
            held_out = RunFolder(run).inputs().get("held_out", {})
            return read_manifest(checkpoint).identity["data"], held_out
    return {}, {}
