"""Draws the report's charts. They hold no text of the user's: runs are told apart by colour."""

import base64
import io
import warnings
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FuncFormatter, MaxNLocator

from fp8train.tools.report.events import SHARES, History
from fp8train.tools.report.runs import OBJECTIVES_OWN, Curve, LoggedRun
from fp8train.tracking.tensors import Tensor

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#333333", "#8a6fb3")
_POINTS = 400  # in a curve, and across a heat map
_PERCENT = FuncFormatter(lambda share, _: f"{100 * share:g}%")
# Below the largest value, in powers of two: the least normal value, and what rounds to zero.
_E4M3_RANGE, _E5M2_RANGE = (-14.8, -18.8), (-29.8, -32.8)


def losses(runs: Sequence[tuple[LoggedRun, str]]) -> str:
    figure, (training, validation) = _figure("Training loss", "Validation loss")
    for run, colour in runs:
        _draw(training, run.loss, colour)
        _draw(validation, run.val_loss, colour, marker="o")
        for entry in run.guard:
            training.axvline(entry.since, color=colour, linestyle=":", linewidth=1)
    validation.set_xlim(training.get_xlim())
    _fit_scale(training, validation)
    return _embed(figure)


def costs(runs: Sequence[tuple[LoggedRun, str]]) -> str:
    """Draw the losses by the tokens, and by the time, that they took."""
    figure, both = _figure("Loss by tokens", "Loss by time")
    for axes, unit in zip(both, ("tokens", "seconds"), strict=True):
        for run, colour in (each for each in runs if len(each[0].spent[unit][0])):
            training, validation = (
                (np.interp(steps, *run.spent[unit]), values)
                for steps, values in (run.loss, run.val_loss)
            )
            _draw(axes, training, colour)
            axes.plot(*validation, "o", color=colour, markersize=4, markeredgecolor="white")
        axes.set_xlabel(unit)
        axes.xaxis.set_major_locator(MaxNLocator(6))
        axes.xaxis.set_major_formatter(EngFormatter(sep="") if unit == "tokens" else "{x:,g}")
    _fit_scale(*both)
    return _embed(figure)


def rewards(runs: Sequence[tuple[LoggedRun, str]]) -> list[str]:
    """Draw the metrics of DPO and GRPO, two in each picture, if any run has them."""
    keys, pictures = list(OBJECTIVES_OWN), []
    for pair in zip(keys[::2], keys[1::2], strict=True):
        if any(len(run.curves[pair[0]][0]) for run, _ in runs):
            figure, both = _figure(*map(OBJECTIVES_OWN.__getitem__, pair))
            for axes, key in zip(both, pair, strict=True):
                for run, colour in runs:
                    _draw(axes, run.curves[key], colour, marker="o" * key.startswith("val_"))
            both[1].set_xlim(both[0].get_xlim())
            pictures.append(_embed(figure))
    return pictures


def _fit_scale(*panels: Axes) -> None:
    for axes in panels:
        low, high = axes.dataLim.intervaly
        if 0 < 20 * low < high:
            axes.set_yscale("log")


def gaps(curves: Sequence[tuple[Curve, Curve, str]], tolerance: float | None) -> str:
    figure, both = _figure("Gap in training loss", "Gap in validation loss")
    for training, validation, colour in curves:
        _draw(both[0], training, colour, points=100)
        _draw(both[1], validation, colour, marker="o")
    both[1].set_xlim(both[0].get_xlim())
    for axes in both:
        axes.axhline(0, color="black", linewidth=0.8)
        axes.yaxis.set_major_formatter(_PERCENT)
    if tolerance is not None:
        both[1].axhline(tolerance, color="grey", linestyle="--", linewidth=1, label="tolerance")
        both[1].legend(frameon=False)
    return _embed(figure)


