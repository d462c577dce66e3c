"""Finds the tensors that a recipe fails on, and the override that would help."""

import collections
from collections.abc import Sequence
from typing import Any

from fp8train.precision.recipe import SAVINGS, build_recipe
from fp8train.precision.tiled import TiledRecipe
from fp8train.tools.report.findings import Standing, standings
from fp8train.tools.report.runs import LoggedRun
from fp8train.tracking.tensors import Tensor, as_override, widening


def suspects(runs: Sequence[LoggedRun], *, harmful: bool) -> list[Standing]:
    """Return the tensors whose mean share, over steps and seeds, is past the guard's limit.

    If the recipe is `harmful` and none is, those past a quarter of it.
    """
    records: dict[tuple[Tensor, str], list[Standing]] = collections.defaultdict(list)
    for standing in (standing for run in runs for standing in standings(run)):
        records[standing.tensor, standing.cause].append(standing)
    means = [
        max(own, key=lambda x: x.mean)._replace(  # Seeds may differ in their worst expert.
            mean=sum(x.mean for x in own) / len(runs),
            severity=sum(x.severity for x in own) / len(runs),
        )
        for own in records.values()
    ]
    means.sort(key=lambda standing: -standing.severity)
    past = [standing for standing in means if standing.severity > 1]
    return past or [standing for standing in means if harmful and standing.severity > 0.25]


def remedy(precision: dict[str, Any], found: Sequence[Standing], among: Sequence[Tensor]) -> str:
    """Suggest an override that would help the suspects in `found`.

    The cheapest change comes first: headroom, then a few wide sites, then finer scales.
    """
    recipe, causes = build_recipe(precision), {standing.cause for standing in found}
    if not found and (taken := [key for key in SAVINGS if precision.get(key)]):
        return " ".join(f"precision.{key}=false" for key in taken)
    if precision.get("margin") and "overflow" not in causes:
        return "precision.margin=0"
    if precision["recipe"] == "delayed" and causes == {"overflow"}:
        return "precision=fp8_current"
    tensors = [standing.tensor for standing in found]
    bad, every = ({(t.site, t.layer) for t in some} for some in (tensors, among))
    few = 0 < 2 * len(bad) <= len(every)
    if not few and recipe.fp8 and not isinstance(recipe, TiledRecipe):
        return "precision=fp8_block"
    if not among:
        return "precision=fp32"
    ends = [{"layers": [0, -1], "precision": "bf16"}]
    rules = widening(tensors, precision.get("dtype", "bfloat16")) if few else ends
    return as_override([*(precision.get("per_layer") or ()), *rules])
