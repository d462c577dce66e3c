"""The card's roofline, with the best candidate's parts on it."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fp8train.config.hardware import Hardware
from fp8train.plan.rates import Rates

_COLOURS = {"FP8 matmul": "#d55e00", "cuDNN attention": "#009e73", "elementwise": "#8a6fb3"}
_WIDE_MATMUL, _GREY = "#0072b2", "#666666"
_SMALLEST = 0.005  # of the step: less is not drawn


def draw(report: dict[str, Any], card: Hardware, path: Path) -> None:
    best = report["candidates"][0]
    parts = [x for x in report["parts"] if x["seconds"] >= _SMALLEST * best["step_seconds"]]
    figure = Figure(figsize=(12, 5), layout="constrained")
    roofs, times = figure.subplots(1, 2, width_ratios=(3, 2))
    _roofline(roofs, card, parts, best["step_seconds"])
    _times(times, parts, report["waiting_seconds"])
    title = f"Predicted step on {report['devices']:,} x {card.name}, mesh {best['mesh']}"
    figure.suptitle(title, parse_math=False)
    figure.savefig(path, dpi=150)


def _roofline(axes: Axes, card: Hardware, parts: list[dict[str, Any]], step: float) -> None:
    rates = Rates(card)
    points = [(x["flops"] / x["hbm_bytes"], x["flops"] / x["seconds"] / 1e12) for x in parts]
    across = [x for x, _ in points if x]
    intensity = np.geomspace(min([0.3, *across]) / 2, max([3000, *across]) * 3, 400)
    peaks = {"bf16": rates.bf16_peak, "elementwise": rates.vector_peak}
    peaks |= {"FP8": rates.fp8_peak} if card.has_fp8_units else {}
    for name, peak in peaks.items():
        roof = np.minimum(peak, intensity * card.memory_bytes_per_second) / 1e12
        axes.loglog(intensity, roof, color=_GREY, linewidth=1)
        ridge = (peak / card.memory_bytes_per_second, peak / 1e12)
        style = {"textcoords": "offset points", "ha": "right", "va": "center", "color": _GREY}
        axes.annotate(f"{name} peak", ridge, xytext=(-10, 2), **style)  # type: ignore[arg-type]
    areas = {}
    places: dict[tuple[int, int], list[int]] = {}
    for number, (part, (x, y)) in enumerate(zip(parts, points, strict=True), 1):
        if x:
            areas[number] = 30 + 900 * part["seconds"] / step
            axes.scatter(x, y, areas[number], _colour(part), alpha=0.7, linewidths=0, zorder=3)
            places.setdefault((round(np.log2(x) / 1.5), round(np.log2(y) * 2)), []).append(number)
    for numbers in places.values():  # Parts that coincide share a label.
        label = ", ".join(map(str, numbers))
        beside = (np.sqrt(areas[numbers[0]]) / 2 + 3, -4)
        axes.annotate(label, points[numbers[0] - 1], xytext=beside, textcoords="offset points")
    axes.set(xlabel="FLOPs for each byte of memory traffic", ylabel="TFLOP/s on one device")
    axes.grid(alpha=0.2)
    axes.spines[["top", "right"]].set_visible(False)


def _times(axes: Axes, parts: list[dict[str, Any]], waiting: float) -> None:
    labels = [f"{n}. {part['region']}: {part['kind']}" for n, part in enumerate(parts, 1)]
    rows = [(x, part["seconds"], _colour(part)) for x, part in zip(labels, parts, strict=True)]
    rows += [("waiting for collectives", waiting, _GREY)] * (waiting > 0)
    names, seconds, colours = zip(*rows, strict=True)
    axes.bar_label(
        axes.barh(names, 1000 * np.array(seconds), color=colours), fmt="{:,.1f}", padding=3
    )
    axes.invert_yaxis()
    axes.margins(x=0.15)
    axes.set(xlabel="milliseconds a step")
    axes.spines[["top", "right"]].set_visible(False)


def _colour(part: dict[str, Any]) -> str:
    return _COLOURS.get(part["kind"], _WIDE_MATMUL)
