"""RoPE's settings in a config.json, to our `model` keys and back."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from fp8train.config.parse import Count, Positive, convert
from fp8train.config.rope import SCALINGS, Rope, yarn_gain
from fp8train.errors import UsageError

ORIGINAL = "original_max_position_embeddings"
_THEIRS = {"original_context": ORIGINAL, "share": "partial_rotary_factor"}  # where they differ
_MSCALES = ("mscale", "mscale_all_dim")
_BESIDE = ("rope_theta", "rope_local_base_freq", "max_position_embeddings", ORIGINAL)
KEYS = {"type", "rope_type", "rope_theta", "factor", *_THEIRS.values()}
KEYS |= {key for needed, allowed in SCALINGS.values() for key in (*needed, *allowed)}


def rope_settings(values: Mapping[str, Any], default: Any = None) -> dict[str, Any]:
    """Find RoPE's settings: rope_scaling in `transformers` 4, and rope_parameters in 5."""
    rope = values.get("rope_scaling") or values.get("rope_parameters") or default or {}
    if not isinstance(rope, dict) or any(isinstance(value, dict) for value in rope.values()):
        raise UsageError("RoPE's settings must be one flat object, the same for every layer.")
    rope = rope | {"rope_type": rope.get("rope_type") or rope.get("type") or "default"}
    if rope["rope_type"] == "proportional":  # There the key has another meaning.
        return {"factor": 1, "share": rope.pop(_THEIRS["share"], 1), **rope}
    return rope


def read_rope(
    rope: Mapping[str, Any], values: Mapping[str, Any], *, latent: bool
) -> dict[str, Any]:
    """Return the `model` keys for the `rope_settings` of the config.json `values`."""
    kind, theta = rope["rope_type"], rope.get("rope_theta", values.get("rope_theta", 10_000.0))
    if kind == "default":
        return {"rope_theta": theta}
    context = values.get("max_position_embeddings")
    rope = {**rope, "original_context": values.get(ORIGINAL) or rope.get(ORIGINAL) or context}
    keys = ("factor", *SCALINGS[kind][0], *SCALINGS[kind][1])
    scaling = {key: rope.get(key) for key in keys} | {"kind": kind}
    if kind in ("yarn", "longrope") and scaling["factor"] is None:
        longest = convert(Count, context, "max_position_embeddings")
        scaling["factor"] = longest / convert(Count, rope["original_context"], ORIGINAL)
    weights: Any = [scaling.pop(key, None) or None for key in _MSCALES]
    if latent:  # which alone has a use for the two apart
        scaling |= dict(zip(_MSCALES, weights, strict=True))
    elif all(weights) and not scaling["attention_factor"]:
        by, *own = (convert(Positive, x, "YaRN's factor") for x in (scaling["factor"], *weights))
        scaling["attention_factor"] = yarn_gain(by, own[0]) / yarn_gain(by, own[1])
    return {"rope_theta": theta, "rope_scaling": scaling}


def write_rope(rope: Rope) -> dict[str, Any]:
    """Return Hugging Face's `rope_parameters` for one kind of layer."""
    scaling = asdict(rope.scaling) if rope.scaling else {}
    given = {_THEIRS.get(key, key): x for key, x in scaling.items() if x is not None}
    return {"rope_type": given.pop("kind", "default"), "rope_theta": rope.theta, **given}


def with_rope(original: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """Return a text model's `original` config.json with the RoPE and the context of `own`."""
    earlier = original.get("rope_scaling") or original.get("rope_parameters") or {}
    of_images = {key: x for key, x in earlier.items() if key.startswith("mrope")}
    kept = {key: x for key, x in original.items() if key != "rope_scaling"}
    ropes = {key: own[key] | of_images for key in own.keys() & {"rope_scaling", "rope_parameters"}}
    return kept | {key: own[key] for key in _BESIDE if key in own} | ropes
