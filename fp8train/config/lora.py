"""The config's `lora` section."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from fp8train.config.keys import BY_EFFECT, PER_HOST, Needs, check_needs, selects
from fp8train.config.parse import CountOrZero, Positive, between
from fp8train.errors import UsageError, suggest

_QKV = ("qkv_proj", "in_proj_qkv", "attention.qkv")
SITES = {
    "attention.q": ("q_proj", "q_a_proj", "q_b_proj", *_QKV),
    "attention.k": ("k_proj", "kv_a_proj_with_mqa", "kv_b_proj", *_QKV),
    "attention.v": ("v_proj", "in_proj_z", *_QKV),
    "attention.out": ("o_proj", "out_proj"),
    "mlp.gate": ("gate_proj", "gate_up_proj", "mlp.gate_up"),
    "mlp.up": ("up_proj", "gate_up_proj", "mlp.gate_up"),
    "mlp.down": ("down_proj",),
}
"""Each projection that can have an adapter, with its other names: PEFT's, and its fused site's."""

# The other mixers' projections go with the part of attention that is most like them.
_MIXERS = ("attention", "global_attention", "latent", "deltanet")
_LIKE = {"query": "q", "q_down": "q", "q_up": "q", "kv_down": "kv", "kv_up": "kv", "z": "v"}
Rank = Annotated[int, between(1, 2**12)]
_RANKED = Needs("rank", "Pass lora.rank=16.")


@dataclass(frozen=True)
class LoraConfig:
    """Low-rank adapters over frozen weights. A `rank` turns them on."""

    rank: Rank | None = None
    alpha: Annotated[Positive | None, _RANKED] = None  # the product is scaled by alpha / rank
    sites: Annotated[tuple[str, ...] | None, _RANKED] = None
    base: Annotated[Literal["fp8", "bf16"] | None, _RANKED] = None  # how frozen weights are held
    tokens: Annotated[tuple[CountOrZero, ...] | None, _RANKED] = None  # whose rows train too
    base_path: Annotated[str | None, BY_EFFECT, PER_HOST] = None  # if the base has moved

    def __post_init__(self) -> None:
        check_needs(self, "lora")
        if self.sites == ():
            raise UsageError("lora.sites is empty, so nothing would train. Drop it, for all.")
        _ = self.adapted  # Raises if a site is misspelt.

    @property
    def adapted(self) -> list[str]:
        """The projections that have an adapter."""
        chosen = {site for pattern in self.sites or ["*"] for site in _matching(pattern)}
        return [site for site in SITES if site in chosen and self.rank]

    def adapts(self, name: str) -> bool:
        """Whether a layer's stored projection has an adapter. Experts go with the MLP.

        >>> LoraConfig(8, sites=("down",)).adapts("mlp.experts.down")
        True
        """
        module, *_, part = name.split(".")
        sites = [f"{module}.{part}"]
        if module in _MIXERS:
            sites = [f"attention.{like}" for like in _LIKE.get(part, [part])]
        return self.adapts_all or any(site in self.adapted for site in sites)

    @property
    def adapts_all(self) -> bool:
        """Whether every projection has an adapter, those of a plugin's mixer included."""
        return len(self.adapted) == len(SITES)

    @property
    def gain(self) -> float:
        """What multiplies an adapter's product."""
        return self.alpha / self.rank if self.alpha and self.rank else 2.0

    def identity(self) -> dict[str, Any]:
        """The settings that a checkpoint of adapters must match, as a part of its identity."""
        if not self.rank:
            return {}
        alpha = self.alpha or self.gain * self.rank
        tokens = {"tokens": list(self.tokens)} if self.tokens else {}
        return {"lora": {"rank": self.rank, "alpha": alpha, "sites": self.adapted, **tokens}}

    def following(self) -> "LoraConfig":
        """The same adapters, over a base that follows the recipe."""
        return replace(self, base=None)


def inherited_settings(identity: Mapping[str, Any]) -> dict[str, Any]:
    """The shortest `lora` section that gives the adapters of a checkpoint's `identity`."""
    implied = LoraConfig(identity["rank"]).identity()["lora"]
    stated = {key: identity[key] for key in ("alpha", "sites") if identity[key] != implied[key]}
    return {"rank": identity["rank"], **stated}


def _matching(pattern: str) -> list[str]:
    found = [x for x, others in SITES.items() if any(selects(pattern, n) for n in (x, *others))]
    if not found:
        raise UsageError(
            f"lora.sites has {pattern}, which is no layer's projection. {suggest(pattern, SITES)}"
        )
    return found
