"""Puts the report's page together."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from fp8train.files import write_atomically
from fp8train.tools.report import charts, findings
from fp8train.tools.report.runs import LoggedRun

WORST_TENSORS = 10
DETAILED_RUNS = 12  # The pictures of more would pass 10 MB.


def write_report(
    runs: Sequence[LoggedRun], out: Path, verdict: dict[str, Any] | None = None
) -> None:
    """Write the HTML report of these runs to `out`.

    `verdict` is the result of the comparison that the runs belong to.
    """
    common = os.path.commonpath([run.path.parent for run in runs])
    names = {run.path: str(run.path.relative_to(common)) for run in runs}
    arms = findings.arms(runs)
    colours = {
        run.path: charts.COLOURS[arm % len(charts.COLOURS)]
        for run, arm in zip(runs, arms, strict=True)
    }
    pairs = findings.pairs(runs)
    gaps = [
        (findings.gap(a.judged, b.judged), findings.gap(a.val_loss, b.val_loss), colours[b.path])
        for a, b in pairs
    ]
    # Runs that differ only in the seed share a column of settings.
    distinct = [runs[arms.index(arm)] for arm in sorted(set(arms))]
    quantized = [run for run in runs if run.history.tensors]
    mixtures = [run for run in runs if run.history.loads is not None][:DETAILED_RUNS]
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    jinja = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    jinja.filters["number"] = _number
    page = jinja.get_template("page.html").render(
        folder=common,
        runs=runs,
        names=names,
        colours=colours,
        verdict=verdict,
        losses=charts.losses([(run, colours[run.path]) for run in runs]),
        costs=charts.costs([(run, colours[run.path]) for run in runs]),
        rewards=charts.rewards([(run, colours[run.path]) for run in runs]),
        pairs=pairs,
        gaps=gaps and charts.gaps(gaps, verdict["tolerance"] if verdict else None),
        ranges=[_ranges(run) for run in quantized[:DETAILED_RUNS]],
        left_out=max(len(quantized) - DETAILED_RUNS, 0),
        mixtures=[(run, charts.loads(run.history, colours[run.path])) for run in mixtures],
        distinct=distinct,
        differences=findings.differences(distinct),
    )
    # A file name may hold bytes that are no text.
    write_atomically(out, page.encode(errors="backslashreplace").decode())


def _ranges(run: LoggedRun) -> dict[str, Any]:
    worst = findings.standings(run)[:WORST_TENSORS]
    known = run.history.exponents
    shown = list(dict.fromkeys(standing.tensor for standing in worst if standing.tensor in known))
    return {
        "run": run,
        "heat_maps": charts.heat_maps(run.history),
        "worst": worst,
        "exponents": shown and charts.exponents({tensor: known[tensor] for tensor in shown[:3]}),
    }


def _number(value: object, style: str) -> str:
    return format(value, style) if isinstance(value, int | float) and math.isfinite(value) else "-"
