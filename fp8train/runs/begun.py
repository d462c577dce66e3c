"""Reads what a run has begun with, which it keeps: its tokens, and values that were left open."""

import contextlib
import re
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from fp8train.config.changes import flatten
from fp8train.config.keys import FITTED, Formerly, marked
from fp8train.config.schema import AUTO, Config
from fp8train.data.sources import Begun
from fp8train.errors import Failure
from fp8train.files import read_object, read_steps
from fp8train.parallel.cluster.group import current_group
from fp8train.runs.checkpoint.manifest import read_manifest
from fp8train.runs.checkpoint.store import find_run, list_checkpoints, split_step
from fp8train.runs.folder import stored_config
from fp8train.runs.scores import INPUTS
from fp8train.tracking.trackers.jsonl import METRICS


def begun_on(run_dir: str | None) -> Begun | None:
    """Read which tokens the run in `run_dir` trains on. None if it has no checkpoint of text."""
    data, held_out = current_group().decide(lambda: _recorded(run_dir))
    if "sources" not in data:
        return None
    digests = {(name, False): source["content"] for name, source in data["sources"].items()}
    digests |= {(name, True): x for name, x in held_out.items()}
    as_cut = frozenset(x["content"] for x in data["sources"].values() if "copies" not in x)
    return Begun(digests, data.get("pack", False), data["tokenizer"], as_cut)


def begun_or_inherited(config: Config) -> Begun | None:
    """Read the run's record of its data, or else its parent's. A branch keeps the split."""
    parent = config.branch_from or config.init_from
    if (own := begun_on(config.run_dir)) or not parent:
        return own
    theirs = begun_on(str(split_step(parent)[0]))
    as_cut = theirs.as_cut if theirs and config.branch_from else frozenset()
    return theirs and replace(theirs, digests={}, as_cut=as_cut)


def as_begun(config: Config) -> Config:
    """Fill in the config's blanks as the run in its `run_dir` has them.

    A new branch on its parent's data takes the parent's sizes.
    """
    kept = current_group().decide(lambda: _kept(config))
    return config.having({key: tuple(x) if isinstance(x, list) else x for key, x in kept.items()})


def _kept(config: Config) -> dict[str, Any]:
    if (run := config.run_path) and (list_checkpoints(run) or any(read_steps(run / METRICS))):
        kept = flatten(stored_config(run))
        for key, mark in marked(Config, Formerly).items():
            if kept.get(key) != mark.default:
                kept.pop(key, None)
    elif config.branch_from:
        stored = flatten(stored_config(find_run("branch_from", config.branch_from)[0]))
        ours = flatten(asdict(config))
        same = all(stored.get(key) == ours[key] for key in ours if re.match(r"data.*path$", key))
        keys = ["optimizer.lr", *(marked(Config, FITTED) if same else ())]
        kept = {key: stored[key] for key in keys if key in stored}
    else:
        return {}
    # Gradient accumulation goes with the batch, and only with sizes that were worked out.
    other_batch = "batch_size" not in config.blanks and kept.get("batch_size") != config.batch_size
    if other_batch or not (AUTO in config.blanks or kept.get("seq_len", 0) > config.seq_len):
        kept.pop("accumulate", None)
    return {key: x for key, x in kept.items() if key in config.blanks}


def _recorded(run_dir: str | None) -> tuple[dict[str, Any], dict[str, str]]:
    run = Path(run_dir or "").expanduser()
    for checkpoint in reversed(list_checkpoints(run).values()) if run_dir else ():
        with contextlib.suppress(Failure):  # A resume says what is wrong with it.
            held_out = read_object(run / INPUTS).get("held_out", {})
            return read_manifest(checkpoint).identity["data"], held_out
    return {}, {}
