"""Rank the ways to run a config on `hardware`, with no GPU. Times are predictions.

devices=N is how many GPUs you would rent, and price=P what one costs for an hour. Of mesh, rules,
model.remat and accumulate, those that you set are held, and the others are searched.
"""

import os
import shlex
from typing import Any

from fp8train.api.tools import search
from fp8train.cli.arguments import ConfigCommand
from fp8train.config.hardware import Hardware
from fp8train.config.parse import Count, convert
from fp8train.config.schema import Config
from fp8train.errors import Failure
from fp8train.tools.plan.request import PlanRequest
from fp8train.tracking.console import say, say_facts, say_table

GIB = 2**30


def run(arguments: list[str]) -> int:
    parser = ConfigCommand("plan", __doc__)
    parser.add("--top", "N", "candidates to show", default=8)
    parser.add("--compile", None, "confirm the best one's memory")
    parser.add("--roofline", "FILE", "draw it, as PNG, SVG or PDF")
    parser.add("--bench", "FILE", "take rates from `bench --json`", action="append")
    options = parser.read(arguments)
    top = convert(Count, options.pop("top"), "--top")
    os.environ["JAX_PLATFORMS"] = "cpu"  # before a plugin loads JAX: any GPU here stays free
    report, request, price = search(**options)
    parser.show(report, lambda _: _show_candidates(report, top))
    if not report["candidates"][0]["fits"]:
        raise Failure(_nothing_fits(report, request))
    if not parser.as_json:
        _show_best(report, request.space.config, price)
    return 0


def _show_candidates(report: dict[str, Any], top: int) -> None:
    candidates = report["candidates"]
    say(
        f"Predicted for {report['devices']:,} x {report['hardware']}. Nothing was run. "
        f"Memory is in GiB a device, of {report['usable_bytes'] / GIB:,.1f} usable.\n"
    )
    memory = [f">{name}" for name in (*candidates[0]["memory"], "peak")]
    headers = ["mesh", "rules", "remat", ">accum", *memory, "fits", ">step", ">tokens/s", "bound"]
    rows = [
        [
            *(str(x[key]) for key in ("mesh", "rules", "remat", "accumulate")),
            *(f"{size / GIB:,.1f}" for size in (*x["memory"].values(), x["peak_bytes"])),
            "yes" if x["fits"] else "no",
            _duration(x["step_seconds"]),
            f"{x['tokens_per_second']:,.0f}",
            x["bound"],
        ]
        for x in candidates[:top]
    ]
    say_table(headers, rows)
    if len(candidates) > top:
        fitting = sum(x["fits"] for x in candidates)
        say(f"{fitting} of {len(candidates)} candidates fit. --top {len(candidates)} shows all.\n")
    if (possible := report["possible_candidates"]) > len(candidates):
        say(
            f"Of {possible:,} possible ones, only those on the way to the best were costed. To try "
            "others, set mesh, model.remat or accumulate.\n"
        )


def _show_best(report: dict[str, Any], config: Config, price: float | None) -> None:
    from fp8train.precision.recipe import Role, build_recipe

    best = report["candidates"][0]
    kinds: dict[str, float] = {}
    for part in report["parts"]:
        kinds[part["kind"]] = kinds.get(part["kind"], 0) + part["seconds"]
    kinds["waiting for collectives"] = report["waiting_seconds"]
    kinds["transfers to and from the host"] = best["host_seconds"]
    kinds["sampling"] = best["sampling_seconds"]
    shares = sorted(((x / best["step_seconds"], kind) for kind, x in kinds.items()), reverse=True)
    speed = best["tokens_per_second"] / report["devices"]
    narrow = build_recipe(config.precision).format(Role.INPUT).family
    facts = [
        ("speed", f"{speed:,.0f} tokens/s a GPU, {best['peak_share']:.0%} of the bf16 peak"),
        ("step", ", ".join(f"{x:.0%} {kind}" for x, kind in shares if x >= 0.005)),
        ("traffic", f"{best['traffic_bytes'] / 1e9:,.0f} GB a GPU, outside matmuls and attention"),
        (narrow, _gain(report["fp8"], config.hardware, narrow)),
        ("run", _whole_run(report, price)),
    ]
    if moved := best["host_bytes"]:
        held = f"{moved / 2 / GIB:,.1f} GiB a GPU lie in host memory"
        facts.insert(3, ("host", f"{held}, and cross its link both ways in each step"))
    if compiled := best.get("compiled_peak_bytes"):
        facts.append(("memory", f"{compiled / GIB:,.1f} GiB a device, read from a compile"))
    say("The best candidate, as predicted:\n")
    say_facts(facts)
    say()
    for name, value in report["environment"].items():
        say(f"export {name}={value}")
    say(report["command"])


def _gain(fp8: dict[str, Any], card: Hardware, narrow: str) -> str:
    lacks = "matmul for this recipe's scales" if card.has_fp8_units else "units"
    misfits = [name for name in ("bf16", "fp8") if not fp8[f"{name}_fits"]]
    return (
        f"{fp8['gain']:.2f} times the speed of bf16 with these settings"
        + "".join(f", with which {name} would not fit" for name in misfits)
        + ("" if fp8["native"] else f". This card has no {narrow} {lacks}, so {narrow} is emulated")
    )


def _whole_run(report: dict[str, Any], price: float | None) -> str:
    if report["run_seconds"] is None:
        return "its length depends on the data. For its time, pass steps=N in place of epochs"
    hours = report["run_seconds"] / 3600 * report["devices"]
    cost = (
        f", which cost {report['run_cost']:,.2f} at {price:g} each"
        if price
        else ". For its cost, pass price=P"
    )
    time = _duration(report["run_seconds"])
    return f"{report['steps']:,} steps in {time}, or {hours:,.1f} GPU-hours{cost}"


def _duration(seconds: float) -> str:
    for unit, size in (("days", 2 * 86_400), ("h", 2 * 3600), ("min", 120)):
        if seconds >= size:
            return f"{2 * seconds / size:,.1f} {unit}"
    return f"{seconds:.2f} s" if seconds >= 1 else f"{1000 * seconds:.1f} ms"


def _nothing_fits(report: dict[str, Any], request: PlanRequest) -> str:
    def settings(x: dict[str, Any]) -> str:
        remat = f" model.remat={x['remat']}" * request.space.remats
        mesh = shlex.quote(f"mesh={x['mesh']}")
        return f"{mesh} rules={x['rules']}{remat} accumulate={x['accumulate']}"

    nearest, enough = report["candidates"][0], report["fewest_devices"]
    needs = nearest.get("compiled_peak_bytes", nearest["peak_bytes"])
    remedy = (
        f"The fewest that would do is devices={enough['devices']}, with {settings(enough)}."
        if enough
        else "No number of devices would do with this batch and these settings. Lower seq_len, "
        "raise batch_size to allow more devices, set fewer keys, or choose a larger card."
    )
    for x in report["remedies"]:
        remedy += (
            f" With {x['override']} {settings(x)} it would take "
            f"{x['peak_bytes'] / GIB:,.1f} GiB, at {x['tokens_per_second']:,.0f} tokens/s."
        )
    return (
        f"nothing fits on {report['devices']:,} x {report['hardware']}. The nearest, "
        f"{settings(nearest)}, needs {needs / GIB:,.2f} GiB of "
        f"{report['usable_bytes'] / GIB:,.2f}. {remedy}"
    )
