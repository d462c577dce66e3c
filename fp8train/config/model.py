"""The config's `model` section."""

import itertools
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from fp8train.config import limits
from fp8train.config.limits import Features, Heads, Layers, Vocabulary, Width
from fp8train.config.parse import Count, CountOrZero, Positive
from fp8train.errors import UsageError


@dataclass(frozen=True)
class RopeScaling:
    """Llama 3's RoPE scaling: slow rotations are slowed by `factor`, and fast ones are kept."""

    factor: Positive
    low_freq_factor: Positive
    high_freq_factor: Positive
    original_context: Count

    def __post_init__(self) -> None:
        if self.high_freq_factor <= self.low_freq_factor:
            raise UsageError(
                f"RoPE's high_freq_factor={self.high_freq_factor} must be above its "
                f"low_freq_factor={self.low_freq_factor}. Llama 3 has 4 and 1."
            )


@dataclass(frozen=True)
class ModelConfig:
    """A transformer's sizes and layer options."""

    layers: Layers
    width: Width
    heads: Heads
    kv_heads: Heads | None = None
    head_dim: Width | None = None
    mlp_width: Features | None = None
    vocab_size: Vocabulary | None = None
    tie_embeddings: bool = False
    rope_theta: Positive = 10_000.0
    norm_eps: Positive = 1e-5
    remat: Literal["none", "dots", "full"] = "none"
    # A checkpoint that lacks one of these keys has the feature off, so each defaults to off.
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    sliding_window: Count | None = None  # the tokens that one attends to, itself included
    full_attention_layers: tuple[CountOrZero, ...] = ()  # those that ignore the window
    rope_scaling: RopeScaling | None = None
    context: Count | None = None  # the longest text that it reads; by default a run's seq_len
    family: str | None = None  # what it is exported as; by default the first that fits
    pretrained: str | None = None

    def __post_init__(self) -> None:
        if self.kv_heads and self.heads % self.kv_heads:
            divisors = [n for n in range(1, min(self.heads, 1024) + 1) if self.heads % n == 0]
            raise UsageError(
                f"model.kv_heads={self.kv_heads} does not divide model.heads={self.heads}. "
                f"Use one of {', '.join(map(str, divisors))}."
            )
        if self.head_dim is None and self.width < 2 * self.heads:
            raise UsageError(
                f"model.width={self.width} leaves under 2 features for each of "
                f"model.heads={self.heads}. Use fewer heads, or set model.head_dim."
            )
        if outside := [n for n in self.full_attention_layers if n >= self.layers]:
            raise UsageError(
                f"model.full_attention_layers names layer {outside[0]}, but the layers run from "
                f"0 to {self.layers - 1}. Drop it."
            )
        _check_size(self.matrix_parameters)

    @property
    def matrix_parameters(self) -> int:
        """How many parameters its matrices hold, for a check of its size before JAX loads."""
        heads = 2 * (self.heads + (self.kv_heads or self.heads)) * self._head_dim
        tables = (self.vocab_size or 0) * (1 if self.tie_embeddings else 2)
        return self.width * (self.layers * (heads + 3 * self._mlp_width) + tables)

    @property
    def _head_dim(self) -> int:
        return self.head_dim or self.width // self.heads

    @property
    def _mlp_width(self) -> int:
        return self.mlp_width or -(-self.width // 12) * 32

    @property
    def slides(self) -> list[bool]:
        """Whether each layer has the sliding window."""
        full = self.full_attention_layers
        return [bool(self.sliding_window) and layer not in full for layer in range(self.layers)]

    @property
    def axis_sizes(self) -> dict[str, Any]:
        """The size of each logical axis that is not the model's width."""
        return {"heads": self.kv_heads, "mlp": self.mlp_width, "vocab": self.vocab_size}

    def reaches(self, length: int) -> list[int]:
        """How many earlier tokens each layer attends to, at most, in a text of `length`."""
        window = min(self.sliding_window or length, length)
        return [(window if slides else length) - 1 for slides in self.slides]

    def identity(self) -> dict[str, Any]:
        """The settings that a checkpoint must match. Remat changes no result, and folders move."""
        return {key: v for key, v in asdict(self).items() if key not in ("remat", "pretrained")}

    def resolved(self, tokenizer_size: int) -> "ModelConfig":
        """This model with every size filled in."""
        if self.vocab_size and self.vocab_size < tokenizer_size:
            raise UsageError(
                f"the tokenizer has {tokenizer_size:,} tokens, but the embedding of "
                f"{self.pretrained} has only {self.vocab_size:,} rows. Use the tokenizer that it "
                "was trained with, or resize its embedding first."
                if self.pretrained
                else f"model.vocab_size={self.vocab_size} is too small for the tokenizer's "
                f"{tokenizer_size} tokens. Raise it, or pass model.vocab_size=null."
            )
        return replace(
            self,
            kv_heads=self.kv_heads or self.heads,
            head_dim=self._head_dim,
            mlp_width=self._mlp_width,
            vocab_size=self.vocab_size or tokenizer_size,
        )


@dataclass(frozen=True)
class MLPConfig:
    """The sizes of a classifier."""

    kind: Literal["mlp"]
    layers: Layers
    width: Width
    features: Features = 784
    classes: Vocabulary = 10
    init_std: Positive = 0.1

    def __post_init__(self) -> None:
        _check_size(self.matrix_parameters)

    @property
    def matrix_parameters(self) -> int:
        sizes = [self.features, *[self.width] * self.layers, self.classes]
        return sum(inputs * outputs for inputs, outputs in itertools.pairwise(sizes))

    @property
    def axis_sizes(self) -> dict[str, Any]:
        return {}

    def identity(self) -> dict[str, Any]:
        return asdict(self)

    def resolved(self, tokenizer_size: int) -> "MLPConfig":
        return self


def _check_size(parameters: int) -> None:
    fix = "Lower model.layers or model.width."
    limits.refuse_above(limits.PARAMETERS, parameters, "the model has {} parameters", fix)
