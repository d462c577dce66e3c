"""Train the recipe and a baseline in pairs, and say whether the recipe harms the model."""

import json
import math

from fp8train.cli.arguments import Parser
from fp8train.errors import UsageError
from fp8train.runs.settings import load_config
from fp8train.tools.compare.verdict import FEWEST_SEEDS, MOST_SEEDS
from fp8train.tracking.console import say, say_table


def run(arguments: list[str]) -> int:
    parser = Parser("compare", __doc__)
    parser.add_argument("--baseline", metavar="NAME", default="bf16", help="(default: bf16)")
    parser.add_argument(
        "--seeds", metavar="N", type=int, default=6, help="the most that it may use (default: 6)"
    )
    parser.add_argument(
        "--tolerance", metavar="X", default="0.5%", help="the gap that you accept (default: 0.5%%)"
    )
    args = parser.parse_intermixed_args(arguments)
    if not FEWEST_SEEDS <= args.seeds <= MOST_SEEDS:
        raise UsageError(
            f"--seeds {args.seeds} cannot work: fewer than three seeds say too little about the "
            f"noise, and {MOST_SEEDS} is the limit. Use {FEWEST_SEEDS} to {MOST_SEEDS}."
        )
    tolerance = _share(args.tolerance)
    config = load_config(args.overrides, args.config_dir)
    baseline = load_config([f"precision={args.baseline}"], args.config_dir).precision

    from fp8train.tools.compare.trial import compare

    result = compare(config, baseline, args.seeds, tolerance)
    if args.json:
        say(json.dumps(result, indent=2))
    else:
        say()
        say_table(
            [">seed", f">{args.baseline}", ">recipe", ">gap"], list(map(_row, result["pairs"]))
        )
        say("\n".join([f"Verdict: {result['verdict']}", *result["explanation"]]))
        say(f"Report: {result['report']}")
    return 0 if result["verdict"] == "safe" else 1


def _share(text: str) -> float:
    try:
        share = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        share = math.nan
    if not 0 < share < 1:
        raise UsageError(f"--tolerance {text} is no share. Write it as 0.5% or as 0.005.")
    return share


def _row(pair: dict[str, float]) -> list[str]:
    first = [str(pair["seed"]), f"{pair['baseline']:.4f}"]
    if pair["recipe"] is None:
        return [*first, "diverged", "-"]
    return [*first, f"{pair['recipe']:.4f}", f"{pair['recipe'] / pair['baseline'] - 1:+.2%}"]
