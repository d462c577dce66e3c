"""A Llama-style decoder."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from fp8train.config.model import ModelConfig
from fp8train.models.attention import Keys, Queries, Reach, blockwise_attention, cudnn_attention
from fp8train.models.layers import RMSNorm, rope
from fp8train.models.loss import Head
from fp8train.models.packed import PLAIN, Places, unpack
from fp8train.precision.linear import Linear
from fp8train.precision.lowering import Lowering
from fp8train.precision.matmul import MatmulAxes
from fp8train.precision.prologue import SwiGLU
from fp8train.precision.recipe import Recipe
from fp8train.precision.recipes.wide import Wide
from fp8train.precision.stacks import assign, runs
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
        self.rope = (config.rope_theta, config.rope_scaling)
        self.lowering = Lowering.CPU  # The step builder sets these, as it does each Linear's.
        self.cudnn = False
        group = config.heads // config.kv_heads
        # Each key head lies beside its value and its queries, so a shard holds whole groups.
        self.qkv = linear(
            config.width,
            (config.kv_heads, group + 2, config.head_dim),
            kernel_init=_init(),
            use_bias=config.qkv_bias,
            axes=_from_stream("heads", None, None),
        )
        self.out = linear(
            (config.kv_heads, group, config.head_dim),
            config.width,
            kernel_init=_init(1 / (2 * config.layers)),
            use_bias=config.out_bias,
            axes=_to_stream("heads", None, None),
        )
        self.q_norm, self.k_norm = (
            nnx.data(RMSNorm(config.head_dim, config.norm_eps) if config.qk_norm else None)
            for _ in "qk"
        )

    def project(self, x: Stream, norm: RMSNorm, places: Places) -> tuple[Queries, Keys, Keys]:
        with jax.named_scope("qkv"):
            qkv = self.qkv(x, norm.prologue, norm.weight[...], mask=places.real)
        q, k, v = jnp.split(qkv, [qkv.shape[3] - 2, qkv.shape[3] - 1], axis=3)
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        q, k = (rope(x, *self.rope, places.positions) for x in (q, k.squeeze(3)))
        return q, k, v.squeeze(3)

    def mix(self, q: Queries, k: Keys, v: Keys, reach: Reach) -> Queries:
        if self.cudnn:
            return cudnn_attention(q, k, v, reach)
        return blockwise_attention(q, k, v, self.lowering, reach)


class FeedForward(nnx.Module):
    def __init__(self, config: ModelConfig, linear: Callable[..., Linear]) -> None:
        linear = functools.partial(linear, use_bias=config.mlp_bias)
        self.gate_up = linear(
            config.width, (2, config.mlp_width), kernel_init=_init(), axes=_from_stream(None, "mlp")
        )
        self.down = linear(
            config.mlp_width,
            config.width,
            kernel_init=_init(1 / (2 * config.layers)),
            axes=_to_stream("mlp"),
        )

    def __call__(self, x: Stream, norm: RMSNorm, places: Places) -> Stream:
        with jax.named_scope("gate_up"):
            gate_up = self.gate_up(x, norm.prologue, norm.weight[...], mask=places.real)
        with jax.named_scope("down"):
            return self.down(gate_up, SwiGLU(), mask=places.real)


class Block(nnx.Module):
    def __init__(self, config: ModelConfig, recipe: Recipe, rngs: nnx.Rngs) -> None:
        linear = functools.partial(Linear, recipe=recipe, rngs=rngs)
        self.attention_norm = RMSNorm(config.width, config.norm_eps)
        self.attention = Attention(config, linear)
        self.mlp_norm = RMSNorm(config.width, config.norm_eps)
        self.mlp = FeedForward(config, linear)

    def __call__(self, x: Stream, places: Places = PLAIN, reach: Reach = None) -> Stream:
        # Scopes repeat the attribute names: `verify` finds a layer's matmuls by its path.
        with jax.named_scope("attention"):
            mixed = self.attention.mix(*self.begin(x, places), reach)
        return self.finish(x, mixed, places)

    def begin(self, x: Stream, places: Places) -> tuple[Queries, Keys, Keys]:
        """All that comes before tokens meet. A decoder puts its cache between the two halves."""
        return self.attention.project(x, self.attention_norm, places)

    def finish(self, x: Stream, mixed: Queries, places: Places) -> Stream:
        with jax.named_scope("attention/out"):
            x += self.attention.out(mixed, mask=places.real)
        with jax.named_scope("mlp"):
            return x + self.mlp(x, self.mlp_norm, places)


class Transformer(nnx.Module):
    """Predicts each next token. The blocks follow `recipe`; all else stays wide.

    If `packed`, its rows hold several documents and padding, marked as `data.flags` says.
    """

    def __init__(
        self,
        config: ModelConfig,
        recipe: Recipe,
        key: jax.Array,
        *,
        unroll: bool = False,
        packed: bool = False,
    ) -> None:
        assert config.vocab_size
        self.config, self.packed = config, packed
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
        assign(self.layers, recipe, config.layers)
        self.final_norm = RMSNorm(config.width, config.norm_eps)
        head = normal(head_key, (config.width, config.vocab_size))
        self.head = nnx.data(
            None if config.tie_embeddings else nnx.Param(head, axes=("hidden", "vocab"))
        )

    def __call__(self, tokens: Int[Array, "batch seq"], places: Places = PLAIN) -> Stream:
        """What the output head reads."""
        # In float32, because the lookup's gradient adds up many rows.
        table = constrain(self.embedding[...], ("vocab", None)).astype(jnp.float32)
        x = constrain(table[tokens], ("batch", None, None)).astype(self.wide.dtype)
        return self.final_norm(self._run_layers(constrain(x, STREAM), places))

    def scores(self, rows: Int[Array, "batch seq_plus_one"]) -> dict[str, Array]:
        """The loss of each token but a row's first. It is 0 for one that is not scored."""
        x, targets, scored = self._read(rows)
        with jax.named_scope("head"):
            losses = Head(self.lowering).losses(x, self._head_kernel(), targets)
        return {"loss": jnp.where(scored, losses, 0)}

    def loss(self, rows: Int[Array, "batch seq_plus_one"], share: float) -> Float[Array, ""]:
        """`share` times the mean of `scores`: what training differentiates."""
        x, targets, scored = self._read(rows)
        weights = jnp.full(targets.shape, share / targets.size)
        weights = jnp.where(scored, weights, 0) if self.packed else weights
        with jax.named_scope("head"):
            return Head(self.lowering).total(x, self._head_kernel(), targets, weights)

    def _read(self, rows: Array) -> tuple[Stream, Array, Array | bool]:
        """What the head reads, its targets, and which of them are scored."""
        ids, places, scored = unpack(rows) if self.packed else (rows, PLAIN, True)
        return self(ids[:, :-1], places), ids[:, 1:], scored

    def _head_kernel(self) -> Float[Array, "width vocab"]:
        return self.embedding[...].T if self.head is None else self.head[...]

    def _run_layers(self, x: Stream, places: Places) -> Stream:
        limits = self.config.reaches(x.shape[1])
        windowed = min(limits) < x.shape[1] - 1
        for span, stack in runs(self.layers, self.config.layers):
            windows = jnp.asarray(limits[span.start : span.stop]) if windowed else None
            x = self._scan(stack, x, places, windows)
        return x

    def _scan(self, stack: Block, x: Stream, places: Places, windows: Array | None) -> Stream:
        graph, stacked = nnx.split(stack)

        def layer(x: Stream, own: tuple[nnx.State, Array | None]) -> tuple[Stream, None]:
            state, window = own
            reach = places.reach(window, x.shape[:2])
            x = constrain(x, STREAM)  # Left free, it may be saved whole for the backward pass.
            return constrain(nnx.merge(graph, state)(x, places, reach), STREAM), None

        if self.remat != "none":
            layer = jax.checkpoint(layer, policy=_REMAT_POLICIES[self.remat], prevent_cse=False)
        return jax.lax.scan(layer, x, (stacked, windows), unroll=self.unroll)[0]
