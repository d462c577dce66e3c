"""The config's `model` section. `configs/model/tiny.yaml` says what each key means."""

import itertools
import math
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
    OfMixers,
    check_needs,
    marked,
    without,
)
from fp8train.config.limits import ExpertCount, Features, Heads, Layers, Vocabulary, Width
from fp8train.config.model_size import matrix_parameters
from fp8train.config.parse import Count, CountOrZero, NonNegative, Positive, between
from fp8train.config.rope import Rope, RopeScaling
from fp8train.errors import UsageError

_Remat = Literal["none", "dots", "attention", "full"]
_T = TypeVar("_T")
_OfExperts = Annotated[_T, Needs("experts")]
_OfTraining = Annotated[_T, NOT_IDENTITY, ADJUSTABLE]
_OfBalance = _OfExperts[_OfTraining[_T]]
_OfAttention = Annotated[_T, OfMixers(("attention", "global_attention"))]
_OfGlobal = Annotated[_T, OfMixers(("global_attention",))]
_OfLatent = Annotated[_T, OfMixers(("latent",))]
_OfDeltaNet = Annotated[_T, OfMixers(("deltanet",))]
_LayerList = tuple[CountOrZero, ...]
_DIVISORS = {
    "kv_heads": "heads",
    "global_kv_heads": "heads",
    "deltanet_heads": "deltanet_value_heads",
    "expert_groups": "experts",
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
    rope_theta: Annotated[Positive, ADJUSTABLE] = 10_000.0
    norm_eps: Positive = 1e-5
    remat: Annotated[_OfTraining[_Remat], HARMLESS, FITTED] = "none"
    # A checkpoint that lacks one of these keys has the feature off, so each defaults to off.
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    sliding_window: Count | None = None
    full_attention_layers: _LayerList = ()
    rope_scaling: Annotated[RopeScaling | None, ADJUSTABLE] = None
    context: Annotated[Count | None, ADJUSTABLE] = None
    family: Annotated[str | None, ADJUSTABLE] = None
    pretrained: Annotated[str | None, NOT_IDENTITY, BY_EFFECT, PER_HOST] = None
    revision: Annotated[str | None, NOT_IDENTITY, BY_EFFECT, Needs("pretrained")] = None
    z_loss: _OfTraining[NonNegative] = 0.0
    activation: Literal["silu", "gelu_tanh", "clamped_swiglu"] = "silu"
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
    bias_rate: Annotated[_OfBalance[NonNegative | None], Needs("router_bias")] = None
    expert_capacity: _OfBalance[Positive | None] = None
    mixers: tuple[str, ...] = ()
    swiglu_limit: Positive | None = None
    swiglu_alpha: Positive | None = None
    post_norms_only: Annotated[bool, Needs("post_norms")] = False
    layer_scale: bool = False
    layer_embedding_width: Width | None = None
    logit_cap: Positive | None = None
    rope_dims: Width | None = None
    no_rope_layers: _LayerList = ()
    query_growth: Annotated[_OfAttention[Positive | None], Needs("query_growth_span")] = None
    query_growth_span: Annotated[Count | None, Needs("query_growth")] = None
    attention_sinks: _OfAttention[bool] = False
    attention_gate: _OfAttention[bool] = False
    qk_norm_whole: Annotated[_OfAttention[bool], Needs("qk_norm")] = False
    value_norm: _OfAttention[bool] = False
    shared_kv_layers: _OfAttention[Layers | None] = None
    shared_kv_double_mlp: Annotated[bool, Needs("shared_kv_layers")] = False
    global_kv_heads: _OfGlobal[Heads | None] = None
    global_head_dim: _OfGlobal[Width | None] = None
    global_keys_as_values: _OfGlobal[bool] = False
    kv_rank: _OfLatent[Width | None] = None
    q_rank: _OfLatent[Width | None] = None
    value_dim: _OfLatent[Width | None] = None
    rope_interleaved: _OfLatent[bool] = False
    deltanet_heads: _OfDeltaNet[Heads | None] = None
    deltanet_value_heads: _OfDeltaNet[Heads | None] = None
    deltanet_dim: _OfDeltaNet[Width | None] = None
    deltanet_value_dim: _OfDeltaNet[Width | None] = None
    deltanet_conv: _OfDeltaNet[Annotated[int, between(1, 64)] | None] = None
    dense_layers: _OfExperts[_LayerList] = ()
    dense_width: Annotated[_OfExperts[Features | None], Needs("dense_layers")] = None
    sigmoid_router: _OfExperts[bool] = False
    expert_groups: Annotated[_OfExperts[ExpertCount | None], Needs("groups_per_token")] = None
    groups_per_token: Annotated[_OfExperts[ExpertCount | None], Needs("expert_groups")] = None
    gate_scale: _OfExperts[Positive | None] = None
    shared_gate: Annotated[_OfExperts[bool], Needs("shared_width")] = False
    expert_norms: Annotated[_OfExperts[bool], Needs("shared_width")] = False

    def __post_init__(self) -> None:
        for part, whole in _DIVISORS.items():
            if (count := getattr(self, part)) and (total := getattr(self, whole) or 0) % count:
                divisors = [n for n in range(1, min(total, 1024) + 1) if total % n == 0]
                raise UsageError(
                    f"model.{part}={count} does not divide model.{whole}={total}. "
                    f"Use one of {', '.join(map(str, divisors))}."
                )
        if self.head_dim is None and self.width < 2 * self.heads:
            raise UsageError(
                f"model.width={self.width} leaves under 2 features for each of "
                f"model.heads={self.heads}. Use fewer heads, or set model.head_dim."
            )
        for key in ("full_attention_layers", "no_rope_layers", "dense_layers"):
            if outside := [n for n in getattr(self, key) if n >= self.layers]:
                raise UsageError(
                    f"model.{key} names layer {outside[0]}, but the layers run from "
                    f"0 to {self.layers - 1}. Drop it."
                )
        if not self.awaits_sizes:
            check_needs(self, "model")
            self._check_mixers()
        if self.rope_scaling and self.rope_scaling.kind == "yarn" and self.rope_theta <= 1:
            raise UsageError(f"YaRN needs a rope_theta above 1, and it is {self.rope_theta}.")
        if self.experts and not 0 < (self.experts_per_token or 0) <= self.experts:
            raise UsageError(
                f"model.experts_per_token={self.experts_per_token or 'null'} cannot work with "
                f"model.experts={self.experts}. Use a number from 1 to {self.experts}."
            )
        if self.experts:
            self._check_experts(self.experts)
        _check_size(self.matrix_parameters)

    def _check_mixers(self) -> None:
        mixers, dim = self.layer_mixers, self._head_dim
        for key, mark in marked(ModelConfig, OfMixers).items():
            if getattr(self, key) and not set(mark.names) & set(mixers):
                raise UsageError(
                    f"model.{key} has no effect unless model.mixers has {mark.names[0]}. Drop it."
                )
        for key in ("swiglu_limit", "swiglu_alpha"):
            if getattr(self, key) and self.activation != "clamped_swiglu":
                raise UsageError(f"model.{key} needs model.activation=clamped_swiglu. Set both.")
        if self.rope_dims and (self.rope_dims % 2 or self.rope_dims > dim):
            raise UsageError(
                f"model.rope_dims={self.rope_dims} cannot work with heads of {dim} features. Use "
                f"an even number, up to {dim}."
            )
        if self.rope_scaling and self.rope_scaling.kind == "longrope":
            pairs, own = (self.rope_dims or dim) // 2, self.rope_scaling
            if {len(own.short_factor or ()), len(own.long_factor or ())} != {pairs}:
                raise UsageError(f"RoPE's short_factor and long_factor need {pairs} entries each.")
        if self.shared_kv_layers:
            first = max(self.layers - self.shared_kv_layers, 0)
            lenders = {"attention", "global_attention"}.intersection(mixers[:first])
            if lacking := set(mixers[first:]) - lenders:
                raise UsageError(
                    f"model.shared_kv_layers={self.shared_kv_layers} takes in a layer of "
                    f"{min(lacking)}, for which no earlier layer has keys and values. Lower it."
                )

    def _check_experts(self, experts: int) -> None:
        if len(set(self.dense_layers)) == self.layers:
            raise UsageError("model.dense_layers names every layer. Drop it, and model.experts.")
        if self.shared_kv_double_mlp:
            raise UsageError("model.shared_kv_double_mlp is not implemented for experts. Drop it.")
        if (groups := self.expert_groups) and (kept := self.groups_per_token):
            size = experts // groups
            if size < 2 or kept > groups or kept * size < (self.experts_per_token or 0):
                raise UsageError(
                    f"model.groups_per_token={kept} of model.expert_groups={groups} cannot work. A "
                    "group needs two experts, and those chosen must hold model.experts_per_token."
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
        usual = 0.001 if self.sigmoid_router else 0.01  # The first moves a score, and not a logit.
        return usual if self.bias_rate is None else self.bias_rate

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
        usual = Rope(self.rope_theta, self.rope_scaling, self.rope_dims)
        local = Rope(self.local_rope_theta, None, usual.dims) if self.local_rope_theta else usual
        ropes = [local if slides else usual for slides in self.slides]
        return [x._replace(dims=0) if n in self.no_rope_layers else x for n, x in enumerate(ropes)]

    @property
    def head_sizes(self) -> set[int]:
        """The sizes of the heads that a resolved model's attention has."""
        latent = max(self._head_dim, self.value_dim or 0)
        own = {"global_attention": self.global_head_dim, "latent": latent}
        return {own.get(mixer) or self._head_dim for mixer in self.layer_mixers}

    @property
    def matrix_parameters(self) -> int:
        """How many parameters its matrices hold, for a check of its size before JAX loads."""
        return matrix_parameters(vars(self) | self._sizes(), self.layer_mixers)

    @property
    def _head_dim(self) -> int:
        return self.head_dim or self.width // self.heads

    @property
    def _mlp_width(self) -> int:
        return self.expert_width or self.mlp_width or _usual_mlp_width(self.width)

    def _sizes(self) -> dict[str, Any]:
        """Each size that its layers need, with the default of any that is null."""
        dim, mixers = self._head_dim, self.layer_mixers
        usual: dict[str, Any] = {"kv_heads": self.heads, "head_dim": dim}
        if self.activation == "clamped_swiglu":
            usual |= {"swiglu_limit": 7.0, "swiglu_alpha": 1.702}
        if self.dense_layers:
            usual["dense_width"] = _usual_mlp_width(self.width)
        if "global_attention" in mixers:
            usual |= {"global_kv_heads": self.kv_heads or self.heads, "global_head_dim": dim}
        if "latent" in mixers:
            usual |= {"kv_rank": -(-self.width // 64) * 16, "value_dim": dim}
            usual["rope_dims"] = max(dim // 4, 1) * 2
        if "deltanet" in mixers:
            values = self.deltanet_value_heads
            usual["deltanet_value_heads"] = self.deltanet_heads or self.heads
            usual |= {"deltanet_heads": values or self.heads, "deltanet_conv": 4}
            usual |= {"deltanet_dim": dim, "deltanet_value_dim": self.deltanet_dim or dim}
        widths = {"mlp_width": self._mlp_width, "expert_width": self.experts and self._mlp_width}
        return {key: getattr(self, key) or x for key, x in usual.items()} | widths

    @property
    def slides(self) -> list[bool]:
        """Whether each layer has the sliding window."""
        full = {n for n, mixer in enumerate(self.layer_mixers) if mixer == "global_attention"}
        full.update(self.full_attention_layers)
        return [bool(self.sliding_window) and layer not in full for layer in range(self.layers)]

    @property
    def axis_sizes(self) -> dict[str, Any]:
        """For each logical axis that is not the model's width, what divides all of its sizes."""
        own = {"global_attention": self.global_kv_heads, "deltanet": self.deltanet_heads}
        heads = [(own | {"latent": self.heads}).get(x, self.kv_heads) for x in self.layer_mixers]
        widths = (self.mlp_width, self.dense_width, self.shared_width)
        common = [math.gcd(*filter(None, sizes)) for sizes in (heads, widths)]
        return {"heads": common[0], "mlp": common[1], "vocab": self.vocab_size}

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
        return replace(self, **self._sizes(), vocab_size=self.vocab_size or tokenizer_size)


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


def _usual_mlp_width(width: int) -> int:
    return -(-width // 12) * 32


def _check_size(parameters: int) -> None:
    fix = "Lower model.layers or model.width."
    limits.refuse_above(limits.PARAMETERS, parameters, "the model has {} parameters", fix)
