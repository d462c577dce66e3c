"""A layer's mixture of experts, which stands in for its MLP."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from fp8train.config.model import ModelConfig
from fp8train.models.layers import RMSNorm, activation_of, wide_dot
from fp8train.models.mixer import LayerBuilder
from fp8train.models.packed import Places
from fp8train.models.routing import Load, picked, route
from fp8train.models.stored import Arrays, Stored
from fp8train.parallel.layout import Axes, constrain
from fp8train.precision.experts.exchange import BY_TOKEN, ExpertLinear, Routed, Stream, expert_mlp
from fp8train.precision.experts.rounds import ExpertMLP
from fp8train.precision.matmul import MatmulAxes

ROUTER_BIAS = "layers.mlp.bias"


class Experts(nnx.Module):
    """The experts' gated MLPs."""

    def __init__(self, layer: LayerBuilder) -> None:
        config = layer.config
        assert config.experts and config.expert_width
        self.count, self.activation = config.experts, activation_of(config)
        self.remat = config.remat != "none"

        def stacked(sizes: tuple[Any, Any], gain: float, axes: Axes, stored: Stored) -> Any:
            stored = stored._replace(inputs=1, by_expert=True)

            def one(key: Array) -> ExpertLinear:
                return ExpertLinear(
                    *sizes,
                    rngs=nnx.Rngs(key),
                    recipe=layer.recipe,
                    backend=layer.backend,
                    kernel_init=nnx.initializers.variance_scaling(gain, "fan_in", "normal"),
                    axes=MatmulAxes(weight=("experts", *axes)),
                    kernel_metadata={"role": "matrix", "stored": stored},
                )

            return nnx.vmap(one)(jax.random.split(layer.rngs.params(), self.count))

        width, inner = config.width, config.expert_width
        halves = Stored((("gate", 1), ("up", 1)), axis=-2)
        self.gate_up = stacked((width, (2, inner)), 1, ("hidden", None, "mlp"), halves)
        gain = 1 / (2 * config.layers)
        self.down = stacked((inner, width), gain, ("mlp", "hidden"), Stored((("down", 1),)))
        self.biased = config.mlp_bias
        if self.biased:
            own = Stored((("gate.bias", 1), ("up.bias", 1)), axis=-2, depth=0, by_expert=True)
            self.gate_up_bias = nnx.Param(
                jnp.zeros((self.count, 2, inner)), role="bias", stored=own
            )
            own = Stored((("down.bias", 1),), depth=0, by_expert=True)
            self.down_bias = nnx.Param(jnp.zeros((self.count, width)), role="bias", stored=own)

    def __call__(
        self, x: Stream, chosen: Array, gates: Array, after: Array | None = None
    ) -> Stream:
        """Return the sum of each token's `chosen` experts' results, times their `gates`."""
        matmuls = self.gate_up.matmul(), self.down.matmul()
        spec = ExpertMLP(matmuls, self.activation, self.count, self.remat)
        first, second = self.gate_up.projection(), self.down.projection()
        if not self.biased:
            return expert_mlp(spec, Routed(x, chosen, gates), [first, second], after)
        first = first._replace(addend=_Biased(self.gate_up_bias[...], first.addend))
        y = expert_mlp(spec, Routed(x, chosen, gates), [first, second], after)
        # The gates come before the second projection, so its biases are weighed here.
        by_expert = (jax.nn.one_hot(chosen, self.count) * gates[..., None]).sum(2)
        return y + wide_dot(by_expert, self.down_bias[...].T).astype(y.dtype)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Biased:
    """An expert's addend: its bias, beside any other."""

    bias: Array
    other: Any

    def __call__(self, x: Array) -> Array:
        bias = jnp.broadcast_to(self.bias, (len(x), *self.bias.shape)).astype(x.dtype)
        return bias + self.other(x) if self.other else bias


