"""Compile the training step for `hardware`, with no GPU: list what runs in FP8, and how fast."""

import os
from typing import Any

from fp8train.api.tools import verify
from fp8train.cli.arguments import ConfigCommand
from fp8train.errors import Failure, warn
from fp8train.tracking.console import say, say_table

GIB = 2**30
_KERNELS_SHOWN = 12
_OWN_FIXES = {
    "diagnostics": "Set diagnostics.every=0",
    "sampling": "Drop eval.prompt",
    "sampler": "Lower objective.slots, or widen the mesh axis model",
}


def run(arguments: list[str]) -> int:
    parser = ConfigCommand("verify", __doc__)
    parser.add("--hlo", "FILE", "write the optimized HLO there")
    options = parser.read(arguments)
    os.environ["JAX_PLATFORMS"] = "cpu"  # before a plugin loads JAX: any GPU here stays free
    parser.show(report := verify(*options.pop("overrides"), **options), _show)
    if not report["fits"]:
        fullest = max(report["peaks"], key=report["peaks"].get)
        fix = "Raise accumulate, set model.remat=full, or use more devices"
        if report["step_peak_bytes"] <= report["usable_bytes"]:
            fix = _OWN_FIXES.get(fullest, fix)
        warn(f"the {fullest} does not fit in the card's memory: {_memory(report)}. {fix}.")
    if failures := report["failures"]:
        first = failures[0]
        raise Failure(
            f"{len(failures)} matmuls that the recipe quantizes do not run as it says, such as "
            f"{first['site']} ({first['pass']}): {first['reason']}."
        )
    return 0


def _show(report: dict[str, Any]) -> None:
    say(f"Read from a compile for {report['hardware']}, mesh {report['mesh']}. Nothing was run.\n")
    narrow = "FP8 or FP4" if any(m["dtype"] == "f4e2m1fn" for m in report["matmuls"]) else "FP8"
    say_table(
        ["matmul", "pass", "operands", ">GFLOP a step", narrow],
        [
            [m["site"], m["pass"], m["dtype"], f"{m['flops'] / 1e9:,.2f}", _verdict(m)]
            for m in report["matmuls"] + report.get("sampler", {}).get("matmuls", [])
        ],
    )
    if report["collectives"]:
        headers = ["collective", "carries", "type", ">arrays a step", ">MiB a device", "over"]
        say_table(headers, list(map(_collective, report["collectives"])))
    say_table(
        ["site", "pass", "kernel that moves the most", ">runs a step", ">GB a device"],
        [
            [k["site"], k["pass"], k["kernel"], f"{k['count']:,}", f"{k['bytes'] / 1e9:,.2f}"]
            for k in report["traffic"][:_KERNELS_SHOWN]
        ],
    )
    if report["machine_code"]:
        _show_machine_code(report["machine_code"])
    say(f"Kernels: {report['kernels']}")
    least = "at least " * bool(report["cannot_tell"])
    say(f"{narrow} share of matmul FLOPs: {least}{report['fp8_flops_share']:.1%}")
    say(f"Traffic outside matmuls and attention: {report['traffic_bytes'] / 1e9:,.2f} GB a device")
    say(f"Reductions for scales, a step: {report['scale_reductions']:,}")
    if own := report.get("sampler"):
        say(
            f"Sampler: {own['slots']:,} slots; {own['bytes_per_weight']:.3g} bytes a weight in its "
            f"projections; a device adds {own['added_weight_bytes'] / GIB:,.2f} GiB of weights and "
            f"{own['cache_bytes'] / GIB:,.2f} of cache. Its GFLOP are for one token a slot"
        )
    say(f"Peak memory a device: {_memory(report)}")
    if schedule := report.get("schedule"):
        say(
            f"Predicted from the schedule: {schedule['step_seconds']:.3g} s a step, or "
            f"{schedule['tokens_per_second'] / report['devices']:,.0f} tokens/s a GPU, with "
            f"{schedule['exposed_seconds'] / schedule['step_seconds']:.1%} spent waiting for "
            "collectives" + ". Sampling comes on top" * ("sampler" in report)
        )


def _show_machine_code(kernels: list[dict[str, Any]]) -> None:
    """Print a row for each name: its busiest kernel, with the worst spill of any shape."""
    rows: dict[str, list[str]] = {}
    for k in kernels:
        each = k.get("instructions_per_element")
        spilled = max(x["spill_bytes"] for x in kernels if x["name"] == k["name"])
        figures = [f"{k['instructions']:,}", f"{each:.1f}" if each else "", str(k["registers"])]
        rows.setdefault(k["name"], [k["name"], *figures, f"{spilled:,}"])
    headers = [">instructions a thread", ">an element", ">registers", ">bytes spilled"]
    say_table(["kernel of ours", *headers], list(rows.values()))


def _collective(c: dict[str, Any]) -> list[str]:
    """Return a collective's row. If it spans several sets of mesh axes, each has its MiB."""
    sizes = c["bytes_over"]
    over = (f"{axes} {n / 2**20:,.0f}" if len(sizes) > 1 else axes for axes, n in sizes.items())
    figures = [f"{c['count']:,}", f"{c['bytes'] / 2**20:,.2f}"]
    return [c["op"], c["carries"], c["dtype"], *figures, ", ".join(over)]


def _verdict(matmul: dict[str, Any]) -> str:
    reason = matmul.get("reason", "yes")
    return reason if reason == "yes" or reason.startswith("cannot tell") else f"no: {reason}"


def _memory(report: dict[str, Any]) -> str:
    fullest = max(report["peaks"], key=report["peaks"].get)
    step = f"; the step takes {report['step_peak_bytes'] / GIB:,.2f}" * (fullest != "step")
    return (
        f"{report['peak_bytes'] / GIB:,.2f} of {report['usable_bytes'] / GIB:,.1f} usable GiB, "
        f"in the {fullest}{step}"
    )