def heat_maps(history: History) -> str:
    """Draw overflow and underflow by layer and step.

    A cell is the worst tensor of its layer, at the worst logged step of its span.
    """
    figure, both = _figure("Overflow", "Underflow")
    layers = np.array([tensor.layer for tensor in history.tensors])
    known, steps = np.unique(layers), history.steps
    # A logged figure stands for the steps since the one before, so spans need not be even.
    edges = np.linspace(0, steps[-1], _POINTS + 1)
    starts = np.minimum(np.searchsorted(steps, edges[:-1], side="right"), len(steps) - 1)
    colours = matplotlib.colormaps["YlOrRd"].with_extremes(under="white", bad="#d8d8d8")
    for axes, cause in zip(both, SHARES, strict=True):
        cells = np.full((min(known[-1], 4095) + 1, len(steps)), np.nan)
        for layer in known[known < len(cells)]:
            cells[layer] = np.fmax.reduce(history.shares[cause][:, layers == layer], axis=1)
        image = axes.imshow(
            np.maximum(np.fmax.reduceat(cells, starts, axis=1), 1e-9),
            cmap=colours,
            norm=LogNorm(1e-5, 1),
            aspect="auto",
            origin="lower",
            interpolation="none",
            extent=(0, steps[-1], -0.5, len(cells) - 0.5),
        )
        axes.grid(False)
        axes.set_ylabel("layer")
        axes.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    figure.colorbar(image, ax=both, format=_PERCENT, label="share of a tensor's values")
    return _embed(figure)


def loads(history: History, colour: str) -> str:
    """Draw the extremes of the experts' loads by step, and each load over the last steps."""
    assert history.loads is not None
    last = history.steps >= 0.9 * history.steps[-1]
    figure, (course, each) = _figure("Busiest and idlest expert", "Each expert, in the last tenth")
    for extreme in (np.fmax.reduce, np.fmin.reduce):
        _draw(course, (history.steps, extreme(history.loads, axis=(1, 2))), colour)
    course.axhline(1, color="black", linewidth=0.8)
    course.set_ylim(bottom=0)
    how: Any = {"cmap": "RdBu_r", "vmin": 0, "vmax": 2, "aspect": "auto", "origin": "lower"}
    image = each.imshow(history.loads[last].mean(0), interpolation="none", **how)
    each.set(xlabel="expert", ylabel="layer")
    each.grid(False)
    each.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    figure.colorbar(image, ax=each, extend="max", label="load")
    return _embed(figure)


def exponents(histograms: dict[Tensor, dict[float, float]]) -> str:
    figure, panels = _figure(*map(str, histograms), height=2.4)
    for axes, (tensor, bins) in zip(panels, histograms.items(), strict=True):
        normal, zero = _E5M2_RANGE if tensor.role == "gradient" else _E4M3_RANGE
        counts = np.array(list(bins.values()))
        axes.axvspan(normal, 0, color="#009e73", alpha=0.15, linewidth=0)
        axes.axvspan(zero, normal, color="#e69f00", alpha=0.2, linewidth=0)
        axes.bar(list(bins), counts / max(counts.sum(), 1), -0.9, align="edge", color="#333333")
        axes.set_xlabel("log2 of size / the format's largest value")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_major_formatter(_PERCENT)
    return _embed(figure)


def _figure(*titles: str, height: float = 3.4) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(11, height), layout="constrained")
    panels = list(figure.subplots(1, len(titles), squeeze=False)[0])
    for axes, title in zip(panels, titles, strict=True):
        axes.set_title(title, loc="left", fontsize=11)
        axes.set_xlabel("step")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.grid(alpha=0.2)
        axes.spines[["top", "right"]].set_visible(False)
    return figure, panels


def _draw(axes: Axes, curve: Curve, colour: str, marker: str = "", points: int = _POINTS) -> None:
    """Plot a curve. A long one becomes means over spans of steps, in a band of their extremes."""
    steps, values = curve
    if len(steps) > points:
        starts = np.linspace(0, len(steps), points, endpoint=False, dtype=int)
        low, high = np.fmin.reduceat(values, starts), np.fmax.reduceat(values, starts)
        with warnings.catch_warnings(action="ignore"):  # of a span with nothing finite
            values = np.array([np.nanmean(span) for span in np.split(values, starts[1:])])
        steps = np.array([span.mean() for span in np.split(steps, starts[1:])])
        axes.fill_between(steps, low, high, color=colour, alpha=0.15, linewidth=0)
    marker = "o" if len(steps) == 1 else marker * (len(steps) <= 30)
    axes.plot(steps, values, color=colour, marker=marker, markersize=3, linewidth=1.1, alpha=0.85)


def _embed(figure: Figure) -> str:
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata={"Date": None, "Creator": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"
