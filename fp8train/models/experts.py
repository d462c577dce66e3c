"""A layer's mixture of experts, which stands in for its MLP."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from fp8train.config.model import ModelConfig
from fp8train.errors import UsageError
from fp8train.kernels import swiglu
from fp8train.kernels.choice import Kernels
from fp8train.models.layers import RMSNorm, geglu
from fp8train.models.packed import Places
from fp8train.models.routing import Load, Seating, route
from fp8train.models.stored import Stored
from fp8train.parallel.layout import Axes
from fp8train.parallel.manual import per_shard
from fp8train.precision.backend import Backend
from fp8train.precision.expert_linear import ExpertLinear
from fp8train.precision.grouped import grouped_matmul
from fp8train.precision.matmul import MatmulAxes
from fp8train.precision.recipe import Recipe

Stream = Float[Array, "batch seq width"]
_BY_TOKEN: Axes = ("batch", "sequence", None)


class Experts(nnx.Module):
    """The experts' gated MLPs. Each device gathers them all, and runs its own tokens."""

    def __init__(
        self, config: ModelConfig, recipe: Recipe, backend: Backend, rngs: nnx.Rngs
    ) -> None:
        assert config.experts and config.expert_width
        self.count, self.swiglu = config.experts, config.activation == "silu"
        plain = replace(backend, kernels=Kernels.XLA)

        def stacked(sizes: tuple[Any, Any], gain: float, axes: Axes, stored: Stored) -> Any:
            def one(key: Array) -> ExpertLinear:
                return ExpertLinear(
                    *sizes,
                    rngs=nnx.Rngs(key),
                    recipe=recipe,
                    backend=plain,
                    kernel_init=nnx.initializers.variance_scaling(gain, "fan_in", "normal"),
                    axes=MatmulAxes(weight=axes),
                    kernel_metadata={"stored": stored._replace(inputs=1, by_expert=True)},
                )

            return nnx.vmap(one)(jax.random.split(rngs.params(), self.count))

        width, inner = config.width, config.expert_width
        halves = Stored((("gate", 1), ("up", 1)), axis=-2)
        self.gate_up = stacked((width, (2, inner)), 1, ("hidden", None, "mlp"), halves)
        gain = 1 / (2 * config.layers)
        self.down = stacked((inner, width), gain, ("mlp", "hidden"), Stored((("down", 1),)))

    def __call__(self, x: Stream, chosen: Array, gates: Array) -> Stream:
        """The sum of each token's `chosen` experts' results, times their `gates`."""
        first, second = self.gate_up.local_matmul(), self.down.local_matmul()
        arrays, tree = jax.tree.flatten((self.gate_up.gathered(), self.down.gathered()))

        def local(x: Array, chosen: Array, gates: Array, *arrays: Array) -> tuple[Array]:
            gate_up, down = jax.tree.unflatten(tree, arrays)
            seating = Seating.of(chosen.reshape(-1, chosen.shape[-1]), self.count)
            rows = seating.dispatch(x.reshape(-1, x.shape[-1])).astype(first.recipe.dtype)
            with jax.named_scope("gate_up"):
                halves = grouped_matmul(first, rows, gate_up, seating.tiles)
            with jax.named_scope("down"):
                gated = swiglu.reference(halves) if self.swiglu else geglu(halves)
                rows = grouped_matmul(
                    second, gated.astype(second.recipe.dtype), down, seating.tiles
                )
            y = seating.combine(rows, gates.reshape(seating.row.shape))
            return (y.reshape(x.shape).astype(x.dtype),)

        by_token = [(own, _BY_TOKEN) for own in (x, chosen, gates)]
        whole = [(own, ()) for own in arrays]
        return per_shard(local, [*by_token, *whole], [(x.shape, _BY_TOKEN)])[0]


class Mixture(nnx.Module):
    """The router, its experts, and any MLP that all tokens share."""

    def __init__(
        self,
        config: ModelConfig,
        recipe: Recipe,
        backend: Backend,
        rngs: nnx.Rngs,
        shared: Callable[..., tuple[Stream, Stream]] | None,
    ) -> None:
        assert config.experts
        if not recipe.allows_kernels:
            raise UsageError(
                f"the recipe {recipe.name} cannot serve experts, which need scales of their own. "
                "Use precision=fp8, fp8_block or bf16."
            )
        self.config, self.shared = config, nnx.data(shared)
        router = nnx.initializers.normal(0.02)(rngs.params(), (config.experts, config.width))
        self.router = nnx.Param(router, axes=(None, None))
        self.experts = Experts(config, recipe, backend, rngs)

    def __call__(self, x: Stream, norm: RMSNorm, places: Places) -> tuple[Stream, Stream, Load]:
        """The result; `x`, for the residual connection; and how the tokens were routed."""
        normed = norm(x)
        with jax.named_scope("router"):
            chosen, gates, load = route(normed, self.router[...], places.real, self.config)
        with jax.named_scope("experts"):
            y = self.experts(normed, chosen, gates)
        if self.shared is not None:
            with jax.named_scope("shared"):
                common, x = self.shared(x, norm, places)
            y += common
        return y, x, load


def reported(terms: dict[str, Array]) -> dict[str, Array]:
    """A step's terms, with its count of each expert's tokens turned into what is logged."""
    if (tokens := terms.get("expert_tokens")) is None:
        return terms
    others = {name: x for name, x in terms.items() if name != "expert_tokens"}
    busiest = tokens.max(-1) / jnp.maximum(tokens.mean(-1), 1e-9)
    return others | {"expert_load": busiest.max()}