class Mixture(nnx.Module):
    """The router, its experts, and any MLP that all tokens share."""

    def __init__(
        self, layer: LayerBuilder, shared: Callable[..., tuple[Stream, Stream]] | None
    ) -> None:
        self.config = config = layer.config
        assert config.experts
        self.shared = nnx.data(shared)
        router = nnx.initializers.normal(0.02)(layer.rngs.params(), (config.experts, config.width))
        self.router = nnx.Param(router, role="router", axes=(None, None))
        bias = nnx.Param(jnp.zeros(config.experts), role="bias")
        self.bias = nnx.data(bias if config.router_bias else None)
        self.experts = Experts(layer)
        if config.mlp_bias:
            self.logit_bias = nnx.Param(jnp.zeros(config.experts), role="bias")
        if config.shared_gate:
            self.shared_gate = nnx.Param(jnp.zeros((1, config.width)), role="router")
        if config.expert_norms:
            norms = (RMSNorm(config.width, config) for _ in range(4))
            self.router_norm, self.experts_norm, self.experts_post_norm, self.shared_post_norm = (
                norms
            )
            self.expert_gains = nnx.Param(jnp.ones(config.experts), role="gain")

    def __call__(
        self, x: Stream, norm: RMSNorm, places: Places, after: Array | None = None
    ) -> tuple[Stream, Stream, Load]:
        """Return the result; `x`, for the residual connection; and how the tokens were routed.

        The experts' weights are gathered beside whatever follows `after`.
        """
        own_norms = self.config.expert_norms
        normed = constrain((self.experts_norm if own_norms else norm)(x), BY_TOKEN)
        with jax.named_scope("router"):
            chosen, gates, load = self._route(x, normed, places)
        with jax.named_scope("experts"):
            y = self.experts(normed, chosen, gates, after)
        if self.shared is None:
            return y, x, load
        with jax.named_scope("shared"):
            common, x = self.shared(x, norm, places)
        if own_norms:
            y, common = self.experts_post_norm(y), self.shared_post_norm(common)
        if self.config.shared_gate:
            with jax.named_scope("router"):
                gate = jax.nn.sigmoid(wide_dot(normed, self.shared_gate[...]))
            common = (common.astype(jnp.float32) * gate).astype(common.dtype)
        return y + common, x, load

    def _route(self, x: Stream, normed: Stream, places: Places) -> tuple[Array, Array, Load]:
        config, router = self.config, self.router[...]
        if config.expert_norms:
            normed, router = constrain(self.router_norm(x), BY_TOKEN), router * config.width**-0.5
        logits = wide_dot(normed, router)
        logits = logits + self.logit_bias[...][None, None] if config.mlp_bias else logits
        bias = None if self.bias is None else self.bias[...]
        how = (config, places.capacity, places.experts)
        chosen, gates, load = route(logits, bias, places.real, *how)
        if config.expert_norms:
            gates *= picked(self.expert_gains[...][None, None], chosen)
        return chosen, gates, load


def rebalanced(
    config: ModelConfig, before: Arrays, after: Arrays, terms: Arrays, finite: Array
) -> Arrays:
    """Balance any routers as DeepSeek-V3 does: a busy expert's bias falls, an idle one's rises."""
    if ROUTER_BIAS not in before:
        return after
    rate, tokens = jnp.where(finite, config.bias_step, 0), terms["expert_tokens"]
    return after | {
        ROUTER_BIAS: before[ROUTER_BIAS] + rate * jnp.sign(tokens.mean(-1, keepdims=True) - tokens)
    }


def reported(terms: Arrays) -> tuple[Arrays, Array | None]:
    """Return a step's metrics as they are logged, and each expert's load over an even share."""
    if (tokens := terms.get("expert_tokens")) is None:
        return terms, None
    others = {name: x for name, x in terms.items() if name != "expert_tokens"}
    loads = tokens / jnp.maximum(tokens.mean(-1, keepdims=True), 1e-9)
    return others | {"expert_load": loads.max()}, loads
