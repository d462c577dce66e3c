"""`train` on real text, Python's standard library: with a save and a resume, and beside bf16."""

import math
import shutil
import statistics
from pathlib import Path
from typing import Any

from benchmarks.gpu_report.setting import WRONG, Rows, Setting
from benchmarks.runs import train
from fp8train.files import read_object, read_steps

_GAP = 0.05  # the share by which the losses may differ


def _train(setting: Setting, recipe: str, steps: int) -> tuple[dict[str, Any], list[float]]:
    """The rate is constant, so that a run can be made longer. Returns its summary and losses."""
    run, whole = setting.folder / recipe, setting.size.steps
    usual = f"optimizer.schedule=constant optimizer.warmup_steps={whole // 5} log.every=1"
    usual += f" eval.every={whole} eval.max_tokens=65536 checkpoint.every={whole} checkpoint.keep=1"
    overrides = f"{setting.size.trained} {usual} precision={recipe} steps={steps}"
    return train(run, *overrides.split()), _losses(run)


def _losses(run: Path) -> list[float]:
    return [row["loss"] for row in read_steps(run / "metrics.jsonl") if "loss" in row]


def in_fp8(setting: Setting) -> Rows:
    steps = setting.size.steps
    summary, first = _train(setting, "fp8", steps // 2)
    yield "measured on", f"{summary['devices']['kind']}, with jax {summary['versions']['jax']}"
    choice = read_object(setting.folder / "fp8" / "inputs.json")["kernels"]
    yield "kernels that gave way", ", ".join(choice["fallbacks"]) or "none"
    yield "`train` in fp8, and a save", _progress(first)
    summary, losses = _train(setting, "fp8", steps)
    whole = losses[: len(first)] == first and len(losses) == steps and not summary["skipped_steps"]
    yield "a resume of it", _progress(losses) if whole else f"{WRONG}: steps are missing or skipped"
    setting.keep("fp8", {"losses": losses})
    shutil.rmtree(setting.folder / "fp8")


def beside_bf16(setting: Setting) -> Rows:
    losses = _train(setting, "bf16", setting.size.steps)[1]
    shutil.rmtree(setting.folder / "bf16")
    yield "`train` in bf16", _progress(losses)
    if narrow := setting.kept("fp8").get("losses"):
        tail = -max(len(losses) // 10, 1)
        gap = statistics.mean(narrow[tail:]) / statistics.mean(losses[tail:]) - 1
        verdict = "follows" if abs(gap) <= _GAP else WRONG
        yield "fp8's loss against bf16's, over the last tenth", f"{gap:+.2%}: {verdict}"


def _progress(losses: list[float]) -> str:
    verdict = "" if math.isfinite(losses[-1]) and losses[-1] < losses[0] else f": {WRONG}"
    return f"loss {losses[0]:.3f} at step 1, and {losses[-1]:.3f} at step {len(losses)}{verdict}"
