"""The config's `lora` section."""

import fnmatch
from dataclasses import dataclass, replace
from typing import Any, Literal

from fp8train.config.limits import Rank
from fp8train.config.parse import CountOrZero, Positive
from fp8train.errors import UsageError, suggest

SITES = {
    "attention.q": ("q_proj", "attention.qkv"),
    "attention.k": ("k_proj", "attention.qkv"),
    "attention.v": ("v_proj", "attention.qkv"),
    "attention.out": ("o_proj",),
    "mlp.gate": ("gate_proj", "mlp.gate_up"),
    "mlp.up": ("up_proj", "mlp.gate_up"),
    "mlp.down": ("down_proj",),
}
"""Each projection that can have an adapter, with its other names: PEFT's, and its fused site's."""


@dataclass(frozen=True)
class LoraConfig:
    """Low-rank adapters over frozen weights. A `rank` turns them on."""

    rank: Rank | None = None
    alpha: Positive | None = None  # an adapter's product is multiplied by alpha / rank
    sites: tuple[str, ...] | None = None
    base: Literal["fp8", "bf16"] | None = None  # how the frozen weights are held
    tokens: tuple[CountOrZero, ...] | None = None  # whose rows of the embedding and the head train
    base_path: str | None = None  # where a checkpoint's base lies, if it has moved

    def __post_init__(self) -> None:
        for key in ("alpha", "sites", "base"):
            if getattr(self, key) is not None and not self.rank:
                raise UsageError(f"lora.{key} has no effect without lora.rank. Pass lora.rank=16.")
        if self.tokens and not self.rank:
            raise UsageError("lora.tokens has no effect without lora.rank. Pass lora.rank=16.")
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
        parts = name.split(".")
        return f"{parts[0]}.{parts[-1]}" in self.adapted

    @property
    def gain(self) -> float:
        """What multiplies an adapter's product."""
        return self.alpha / self.rank if self.alpha and self.rank else 2.0

    def identity(self) -> dict[str, Any]:
        """What a checkpoint's identity gains: the settings that give adapters their meaning."""
        if not self.rank:
            return {}
        alpha = self.alpha or self.gain * self.rank
        tokens = {"tokens": list(self.tokens)} if self.tokens else {}
        return {"lora": {"rank": self.rank, "alpha": alpha, "sites": self.adapted, **tokens}}

    def following(self) -> "LoraConfig":
        """The same adapters, over a base that follows the recipe."""
        return replace(self, base=None)


def _matching(pattern: str) -> list[str]:
    """A pattern is a name, its start, its end or a glob, as in `precision.per_layer`."""
    globs = (pattern, f"*.{pattern}", f"{pattern}.*")
    found = [
        site
        for site, others in SITES.items()
        if any(fnmatch.fnmatchcase(name, glob) for name in (site, *others) for glob in globs)
    ]
    if not found:
        raise UsageError(
            f"lora.sites has {pattern}, which is no layer's projection. {suggest(pattern, SITES)}"
        )
    return found
