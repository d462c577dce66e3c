"""A Llama-style decoder."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from fp8train.config.model import ModelConfig
from fp8train.kernels.attention import Keys, Queries, Reach, blockwise_attention
from fp8train.kernels.attention_forms import within
from fp8train.kernels.choice import Kernels
from fp8train.kernels.kernel import Kernel
from fp8train.kernels.lowering import Lowering
from fp8train.kernels.rope import HEAD_SIZES
from fp8train.models.embedding import embed
from fp8train.models.layers import RMSNorm, rope, rotations
from fp8train.models.loss import Head
from fp8train.models.packed import PLAIN, Places, unpack
from fp8train.parallel.layout import Axes, constrain
from fp8train.precision.fused import gated_matmuls, rotated_matmul
from fp8train.precision.linear import Linear
from fp8train.precision.matmul import MatmulAxes
from fp8train.precision.prologue import SwiGLU
from fp8train.precision.recipe import Recipe
from fp8train.precision.stacks import assign, runs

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
        self.kernels = Kernels.XLA
        self.form: Kernel | None = None  # None is plain JAX.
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

    def project(
        self, x: Stream, norm: RMSNorm, places: Places
    ) -> tuple[Queries, Keys, Keys, Stream]:
        """The queries, keys and values; and `x`, for the residual connection."""
        layer, gain, dim = self.qkv, norm.weight[...], self.out.in_shape[-1]
        with jax.named_scope("qkv"):
            if layer.fusible and self.q_norm is None and dim in HEAD_SIZES:
                tables = rotations(places.positions_in(x), dim, *self.rope)
                held = layer.held(places.real)
                return rotated_matmul(layer.matmul(), norm.prologue, (x, gain), held, *tables)
            qkv, x = layer.project(x, norm.prologue, gain, places.real)
        q, k, v = jnp.split(qkv, [qkv.shape[3] - 2, qkv.shape[3] - 1], axis=3)
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        q, k = (rope(part, *self.rope, places.positions) for part in (q, k.squeeze(3)))
        return q, k, v.squeeze(3), x

    def mix(self, q: Queries, k: Keys, v: Keys, reach: Reach, window: int | None) -> Queries:
        if self.form:
            return self.kernels.run(self.form, q, k, v, reach, window=window)
        return blockwise_attention(q, k, v, self.lowering, within(reach, window, q))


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

    def __call__(self, x: Stream, norm: RMSNorm, places: Places) -> tuple[Stream, Stream]:
        """The result; and `x`, for the residual connection."""
        layers, gain = (self.gate_up, self.down), norm.weight[...]
        if all(layer.fusible for layer in layers):
            matmuls = (layer.matmul() for layer in layers)
            held = (layer.held(places.real) for layer in layers)
            return gated_matmuls(*matmuls, norm.prologue, (x, gain), *held)
        with jax.named_scope("gate_up"):
            gate_up, x = self.gate_up.project(x, norm.prologue, gain, places.real)
        with jax.named_scope("down"):
            return self.down.project(gate_up, SwiGLU(), None, places.real)[0], x


class Block(nnx.Module):
    def __init__(self, config: ModelConfig, recipe: Recipe, rngs: nnx.Rngs) -> None:
        linear = functools.partial(Linear, recipe=recipe, rngs=rngs)
        self.attention_norm = RMSNorm(config.width, config.norm_eps)
        self.attention = Attention(config, linear)
        self.mlp_norm = RMSNorm(config.width, config.norm_eps)
        self.mlp = FeedForward(config, linear)

    def __call__(self, x: Stream, places: Places = PLAIN, window: int | None = None) -> Stream:
        """`x` is zero for padding. A token attends to at most `window` earlier ones."""
        # Scopes repeat the attribute names: `verify` finds a layer's matmuls by its path.
        with jax.named_scope("attention"):
            q, k, v, x = self.begin(x, places)
            mixed = self.attention.mix(q, k, v, places.positions, window)
        return self.finish(x, mixed, places)

    def begin(self, x: Stream, places: Places) -> tuple[Queries, Keys, Keys, Stream]:
        """All that comes before tokens meet. A decoder puts its cache between the two halves."""
        return self.attention.project(x, self.attention_norm, places)

    def finish(self, x: Stream, mixed: Queries, places: Places) -> Stream:
        with jax.named_scope("attention/out"):
            x = self._add(x, self.attention.out.project(mixed, None, None, places.real)[0])
        with jax.named_scope("mlp"):
            y, x = self.mlp(x, self.mlp_norm, places)
            return self._add(x, y)

    def _add(self, x: Stream, branch: Stream) -> Stream:
        """XLA then adds in the pass that sums the next norm's squares.

        It would otherwise have the GEMM add in place, to a copy that it makes of `x`.
        """
        fenced = self.attention.kernels.on_gpu
        return x + (jax.lax.optimization_barrier(branch) if fenced else branch)


class Transformer(nnx.Module):
    """Predicts each next token. The blocks follow `recipe`; all else stays wide.

    If `packed`, its rows hold several documents and padding, marked as `data.flags` says.
    `unroll` applies to the training step alone: other passes are rare, and a loop compiles faster.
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
        self.unroll, self.recipe = unroll, recipe
        self.lowering, self.kernels, self.probing = Lowering.CPU, Kernels.XLA, False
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

    def __call__(
        self, tokens: Int[Array, "batch seq"], places: Places = PLAIN, *, unroll: bool = False
    ) -> Stream:
        """What the output head reads."""
        with jax.named_scope("embedding"):
            x = embed(self.embedding[...], tokens, self.recipe.dtype)
            x = places.blank(constrain(x, STREAM))
        length = x.shape[1]
        windows = [n if n < length - 1 else None for n in self.config.reaches(length)]
        for span, stack in runs(self.layers, windows):
            x = self._scan(stack, x, places, windows[span.start], unroll)
        return self.final_norm(x)

    def scores(self, rows: Int[Array, "batch seq_plus_one"]) -> dict[str, Array]:
        """The loss of each token but a row's first. It is 0 for one that is not scored."""
        x, targets, scored = self._read(rows, unroll=False)
        with jax.named_scope("head"):
            losses = self._head().losses(x, self._head_kernel(), targets)
        return {"loss": jnp.where(scored, losses, 0)}

    def loss(self, rows: Int[Array, "batch seq_plus_one"], share: float) -> Float[Array, ""]:
        """`share` times the mean of `scores`: what training differentiates."""
        x, targets, scored = self._read(rows, unroll=self.unroll and not self.probing)
        weights = jnp.full(targets.shape, share / targets.size)
        weights = jnp.where(scored, weights, 0) if self.packed else weights
        with jax.named_scope("head"):
            return self._head().total(x, self._head_kernel(), targets, weights)

    def _read(self, rows: Array, *, unroll: bool) -> tuple[Stream, Array, Array | bool]:
        """What the head reads, its targets, and which of them are scored."""
        ids, places, scored = unpack(rows) if self.packed else (rows, PLAIN, True)
        return self(ids[:, :-1], places, unroll=unroll), ids[:, 1:], scored

    def _head(self) -> Head:
        return Head(self.recipe, self.lowering, self.kernels)

    def _head_kernel(self) -> Float[Array, "width vocab"]:
        return self.embedding[...].T if self.head is None else self.head[...]

    def _scan(
        self, stack: Block, x: Stream, places: Places, window: int | None, unroll: bool
    ) -> Stream:
        graph, stacked = nnx.split(stack)

        def layer(x: Stream, state: nnx.State) -> tuple[Stream, None]:
            x = constrain(x, STREAM)  # Left free, it may be saved whole for the backward pass.
            return constrain(nnx.merge(graph, state)(x, places, window), STREAM), None

        if self.remat != "none":
            # With no loop between the passes, XLA would merge the repeated work and undo the remat.
            alone = unroll or len(jax.tree.leaves(stacked)[0]) == 1
            layer = jax.checkpoint(layer, policy=_REMAT_POLICIES[self.remat], prevent_cse=alone)
        return jax.lax.scan(layer, x, stacked, unroll=unroll)[0]
