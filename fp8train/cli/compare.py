"""Train the recipe and a baseline in pairs, and say whether the recipe harms the model."""

from typing import Any

from fp8train.api.tools import compare
from fp8train.cli.arguments import ConfigCommand
from fp8train.tracking.console import say, say_table


def run(arguments: list[str]) -> int:
    parser = ConfigCommand("compare", __doc__)
    parser.add("--baseline", "NAME", "(default: bf16)", default="bf16")
    parser.add("--compact-baseline", None, "give the baseline optimizer.compact too")
    parser.add("--seeds", "N", "the most that it may use (default: 6)")
    parser.add("--tolerance", "SHARE", "the gap that you accept (default: 0.5%%)")
    options = parser.read(arguments)

    def show(result: dict[str, Any]) -> None:
        say()
        headers = [">seed", f">{options['baseline']}", ">recipe", ">gap"]
        say_table(headers, list(map(_row, result["pairs"])))
        say("\n".join([f"Verdict: {result['verdict']}", *result["explanation"]]))
        say(f"Report: {result['report']}")

    parser.show(result := compare(*options.pop("overrides"), **options), show)
    return 0 if result["verdict"] == "safe" else 1


def _row(pair: dict[str, float]) -> list[str]:
    first = [str(pair["seed"]), f"{pair['baseline']:.4f}"]
    if pair["recipe"] is None:
        return [*first, "diverged", "-"]
    return [*first, f"{pair['recipe']:.4f}", f"{pair['recipe'] / pair['baseline'] - 1:+.2%}"]
