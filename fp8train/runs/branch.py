"""`branch_from`: where in its own data a new run goes on from its parent's checkpoint."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from fp8train.data.dataset import Fork
from fp8train.errors import UsageError, warn
from fp8train.precision.recipe import build_recipe
from fp8train.runs.checkpoint.manifest import Manifest, Progress
from fp8train.runs.checkpoint.restore import same_recipe
from fp8train.runs.checkpoint.store import split_step
from fp8train.stores.urls import cached_at

SourceIdentities = dict[str, dict[str, Any]]


def refuse_writing_in_parent(branch_from: str, run_dir: str | None, mirror: str | None) -> None:
    """Refuse a branch whose folder is its parent's or lies in it, or whose mirror is its parent."""
    if mirror and cached_at(mirror) == split_step(branch_from)[0]:
        raise UsageError(
            f"a branch never writes to its parent, and branch_from={branch_from} is its "
            "checkpoint.mirror too. Give it a mirror of its own."
        )
    parent = split_step(branch_from)[0].resolve()
    run = Path(run_dir or "runs").expanduser().resolve()
    if run.is_relative_to(parent) and (parent / "checkpoints").is_dir():
        raise UsageError(
            f"a branch never writes to its parent, and {run} is {'in ' * (run != parent)}that of "
            f"branch_from={branch_from}. Give it a run_dir of its own."
        )


def branched(progress: Progress, parent: Manifest, own: Manifest) -> Progress:
    """Translate the parent's `progress` into positions in the branch's own sources."""
    theirs, ours = _sources(parent.identity), _sources(own.identity)
    shared, fork = _shared(theirs, ours), progress.fork or Fork()
    before, now = parent.identity.get("seq_len", 1), own.identity.get("seq_len", 1)
    rows = dict.fromkeys(ours, 0) | {
        n: progress.rows[was] * before // now for n, was in shared.items()
    }

    same_mixture = before == now and len(shared) == len(theirs) == len(ours)
    same_mixture &= all(ours[name]["share"] == theirs[was]["share"] for name, was in shared.items())
    begun = {name: fork.mixed_from.get(was, 0) for name, was in shared.items()}
    names = {name: fork.shuffled_as.get(was, was) for name, was in shared.items()}
    own_fork = Fork(
        {name: n for name, n in (begun if same_mixture else rows).items() if n},
        {name: key for name, key in names.items() if key != name},
        progress.tokens(before) - sum(rows.values()) * now,
    )

    if new := [name for name in ours if name not in shared]:
        warn(f"data that the parent lacks starts at its first row: {', '.join(new)}.")
    reordering = [k for k in ("seed", "seq_len") if parent.identity.get(k) != own.identity.get(k)]
    size = "training_tokens"
    if any(ours[name].get(size) != theirs[was].get(size) for name, was in shared.items()):
        reordering.append("held-out part")
    if shared and reordering:
        warn(
            f"with another {' and '.join(reordering)} than the parent's, the rows come in another "
            "order, so the branch may meet text again that the parent has trained on."
        )
    if not same_recipe(parent.precision, build_recipe(own.precision)):
        warn("the parent's precision differs, so the branch starts with new scales.")
    return replace(progress, rows=rows, fork=None if own_fork == Fork() else own_fork)


def _sources(identity: Mapping[str, Any]) -> SourceIdentities:
    data = identity["data"]  # Images are one source.
    return data.get("sources") or {"data": {"content": data["content"], "share": 1.0}}


def _shared(theirs: SourceIdentities, ours: SourceIdentities) -> dict[str, str]:
    """Map each of our sources to the parent's with the same content. Equal names match first."""
    alike = [(a, b) for a in ours for b in theirs if ours[a]["content"] == theirs[b]["content"]]
    shared = {name: was for name, was in alike if name == was}
    for name, was in alike:
        if name not in shared and was not in shared.values():
            shared[name] = was
    return shared
