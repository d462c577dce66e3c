"""Time the training step in each recipe, side by side, on this machine's devices."""

import json
from typing import Annotated, Any

from fp8train.cli.arguments import Parser
from fp8train.config.compose import shipped
from fp8train.config.memory import reserve_memory
from fp8train.config.parse import Count, Range, convert
from fp8train.config.schema import Config
from fp8train.runs.settings import load_config
from fp8train.tracking.console import say, say_facts, say_table

_Dim = Annotated[int, Range(lambda n: 1 <= n <= 2**16, "from 1 to 65,536")]


def run(arguments: list[str]) -> int:
    parser = Parser("bench", __doc__)
    parser.add_argument("--dim", metavar="N", type=int, help="time one N x N dense layer instead")
    parser.add_argument("--rounds", metavar="N", type=int, default=10, help="timings of each")
    parser.add_argument("--rates", action="store_true", help="measure what `plan` assumes instead")
    args = parser.parse_intermixed_args(arguments)
    convert(_Dim | None, args.dim, "--dim")
    convert(Count, args.rounds, "--rounds")
    configs = recipe_configs(args.overrides, args.config_dir)
    reserve_memory()

    from fp8train.tools.bench.report import bench, bench_rates

    if args.rates:
        report = bench_rates(configs["bf16"], args.rounds, args.dim)
    else:
        report = bench(configs, args.rounds, args.dim)
    if args.json:
        say(json.dumps(report, indent=2))
    else:
        show(report)
    return 0


def recipe_configs(overrides: list[str], config_dir: str | None = None) -> dict[str, Config]:
    """bf16 and every other recipe; or, if the overrides say `precision=A,B`, bf16 and those."""
    named = [o.removeprefix("precision=") for o in overrides if o.startswith("precision=")]
    settings = [o for o in overrides if o.lstrip("+").startswith("precision.")]
    common = [o for o in overrides if not o.startswith("precision=") and o not in settings]
    every = list(shipped("precision"))
    if "kernels=pallas" in common:
        every.remove("scalify")
    names = named[-1].split(",") if named else ["fp8"] if settings else every
    baseline = {"bf16": load_config([*common, "precision=bf16"], config_dir)}
    return baseline | {
        n: load_config([*common, f"precision={n}", *settings], config_dir) for n in names
    }


def show(report: dict[str, Any]) -> None:
    say(f"Measured on {report['device']}, mesh {report['mesh']}, jax {report['jax']}.\n")
    if rates := report.get("rates"):
        units = {name: "GB/s" if name in ("memory", "link") else "GFLOP/s" for name in rates}
        return say_facts([(name, f"{x / 1e9:,.0f} {units[name]}") for name, x in rates.items()])
    headers = [
        "median ms",
        "quartiles",
        "tokens/s",
        "TFLOP/s",
        "of bf16 peak",
        "GiB",
        "time / bf16",
    ]
    say_table(["recipe", *(f">{header}" for header in headers)], list(map(_row, report["results"])))
    if any(result["emulated"] for result in report["results"]):
        say("Emulated FP8 shows what emulation costs. It says nothing of FP8's speed on a GPU.")


def _row(result: dict[str, Any]) -> list[str]:
    low, high = result["quartile_seconds"]
    share, ratio = result["peak_share"], result["time_ratio_to_bf16"]
    return [
        result["recipe"] + " (emulated)" * result["emulated"],
        f"{1000 * result['median_seconds']:,.2f}",
        f"{1000 * low:,.2f} to {1000 * high:,.2f}",
        f"{result['tokens_per_second']:,.0f}",
        f"{result['tflops']:,.3g}",
        f"{share:.1%}" if share else "-",
        f"{result['peak_bytes'] / 2**30:,.2f}",
        f"{ratio:.2f}" if ratio else "-",
    ]
