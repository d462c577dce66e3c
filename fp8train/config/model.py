"""The config's `model` section. `configs/model/tiny.yaml` says what each key means."""

import itertools
from dataclasses import asdict, dataclass, replace
from typing import Annotated, Any, Literal, TypeVar

from fp8train.config import limits
from fp8train.config.keys import (
    ADJUSTABLE,
    BY_EFFECT,
    FITTED,
    HARMLESS,
    NOT_IDENTITY,
    PER_HOST,
    Formerly,
    Needs,
    check_needs,
    marked,
    without,
)
from fp8train.config.limits import ExpertCount, Features, Heads, Layers, Vocabulary, Width
from fp8train.config.parse import Count, CountOrZero, NonNegative, Positive
from fp8train.config.rope import Rope, RopeScaling
from fp8train.errors import UsageError

_Remat = Literal["none", "dots", "full"]
_T = TypeVar("_T")
_OfExperts = Annotated[_T, Needs("experts")]
_OfTraining = Annotated[_T, NOT_IDENTITY, ADJUSTABLE]
_OfBalance = _OfExperts[_OfTraining[_T]]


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
    rope_theta: Annotated[Positive, ADJUSTABLE] = 10_000.0
    norm_eps: Positive = 1e-5
    remat: Annotated[_OfTraining[_Remat], HARMLESS, FITTED] = "none"
    # A checkpoint that lacks one of these keys has the feature off, so each defaults to off.
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    sliding_window: Count | None = None
    full_attention_layers: tuple[CountOrZero, ...] = ()
    rope_scaling: Annotated[RopeScaling | None, ADJUSTABLE] = None
    context: Annotated[Count | None, ADJUSTABLE] = None
    family: Annotated[str | None, ADJUSTABLE] = None
    pretrained: Annotated[str | None, NOT_IDENTITY, BY_EFFECT, PER_HOST] = None
    revision: Annotated[str | None, NOT_IDENTITY, BY_EFFECT, Needs("pretrained")] = None
    z_loss: _OfTraining[NonNegative] = 0.0
    activation: Literal["silu", "gelu_tanh"] = "silu"
    post_norms: bool = False
    norm_offset: bool = False
    scale_embedding: bool = False
    query_scalar: Count | None = None
    local_rope_theta: Annotated[Positive | None, ADJUSTABLE, Needs("sliding_window")] = None
    experts: ExpertCount | None = None
    experts_per_token: _OfExperts[ExpertCount | None] = None
    expert_width: _OfExperts[Features | None] = None
    shared_width: _OfExperts[Features | None] = None
    raw_gates: _OfExperts[bool] = False
    balance_loss: Annotated[_OfBalance[NonNegative | None], Formerly(None)] = None
    balance_pooled: _OfBalance[bool] = False
    router_bias: _OfExperts[bool] = False
    bias_rate: Annotated[_OfBalance[Positive | None], Needs("router_bias")] = None
    expert_capacity: _OfBalance[Positive | None] = None
    mixers: tuple[str, ...] = ()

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
        if not self.awaits_sizes:
            check_needs(self, "model")
        if self.rope_scaling and self.rope_scaling.kind == "yarn" and self.rope_theta <= 1:
            raise UsageError(f"YaRN needs a rope_theta above 1, and it is {self.rope_theta}.")
        if self.experts and not 0 < (self.experts_per_token or 0) <= self.experts:
            raise UsageError(
                f"model.experts_per_token={self.experts_per_token or 'null'} cannot work with "
                f"model.experts={self.experts}. Use a number from 1 to {self.experts}."
            )
        _check_size(self.matrix_parameters)

    @property
    def awaits_sizes(self) -> bool:
        """Whether it names a pretrained model that is not yet read, and may bring experts."""
        return bool(self.pretrained) and not self.vocab_size

    @property
    def balance_weight(self) -> float:
        return 0.01 * (not self.router_bias) if self.balance_loss is None else self.balance_loss

    @property
    def bias_step(self) -> float:
        return self.bias_rate or 0.01

    def dense(self) -> "ModelConfig":
        """This resolved model, with each layer's experts replaced by one MLP of a token's cost."""
        width = (self.experts_per_token or 0) * (self.expert_width or 0) + (self.shared_width or 0)
        keys = marked(ModelConfig, Needs("experts"))
        plain = {key: getattr(ModelConfig, key) for key in keys}
        return replace(self, mlp_width=width or self.mlp_width, experts=None, **plain)

    @property
    def source(self) -> str | None:
        """The pretrained model's folder or Hub name, with its revision."""
        return f"{self.pretrained}@{self.revision}" if self.revision else self.pretrained

    @property
    def longest(self) -> int:
        """The longest text that it reads: `context`, or what YaRN stretches the original one to."""
        own = self.rope_scaling
        yarn = own.factor * (own.original_context or 0) if own and own.kind == "yarn" else 0
        return max(self.context or 0, int(yarn))

    @property
    def layer_mixers(self) -> list[str]:
        """Each layer's mixer: the names in `mixers`, repeated."""
        return list(itertools.islice(itertools.cycle(self.mixers or ["attention"]), self.layers))

    @property
    def ropes(self) -> list[Rope]:
        """Each layer's RoPE."""
        usual = Rope(self.rope_theta, self.rope_scaling)
        local = Rope(self.local_rope_theta) if self.local_rope_theta else usual
        return [local if slides else usual for slides in self.slides]

    @property
    def matrix_parameters(self) -> int:
        """How many parameters its matrices hold, for a check of its size before JAX loads."""
        heads = 2 * (self.heads + (self.kv_heads or self.heads)) * self._head_dim
        features = (self.experts or 1) * self._mlp_width + (self.shared_width or 0)
        tables = (self.vocab_size or 0) * (1 if self.tie_embeddings else 2)
        return self.width * (self.layers * (heads + 3 * features) + tables)

    @property
    def _head_dim(self) -> int:
        return self.head_dim or self.width // self.heads

    @property
    def _mlp_width(self) -> int:
        return self.expert_width or self.mlp_width or -(-self.width // 12) * 32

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
        """The settings that a checkpoint must match: those that decide the logits."""
        return without(asdict(self), marked(ModelConfig, NOT_IDENTITY))

    def resolved(self, tokenizer_size: int) -> "ModelConfig":
        """Fill in every size that is null, for a tokenizer of this size."""
        if self.vocab_size and self.vocab_size < tokenizer_size:
            raise UsageError(
                f"the tokenizer has {tokenizer_size:,} tokens, but the embedding of "
                f"{self.pretrained} has only {self.vocab_size:,} rows. Use the tokenizer that it "
                "was trained with. Tokens may be added to that."
                if self.pretrained
                else f"model.vocab_size={self.vocab_size} is too small for the tokenizer's "
                f"{tokenizer_size} tokens. Raise it, or pass model.vocab_size=null."
            )
        return replace(
            self,
            kv_heads=self.kv_heads or self.heads,
            head_dim=self._head_dim,
            mlp_width=self._mlp_width,
            expert_width=self.experts and self._mlp_width,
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
