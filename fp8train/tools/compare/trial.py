"""One comparison, top to bottom: pairs until there is a verdict, then the result and the report."""

import math
import shlex
import statistics
from collections.abc import Iterator
from typing import Any

from fp8train.config.schema import Config
from fp8train.errors import Failure, UsageError, warn
from fp8train.precision.recipe import build_recipe
from fp8train.runs.folder import claim
from fp8train.tools.compare.pairs import Baseline, Comparison
from fp8train.tools.compare.suspects import remedy, suspects
from fp8train.tools.compare.verdict import CONFIDENCE, FEWEST_SEEDS, Judgement, judge
from fp8train.tools.report.page import write_report
from fp8train.tools.report.runs import LoggedRun


def compare(config: Config, baseline: Baseline, most: int, tolerance: float) -> dict[str, Any]:
    """Judge `config` against itself with the `baseline`'s settings, in up to `most` seeds."""
    same_recipe = build_recipe(config.precision) == build_recipe(baseline.precision)
    if baseline.compact and not config.optimizer.compact:
        raise UsageError("--compact-baseline is for a run with optimizer.compact=true. Drop it.")
    if same_recipe and config.optimizer.compact == baseline.compact:
        raise UsageError(
            "precision and --baseline are the same recipe, so there is nothing to compare. "
            "Change one, as in precision=fp8 --baseline bf16."
        )
    if config.checkpoint.mirror:
        raise UsageError("a mirror holds one run, and compare trains many. Drop checkpoint.mirror.")
    sources = config.data.named_sources().values()
    if config.data.val_fraction == 0 and not any(source.has_own_held_out for source in sources):
        raise UsageError("data.val_fraction=0 leaves no validation loss to compare. Raise it.")

    with claim(config.run_dir) as folder:
        comparison = Comparison(folder.path, config, baseline)
        again = shlex.quote(f"run_dir={folder.path}")
        warn(f"if this comparison is interrupted, the same command with {again} resumes it.")
        if (earlier := comparison.earlier_result) and earlier["most_seeds"] != most:
            warn(
                f"this comparison has ended once, with --seeds {earlier['most_seeds']}. A second "
                "limit is a second chance to err, so together they are only 90% sure."
            )
        pairs, judgement = _train_pairs(comparison, most, tolerance)

        runs = [
            LoggedRun(comparison.run_dir(arm, pair["seed"]))
            for arm in ("baseline", "recipe")
            for pair in pairs
        ]
        worse, finite = judgement.verdict == "worse", math.isfinite(judgement.gap)
        found = suspects(runs[len(pairs) :], harmful=worse)
        tensors, losses = runs[len(pairs)].history.tensors, [pair["baseline"] for pair in pairs]
        noise = (
            statistics.stdev(losses) / statistics.fmean(map(abs, losses)) if losses[1:] else None
        )
        # With nothing out of range, what the baseline lacks is the first thing to drop.
        blames_state = config.optimizer.compact != baseline.compact and (same_recipe or not found)
        fix = "optimizer.compact=false" if blames_state else None
        result: dict[str, Any] = {
            "verdict": judgement.verdict,
            "gap": judgement.gap if finite else None,
            "interval": list(judgement.interval) if finite else None,
            "confidence": CONFIDENCE,
            "seed_noise": noise,
            "seeds": len(pairs),
            "seeds_needed": judgement.seeds_needed,
            "pairs": pairs,
            "suspects": [{"tensor": x.name, "cause": x.cause, "share": x.mean} for x in found],
            "override": (fix or remedy(config.precision, found, tensors)) if worse else None,
            "tolerance": tolerance,
            "most_seeds": most,
        }
        result["explanation"] = list(_explain(result))
        result["report"] = str(folder.path / "report.html")
        write_report(runs, folder.path / "report.html", result)
        comparison.record(result)
        return result


def _train_pairs(
    comparison: Comparison, most: int, tolerance: float
) -> tuple[list[dict[str, Any]], Judgement]:
    pairs, gaps = [], []
    for index in range(most):
        pairs.append(pair := comparison.pair(index))
        if pair["recipe"] is None:
            return pairs, Judgement("worse", math.inf, (math.inf, math.inf), None)
        if not pair["baseline"]:
            raise Failure(
                f"with seed {pair['seed']} the baseline's validation loss is 0, so no gap is a "
                "share of it. Under GRPO it has earned no reward: train for longer."
            )
        gaps.append(
            (pair["recipe"] - pair["baseline"]) / abs(pair["baseline"])
        )  # It may be below 0.
        warn(f"seed {pair['seed']}: the gap is {gaps[-1]:+.2%}.")
        if len(gaps) >= FEWEST_SEEDS:
            judgement = judge(gaps, most, tolerance)
            if judgement.verdict != "inconclusive":
                break
    return pairs, judgement


def _explain(result: dict[str, Any]) -> Iterator[str]:
    if result["gap"] is None:
        yield f"With seed {result['pairs'][-1]['seed']} the recipe diverged. The baseline did not."
    else:
        low, high = result["interval"]
        side = {"safe": "lies under", "worse": "lies above", "inconclusive": "spans"}
        yield (
            f"Over {result['seeds']} seeds the gap in validation loss is {result['gap']:+.2%}. Its "
            f"{CONFIDENCE:.0%} interval, {low:+.2%} to {high:+.2%}, {side[result['verdict']]} the "
            f"tolerance of {result['tolerance']:.2%}."
        )
        yield f"From seed to seed, the baseline's own loss varies by {result['seed_noise']:.2%}."
    if result["verdict"] == "inconclusive":
        needed = result["seeds_needed"]
        yield (
            f"About {needed} seeds in all would decide it, if the gaps go on like these."
            if needed
            else "The gap is so near the tolerance that no number of seeds is likely to decide it."
        )
    if found := result["suspects"]:
        named = [f"{x['tensor']} ({x['share']:.0%} {x['cause']})" for x in found[:3]]
        rest = f", and {len(found) - 3} more" * (len(found) > 3)
        yield f"Out of range, on average: {', '.join(named)}{rest}."
    elif result["override"]:
        yield "No tensor overflows or underflows much."
    if result["override"]:
        yield f"Try {result['override']}"
