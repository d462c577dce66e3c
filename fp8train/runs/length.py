"""A run's last step, which under `epochs` or `tokens` depends on what it has seen. Needs no JAX."""

from collections.abc import Mapping
from typing import Any

from fp8train.config import limits
from fp8train.config.schema import Config
from fp8train.errors import UsageError
from fp8train.runs.checkpoint.manifest import Progress


def last_step(
    config: Config, epoch_rows: int, progress: Progress, earlier: Mapping[str, Any] | None = None
) -> int:
    """Find the run's last step, which may be past, if it goes on from `progress` with this batch.

    A run that has spent its budget under its `earlier` settings is not extended by a smaller batch.
    """
    budget = {"tokens": config.tokens, "epochs": config.epochs, "steps": progress.step}
    if earlier and (config.tokens or config.epochs) and budget.items() <= earlier.items():
        return progress.step
    if config.tokens:
        left = (config.tokens - progress.tokens(config.seq_len)) // config.seq_len
    elif config.epochs:
        rows = config.epochs * epoch_rows
        fix = "Lower epochs, or raise batch_size."
        limits.refuse_above(limits.STEPS, rows / config.batch_size, "epochs makes {} steps", fix)
        left = int(rows) - sum(progress.rows.values())
    else:
        assert config.steps
        return config.steps
    steps = progress.step + left // config.batch_size
    if config.epochs and not (steps or progress.step):
        raise UsageError(
            f"epochs={config.epochs:g} is {left:,} rows of this data, which is less than one batch "
            f"of {config.batch_size:,}. Lower batch_size or seq_len, or raise epochs."
        )
    # A budget of fewer tokens than a batch gets one step, and has that much.
    return max(steps, 1) if progress.step <= 1 and steps >= 0 else steps


def check_length(
    config: Config, epoch_rows: int, progress: Progress, whose: str, more: int
) -> None:
    """Refuse a length that leaves fewer than `more` steps after `progress`."""
    if last_step(config, epoch_rows, progress) >= progress.step + more:
        return
    key, unit = config.length_key, f"{progress.tokens(config.seq_len):,} tokens"
    if key == "epochs":
        unit = f"{sum(progress.rows.values()) / epoch_rows:.4g} epochs"
    seen = "" if key == "steps" else f", after {unit}"
    given = f"{key}={getattr(config, key)}"
    raise UsageError(
        f"{whose} is already at step {progress.step}{seen}, so {given} leaves the branch no "
        f"step. Raise {key}: it counts from the parent's start."
        if more
        else f"{whose} is already at step {progress.step}{seen}, past {given}. Pass "
        f"steps={progress.step} or more, or choose a new run_dir."
    )
