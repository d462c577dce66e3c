"""The config's `model` section."""

import itertools
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from fp8train.config import limits
from fp8train.config.limits import Experts, Features, Heads, Layers, Vocabulary, Width
from fp8train.config.parse import Count, CountOrZero, NonNegative, Positive
from fp8train.config.rope import Rope, RopeScaling
from fp8train.errors import UsageError

_OF_BALANCE = ("balance_loss", "balance_pooled", "bias_rate", "expert_capacity")
_FREE = ("remat", "z_loss", "pretrained", "revision", *_OF_BALANCE)
REINTERPRETING = ("rope_theta", "rope_scaling", "local_rope_theta", "context", "family")
"""What a new run may change in its parent's model, as it does for a longer context."""
ADJUSTABLE = (*REINTERPRETING, "remat", "z_loss", *_OF_BALANCE)
_OF_EXPERTS = ("experts_per_token", "expert_width", "shared_width", "raw_gates", "router_bias")
_NEEDS = {
    "revision": "pretrained",
    "local_rope_theta": "sliding_window",
    "bias_rate": "router_bias",
}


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
    revision: str | None = None  # of `pretrained` on the Hub: a branch, a tag or a commit
    z_loss: NonNegative = 0.0  # the weight of the squared log of the softmax's sum, in training
    activation: Literal["silu", "gelu_tanh"] = "silu"  # of the MLP's gate
    post_norms: bool = False  # whether attention's and the MLP's results are normalized too
    norm_offset: bool = False  # whether a norm's gain is 1 + its weight
    scale_embedding: bool = False  # whether it is multiplied by the square root of the width
    query_scalar: Count | None = None  # scores are divided by its root; by default head_dim
    local_rope_theta: Positive | None = None  # of the layers that slide, which then have no scaling
    experts: Experts | None = None  # in each layer, in place of its one MLP
    experts_per_token: Experts | None = None
    expert_width: Features | None = None  # by default mlp_width
    shared_width: Features | None = None  # of an MLP beside the experts, which every token passes
    raw_gates: bool = False  # whether the chosen experts' weights are not made to sum to 1
    balance_loss: NonNegative | None = None  # the weight of the load-balancing loss
    balance_pooled: bool = False  # whether that loss pools the layers, as `transformers` does
    router_bias: bool = False  # whether a bias on each expert's logit balances the loads
    bias_rate: Positive | None = None  # how far a step moves that bias
    expert_capacity: Positive | None = None  # in training, as a multiple of an even share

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
        for key, needs in _NEEDS.items():
            if getattr(self, key) and not getattr(self, needs):
                raise UsageError(f"model.{key} has no effect without model.{needs}. Set both.")
        if self.rope_scaling and self.rope_scaling.kind == "yarn" and self.rope_theta <= 1:
            raise UsageError(f"YaRN needs a rope_theta above 1, and it is {self.rope_theta}.")
        self._check_experts()
        _check_size(self.matrix_parameters)

    def _check_experts(self) -> None:
        keys = _OF_EXPERTS + _OF_BALANCE * (not self.awaits_sizes)
        for key in (key for key in keys if getattr(self, key) and not self.experts):
            raise UsageError(f"model.{key} has no effect without model.experts. Set both.")
        if not self.experts:
            return
        if not self.experts_per_token or self.experts_per_token > self.experts:
            raise UsageError(
                f"model.experts_per_token={self.experts_per_token or 'null'} cannot work with "
                f"model.experts={self.experts}. Use a number from 1 to {self.experts}."
            )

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
        """A resolved model with one MLP in each layer, as wide as all that a token passes."""
        width = (self.experts_per_token or 0) * (self.expert_width or 0) + (self.shared_width or 0)
        plain = {key: getattr(ModelConfig, key) for key in ("experts", *_OF_EXPERTS, *_OF_BALANCE)}
        return replace(self, mlp_width=width or self.mlp_width, **plain)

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
        return {key: v for key, v in asdict(self).items() if key not in _FREE}

    def resolved(self, tokenizer_size: int) -> "ModelConfig":
        """This model with every size filled in."""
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
