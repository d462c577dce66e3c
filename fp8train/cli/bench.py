"""Time the training step in each recipe, side by side, on this machine's devices."""

from typing import Annotated, Any

from fp8train.cli.arguments import ConfigCommand
from fp8train.config.compose import shipped
from fp8train.config.memory import reserve_memory
from fp8train.config.parse import Count, Range, convert
from fp8train.config.schema import Config
from fp8train.errors import UsageError, warn
from fp8train.runs.settings import load_config
from fp8train.tracking.console import say, say_facts, say_table

_Dim = Annotated[int, Range(lambda n: 1 <= n <= 2**16, "from 1 to 65,536")]


def run(arguments: list[str]) -> int:
    parser = ConfigCommand("bench", __doc__)
    parser.add("--dim", "N", "time one N x N dense layer instead")
    parser.add("--rounds", "N", "timings of each", default=10)
    parser.add("--rates", None, "measure what `plan` assumes instead")
    options = parser.read(arguments)
    dim = convert(_Dim | None, options.get("dim"), "--dim")
    rounds = convert(Count, options["rounds"], "--rounds")
    configs = recipe_configs(options["overrides"], options.get("config_dir"))
    reserve_memory()

    from fp8train.tools.bench.report import bench, bench_rates

    rates = options["rates"]
    report = bench_rates(configs["bf16"], rounds, dim) if rates else bench(configs, rounds, dim)
    parser.show(report, show)
    return 0


def recipe_configs(overrides: list[str], config_dir: str | None = None) -> dict[str, Config]:
    """Load a config for bf16 and for each recipe in `precision=A,B`; by default, all that work."""
    named = [o.removeprefix("precision=") for o in overrides if o.startswith("precision=")]
    settings = [o for o in overrides if o.lstrip("+").startswith("precision.")]
    common = [o for o in overrides if not o.startswith("precision=") and o not in settings]
    asked = named[-1].split(",") if named else ["fp8"] if settings else []
    configs = {"bf16": load_config([*common, "precision=bf16"], config_dir)}
    for name in asked or shipped("precision"):
        try:
            configs[name] = load_config([*common, f"precision={name}", *settings], config_dir)
        except UsageError as error:
            if asked:
                raise
            warn(f"{name} is left out: {error}")
    return configs


def show(report: dict[str, Any]) -> None:
    say(f"Measured on {report['device']}, mesh {report['mesh']}, jax {report['jax']}.\n")
    if rates := report.get("rates"):
        units = {name: "GB/s" if name in ("memory", "link") else "GFLOP/s" for name in rates}
        return say_facts([(name, f"{x / 1e9:,.0f} {units[name]}") for name, x in rates.items()])
    rows = list(map(_row, report["results"]))
    headers = ["median ms", "quartiles", "tokens/s", "TFLOP/s", "of bf16 peak", "GiB"]
    say_table(["recipe", *(f">{header}" for header in headers), ">time / bf16"], rows)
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
