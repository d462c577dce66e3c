"""Turns the observations of a model's quantized tensors into statistics for the host."""

import collections
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from fp8train.numerics import diagnosis
from fp8train.numerics.observation import Summary
from fp8train.precision.recipe import Role
from fp8train.precision.sites import Site
from fp8train.tracking.tags import WORST_EXPERT
from fp8train.tracking.tensors import Tensor, TensorStats

_BY_EXPERT = 3  # the axes of a statistic of experts: layers, experts and roles

Sites = Mapping[str, Site]
"""A model's projections, by their paths."""


def health(seen: Mapping[str, Summary]) -> Float[Array, "tensors 3"]:
    """Return a row for each tensor, with a column for each of `CAUSES`.

    The columns are the shares that overflow and underflow, and 1 if the tensor is not finite. It is
    one array, so that it takes one transfer.
    """
    rows = [jnp.zeros((0, 3))]
    for _, x in sorted(seen.items()):
        elements = jnp.maximum(x.elements, 1)
        columns = [x.overflows / elements, x.underflows / elements, jnp.isinf(x.amax)]
        rows.append(jnp.stack(columns, axis=-1, dtype="float32").reshape(-1, 3))
    return jnp.concatenate(rows)


def tensors(window: Mapping[str, Summary], sites: Sites) -> list[Tensor]:
    """Return the tensor that each row of `health` describes."""
    return [
        Tensor(sites[name].name, role.name.lower(), sites[name].layers[layer], *expert)
        for name, x in sorted(window.items())
        for layer, *expert in np.ndindex(x.amax.shape[:-1] or (1,))
        for role in Role
    ]


def scale_statistics(window: Mapping[str, Summary], scales: Any, sites: Sites) -> TensorStats:
    kept = {site: scales.get(f"{site}.scales.scale") for site in window}
    window, kept = jax.device_get((window, kept))
    found: dict[str, dict[str, Any]] = {}
    for site, seen in window.items():
        elements = np.where(seen.elements > 0, seen.elements, np.nan)
        used = np.exp2(np.round(seen.log_scales / elements))
        if kept[site] is not None:  # A layer that has no use for its scale keeps a 1.
            used = np.where((kept[site] == 1) | np.isnan(used), used, kept[site])
        found[site] = {
            "scale": used,
            "amax": np.where(seen.elements > 0, seen.amax, np.nan),
            "overflow": seen.overflows / elements,
            "underflow": seen.underflows / elements,
        }
        if elements.ndim == _BY_EXPERT:  # A layer is as well off as its worst expert.
            worst = {name: np.fmin if name == "scale" else np.fmax for name in found[site]}
            which = {tag: _worst_expert(found[site][cause]) for cause, tag in WORST_EXPERT.items()}
            found[site] = {name: worst[name].reduce(x, axis=1) for name, x in found[site].items()}
            found[site] |= which
    return _by_kind(found, sites)


def _worst_expert(shares: np.ndarray) -> np.ndarray:
    """Return, by layer and role, the expert with the largest share, or NaN if all are 0."""
    shares = np.nan_to_num(shares)
    return np.where(shares.any(axis=1), shares.argmax(axis=1), np.nan)


def diagnostics(found: Mapping[str, Any], sites: Sites) -> TensorStats:
    stats = {}
    for site, x in jax.device_get(found).items():
        read = diagnosis.read(x.sum(1) if x.ndim > _BY_EXPERT else x)
        stats[site] = {"error": read.error, "outrun": read.outrun, "exponents": read.histogram}
    return _by_kind(stats, sites)


def _by_kind(found: Mapping[str, Mapping[str, Any]], sites: Sites) -> TensorStats:
    """Regroup each site's statistics by kind of tensor, such as "mlp.down/input".

    A layer that does not quantize such a tensor has NaN. If no layer does, the kind is left out.
    """
    stats: dict[str, dict[str, np.ndarray]] = collections.defaultdict(dict)
    for site, by_name in found.items():
        first = next(iter(by_name.values()))
        for role in (role for role in Role if not np.isnan(first[..., role]).all()):
            for name, x in by_name.items():
                by_layer = x.reshape(-1, len(Role), *x.shape[first.ndim :])[:, role]
                if first.ndim > 1:  # It is stacked, over the layers that have the site.
                    own, layers = by_layer, list(sites[site].layers)
                    blank = np.nan if own.ndim == 1 else 0  # A histogram is empty.
                    by_layer = np.full(
                        (layers[-1] + 1, *own.shape[1:]), blank, np.result_type(own, blank)
                    )
                    by_layer[layers] = own
                stats[f"{site.removeprefix('layers.')}/{role.name.lower()}"][name] = by_layer
    return stats
