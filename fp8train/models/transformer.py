"""A Llama-style decoder."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from fp8train.config.schema import ModelConfig
from fp8train.models.attention import blockwise_attention, cudnn_attention
from fp8train.models.layers import RMSNorm, rope
from fp8train.models.loss import Head
from fp8train.precision.linear import Linear
from fp8train.precision.lowering import Lowering
from fp8train.precision.matmul import MatmulAxes
from fp8train.precision.prologue import SwiGLU
from fp8train.precision.recipe import Recipe
from fp8train.precision.recipes.wide import Wide
from fp8train.sharding.layout import Axes, constrain

Stream = Float[Array, "batch seq width"]
STREAM: Axes = ("batch", "sequence", "embed")

_REMAT_POLICIES = {
    "dots": jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
    "full": jax.checkpoint_policies.nothing_saveable,
}


def _from_stream(*axes: str | None) -> MatmulAxes:
    return MatmulAxes(STREAM, ("hidden", *axes), ("batch", None, *axes))


def _to_stream(*axes: str | None) -> MatmulAxes:
    return MatmulAxes(("batch", None, *axes), (*axes, "hidden"), STREAM)


def _init(gain: float = 1.0) -> nnx.Initializer:
    return nnx.initializers.variance_scaling(gain, "fan_in", "normal")


class Attention(nnx.Module):
    def __init__(self, config: ModelConfig, linear: Callable[..., Linear]) -> None:
        assert config.kv_heads and config.head_dim
        self.theta = config.rope_theta
        self.lowering = Lowering.CPU  # The step builder sets these, as it does each Linear's.
        self.cudnn = False
        group = config.heads // config.kv_heads
        # Each key head lies beside its value and its queries, so a shard holds whole groups.
        self.qkv = linear(
            config.width,
            (config.kv_heads, group + 2, config.head_dim),
            kernel_init=_init(),
            axes=_from_stream("heads", None, None),
        )
        self.out = linear(
            (config.kv_heads, group, config.head_dim),
            config.width,
            kernel_init=_init(1 / (2 * config.layers)),
            axes=_to_stream("heads", None, None),
        )

    def __call__(self, x: Stream, norm: RMSNorm) -> Stream:
        with jax.named_scope("qkv"):
            qkv = self.qkv(x, norm.prologue, norm.weight[...])
        q, k, v = jnp.split(qkv, [qkv.shape[3] - 2, qkv.shape[3] - 1], axis=3)
        q, k = rope(q, self.theta), rope(k.squeeze(3), self.theta)
        v = v.squeeze(3)
        mixed = (
            cudnn_attention(q, k, v) if self.cudnn else blockwise_attention(q, k, v, self.lowering)
        )
        with jax.named_scope("out"):
            return self.out(mixed)


class FeedForward(nnx.Module):
    def __init__(self, config: ModelConfig, linear: Callable[..., Linear]) -> None:
        self.gate_up = linear(
            config.width, (2, config.mlp_width), kernel_init=_init(), axes=_from_stream(None, "mlp")
        )
        self.down = linear(
            config.mlp_width,
            config.width,
            kernel_init=_init(1 / (2 * config.layers)),
            axes=_to_stream("mlp"),
        )

    def __call__(self, x: Stream, norm: RMSNorm) -> Stream:
        with jax.named_scope("gate_up"):
            gate_up = self.gate_up(x, norm.prologue, norm.weight[...])
        with jax.named_scope("down"):
            return self.down(gate_up, SwiGLU())


class Block(nnx.Module):
    def __init__(self, config: ModelConfig, recipe: Recipe, rngs: nnx.Rngs) -> None:
        linear = functools.partial(Linear, recipe=recipe, rngs=rngs)
        self.attention_norm = RMSNorm(config.width, config.norm_eps)
        self.attention = Attention(config, linear)
        self.mlp_norm = RMSNorm(config.width, config.norm_eps)
        self.mlp = FeedForward(config, linear)

    def __call__(self, x: Stream) -> Stream:
        # Scopes repeat the attribute names: `verify` finds a layer's matmuls by its path.
        with jax.named_scope("attention"):
            x += self.attention(x, self.attention_norm)
        with jax.named_scope("mlp"):
            return x + self.mlp(x, self.mlp_norm)


class Transformer(nnx.Module):
    """Predicts each next token. The blocks follow `recipe`; all else stays wide."""

    def __init__(
        self, config: ModelConfig, recipe: Recipe, key: jax.Array, *, unroll: bool = False
    ) -> None:
        assert config.vocab_size
        self.remat = config.remat
        self.unroll = unroll and config.remat == "none"  # Unrolled, XLA would undo the remat.
        self.wide = Wide(dtype=recipe.dtype)
        self.lowering = Lowering.CPU
        embedding_key, head_key, layers_key = jax.random.split(key, 3)
        normal = nnx.initializers.normal(0.02)
        self.embedding = nnx.Param(
            normal(embedding_key, (config.vocab_size, config.width)), axes=("vocab", "hidden")
        )
        # One Block whose arrays are stacked along a leading layer axis.
        self.layers = nnx.vmap(lambda key: Block(config, recipe, nnx.Rngs(key)))(
            jax.random.split(layers_key, config.layers)
        )
        self.final_norm = RMSNorm(config.width, config.norm_eps)
        head = normal(head_key, (config.width, config.vocab_size))
        self.head = nnx.data(
            None if config.tie_embeddings else nnx.Param(head, axes=("hidden", "vocab"))
        )

    def __call__(self, tokens: Int[Array, "batch seq"]) -> Stream:
        """What the output head reads."""
        # In float32, because the lookup's gradient adds up many rows.
        table = constrain(self.embedding[...], ("vocab", None)).astype(jnp.float32)
        x = constrain(table[tokens], ("batch", None, None)).astype(self.wide.dtype)
        return self.final_norm(self._run_layers(constrain(x, STREAM)))

    def scores(self, rows: Int[Array, "batch seq_plus_one"]) -> dict[str, Array]:
        """The loss of each token but a row's first."""
        x = self(rows[:, :-1])
        with jax.named_scope("head"):
            return {"loss": Head(self.lowering).losses(x, self._head_kernel(), rows[:, 1:])}

    def loss(self, rows: Int[Array, "batch seq_plus_one"], share: float) -> Float[Array, ""]:
        """`share` times the mean of `scores`: what training differentiates."""
        x, targets = self(rows[:, :-1]), rows[:, 1:]
        weights = jnp.full(targets.shape, share / targets.size)
        with jax.named_scope("head"):
            return Head(self.lowering).total(x, self._head_kernel(), targets, weights)

    def _head_kernel(self) -> Float[Array, "width vocab"]:
        return self.embedding[...].T if self.head is None else self.head[...]

    def _run_layers(self, x: Stream) -> Stream:
        graph, stacked = nnx.split(self.layers)

        def layer(x: Stream, state: nnx.State) -> tuple[Stream, None]:
            return constrain(nnx.merge(graph, state)(x), STREAM), None

        if self.remat != "none":
            layer = jax.checkpoint(layer, policy=_REMAT_POLICIES[self.remat], prevent_cse=False)
        return jax.lax.scan(layer, x, stacked, unroll=self.unroll)[0]
