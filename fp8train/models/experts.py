"""A layer's mixture of experts, which stands in for its MLP."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from fp8train.config.model import ModelConfig
from fp8train.kernels import swiglu
from fp8train.models.layers import RMSNorm, geglu
from fp8train.models.mixer import LayerBuilder
from fp8train.models.packed import Places
from fp8train.models.routing import Load, route
from fp8train.models.stored import Arrays, Stored
from fp8train.parallel.layout import Axes, constrain
from fp8train.precision.experts.exchange import BY_TOKEN, ExpertLinear, Routed, Stream, expert_mlp
from fp8train.precision.experts.rounds import ExpertMLP
from fp8train.precision.matmul import MatmulAxes

_BIAS = "layers.mlp.bias"


class Experts(nnx.Module):
    """The experts' gated MLPs."""

    def __init__(self, layer: LayerBuilder) -> None:
        config = layer.config
        assert config.experts and config.expert_width
        self.count, self.swiglu = config.experts, config.activation == "silu"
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

    def __call__(
        self, x: Stream, chosen: Array, gates: Array, after: Array | None = None
    ) -> Stream:
        """Return the sum of each token's `chosen` experts' results, times their `gates`."""
        matmuls = self.gate_up.matmul(), self.down.matmul()
        activation = swiglu.reference if self.swiglu else geglu
        spec = ExpertMLP(matmuls, activation, self.count, self.remat)
        layers = [self.gate_up.projection(), self.down.projection()]
        return expert_mlp(spec, Routed(x, chosen, gates), layers, after)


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

    def __call__(
        self, x: Stream, norm: RMSNorm, places: Places, after: Array | None = None
    ) -> tuple[Stream, Stream, Load]:
        """Return the result; `x`, for the residual connection; and how the tokens were routed.

        The experts' weights are gathered beside whatever follows `after`.
        """
        normed = constrain(norm(x), BY_TOKEN)
        with jax.named_scope("router"):
            logits = _logits(normed, self.router[...])
            bias = None if self.bias is None else self.bias[...]
            chosen, gates, load = route(logits, bias, places.real, self.config, places.capacity)
        with jax.named_scope("experts"):
            y = self.experts(normed, chosen, gates, after)
        if self.shared is not None:
            with jax.named_scope("shared"):
                common, x = self.shared(x, norm, places)
            y += common
        return y, x, load


@functools.partial(jax.checkpoint, prevent_cse=False)  # Only the narrow input is saved.
def _logits(x: Stream, router: Array) -> Array:
    return jnp.einsum("bsw,ew->bse", x.astype(jnp.float32), router, precision="highest")


def rebalanced(
    config: ModelConfig, before: Arrays, after: Arrays, terms: Arrays, finite: Array
) -> Arrays:
    """Balance any routers as DeepSeek-V3 does: a busy expert's bias falls, an idle one's rises."""
    if _BIAS not in before:
        return after
    rate, tokens = jnp.where(finite, config.bias_step, 0), terms["expert_tokens"]
    return after | {_BIAS: before[_BIAS] + rate * jnp.sign(tokens.mean(-1, keepdims=True) - tokens)}


def reported(terms: Arrays) -> tuple[Arrays, Array | None]:
    """Return a step's metrics as they are logged, and each expert's load over an even share."""
    if (tokens := terms.get("expert_tokens")) is None:
        return terms, None
    others = {name: x for name, x in terms.items() if name != "expert_tokens"}
    loads = tokens / jnp.maximum(tokens.mean(-1, keepdims=True), 1e-9)
    return others | {"expert_load": loads.max()}, loads
