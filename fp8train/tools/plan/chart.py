"""Draws the card's roofline, with the best candidate's parts on it."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fp8train.config.hardware import Hardware
from fp8train.costs.rates import Rates

_COLOURS = {"attention": "#009e73", "elementwise": "#8a6fb3"}
_COLOURS |= {"FP8 matmul": "#d55e00", "FP4 matmul": "#e69f00"}
_WIDE_MATMUL, _GREY = "#0072b2", "#666666"
_SMALLEST = 0.005  # of the step: less is not drawn


class _Dot(NamedTuple):
    number: int
    x: float
    y: float
    area: float  # in square points
    colour: str


def draw(report: dict[str, Any], card: Hardware, path: Path) -> None:
    """Save the roofline of `plan`'s report, and a bar for each part's time, as a picture."""
    best = report["candidates"][0]
    parts = [x for x in report["parts"] if x["seconds"] >= _SMALLEST * best["step_seconds"]]
    figure = Figure(figsize=(12, 5), layout="constrained")
    roofs, times = figure.subplots(1, 2, width_ratios=(3, 2))
    _roofline(roofs, card, parts, best["step_seconds"])
    _times(times, parts, report["waiting_seconds"])
    title = f"Predicted step on {report['devices']:,} x {card.name}, mesh {best['mesh']}"
    figure.suptitle(title, parse_math=False)
    for axes in (roofs, times):
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=150)


def _roofline(axes: Axes, card: Hardware, parts: list[dict[str, Any]], step: float) -> None:
    rates = Rates(card)
    points = [(x["flops"] / x["hbm_bytes"], x["flops"] / x["seconds"] / 1e12) for x in parts]
    across = [x for x, _ in points if x]
    intensity = np.geomspace(min([0.3, *across]) / 2, max([3000, *across]) * 3, 400)
    peaks = {"bf16": rates.bf16_peak, "elementwise": rates.vector_peak}
    peaks |= {"FP8": rates.fp8_peak} if card.has_fp8_units else {}
    peaks |= {"FP4": rates.fp4_peak} if any(x["kind"] == "FP4 matmul" for x in parts) else {}
    for name, peak in peaks.items():
        roof = np.minimum(peak, intensity * card.memory_bytes_per_second) / 1e12
        axes.loglog(intensity, roof, color=_GREY, linewidth=1)
        ridge = (peak / card.memory_bytes_per_second, peak / 1e12)
        style = {"textcoords": "offset points", "ha": "right", "va": "center", "color": _GREY}
        axes.annotate(f"{name} peak", ridge, xytext=(-10, 2), **style)  # type: ignore[arg-type]
    dots = [
        _Dot(number, x, y, 30 + 900 * part["seconds"] / step, _colour(part))
        for number, (part, (x, y)) in enumerate(zip(parts, points, strict=True), 1)
        if x
    ]
    for dot in dots:
        axes.scatter(dot.x, dot.y, dot.area, dot.colour, alpha=0.7, linewidths=0, zorder=3)
    _label(axes, dots)
    axes.set(xlabel="FLOPs for each byte of memory traffic", ylabel="TFLOP/s on one device")
    axes.grid(alpha=0.2)


def _label(axes: Axes, dots: list[_Dot]) -> None:
    """Label the dots with their numbers. Neighbours share a label, to the right of them all."""
    groups: dict[_Dot, list[_Dot]] = {}  # under their first dots
    for dot in dots:
        near = (x for x in groups if 1 / 3 < dot.x / x.x < 3 and 3 / 4 < dot.y / x.y < 4 / 3)
        groups.setdefault(next(near, dot), []).append(dot)
    for group in groups.values():
        group.sort(key=lambda dot: dot.x)
        beside = (np.sqrt(max(dot.area for dot in group)) / 2 + 3, -4)
        label = ", ".join(str(dot.number) for dot in group)
        axes.annotate(label, (group[-1].x, group[-1].y), xytext=beside, textcoords="offset points")


def _times(axes: Axes, parts: list[dict[str, Any]], waiting: float) -> None:
    labels = [f"{n}. {part['region']}: {part['kind']}" for n, part in enumerate(parts, 1)]
    rows = [(x, part["seconds"], _colour(part)) for x, part in zip(labels, parts, strict=True)]
    rows += [("waiting for collectives", waiting, _GREY)] * (waiting > 0)
    names, seconds, colours = zip(*rows, strict=True)
    bars = axes.barh(names, 1000 * np.array(seconds), color=colours)
    axes.bar_label(bars, fmt="{:,.1f}", padding=3)
    axes.invert_yaxis()
    axes.margins(x=0.15)
    axes.set(xlabel="milliseconds a step")


def _colour(part: dict[str, Any]) -> str:
    return _COLOURS.get(part["kind"], _WIDE_MATMUL)
