"""A Llama-style decoder."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from fp8train.config.lora import LoraConfig
from fp8train.config.model import ModelConfig
from fp8train.config.rope import Rope
from fp8train.kernels.attention import Keys, Queries
from fp8train.kernels.lowering import Lowering
from fp8train.kernels.rope import HEAD_SIZES
from fp8train.models.embedding import embed, look_up
from fp8train.models.experts import Mixture
from fp8train.models.in_order import scan_in_order
from fp8train.models.layers import RMSNorm, geglu, rotate, rotations
from fp8train.models.lora import adapt, freeze, stacks_of
from fp8train.models.loss import Head, Loss
from fp8train.models.packed import PLAIN, Places, scored_share, unpack
from fp8train.models.routing import Load, imbalance
from fp8train.models.skeleton import Skeleton
from fp8train.models.stored import Part, Stored
from fp8train.models.token_rows import differences_at, with_differences
from fp8train.parallel.layout import Axes, constrain
from fp8train.parallel.manual import shard_shape
from fp8train.precision.backend import Backend
from fp8train.precision.experts.exchange import Stream
from fp8train.precision.fused import gated_matmuls, rotated_matmul
from fp8train.precision.linear import PROJECTED, Linear
from fp8train.precision.matmul import MULTIPLIED, MatmulAxes
from fp8train.precision.prologue import SwiGLU
from fp8train.precision.recipe import Recipe
from fp8train.precision.recipes.wide import Wide
from fp8train.precision.scales import linears
from fp8train.precision.stacks import assign, runs

STREAM: Axes = ("batch", "sequence", "embed")

_REMAT_POLICIES = {
    "dots": jax.checkpoint_policies.save_from_both_policies(
        jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
        jax.checkpoint_policies.save_only_these_names(MULTIPLIED),
    ),
    "full": jax.checkpoint_policies.nothing_saveable,
}
# A projection and its adapters are three dots, and only their sum is worth saving.
_FROZEN_POLICIES = _REMAT_POLICIES | {
    "dots": jax.checkpoint_policies.save_only_these_names(PROJECTED)
}


def _from_stream(*axes: str | None) -> MatmulAxes:
    return MatmulAxes(STREAM, ("hidden", *axes), ("batch", None, *axes))


def _to_stream(*axes: str | None) -> MatmulAxes:
    return MatmulAxes(("batch", None, *axes), (*axes, "hidden"), STREAM)


def _init(gain: float = 1.0) -> nnx.Initializer:
    return nnx.initializers.variance_scaling(gain, "fan_in", "normal")


def _stored(axis: int | None = None, inputs: int = 1, **sizes: int) -> dict[str, Any]:
    """The arguments by which a `Linear` declares the parts that its kernel and bias store."""
    biases = tuple((f"{name}.bias", size) for name, size in sizes.items())
    return {
        "kernel_metadata": {"stored": Stored(tuple(sizes.items()), axis, inputs)},
        "bias_metadata": {"stored": Stored(biases, axis if len(sizes) > 1 else None)},
    }


class Attention(nnx.Module):
    """The projections around grouped-query attention, with RoPE."""

    def __init__(self, config: ModelConfig, linear: Callable[..., Linear]) -> None:
        assert config.kv_heads and config.head_dim
        # Attention divides its scores by the root of `head_dim`. The queries make up the rest.
        self.query_gain = (config.head_dim / (config.query_scalar or config.head_dim)) ** 0.5
        group = config.heads // config.kv_heads
        # Each key head lies beside its value and its queries, so a shard holds whole groups.
        self.qkv = linear(
            config.width,
            (config.kv_heads, group + 2, config.head_dim),
            kernel_init=_init(),
            use_bias=config.qkv_bias,
            axes=_from_stream("heads", None, None),
            **_stored(axis=-2, q=group, k=1, v=1),
        )
        self.out = linear(
            (config.kv_heads, group, config.head_dim),
            config.width,
            kernel_init=_init(1 / (2 * config.layers)),
            use_bias=config.out_bias,
            axes=_to_stream("heads", None, None),
            **_stored(axis=-3, inputs=2, out=group),
        )
        self.q_norm, self.k_norm = (
            nnx.data(RMSNorm(config.head_dim, config) if config.qk_norm else None) for _ in "qk"
        )

    def project(
        self, x: Stream, norm: RMSNorm, places: Places, rope: Rope
    ) -> tuple[Queries, Keys, Keys, Stream]:
        """The queries, keys and values; and `x`, for the residual connection."""
        layer, gain, dim = self.qkv, norm.gain, self.out.in_shape[-1]
        with jax.named_scope("qkv"):
            if layer.fusible and self.q_norm is None and self.query_gain == 1 and dim in HEAD_SIZES:
                tables = rotations(places.positions_in(x), dim, rope)
                held = layer.held(places.real)
                return rotated_matmul(layer.matmul(), norm.prologue, (x, gain), held, *tables)
            qkv, x = layer.project(x, norm.prologue, gain, places.real)
        q, k, v = jnp.split(qkv, [qkv.shape[3] - 2, qkv.shape[3] - 1], axis=3)
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        positions = places.positions_in(x)
        q, k = rotate(q, positions, rope, self.query_gain), rotate(k.squeeze(3), positions, rope)
        return q, k, v.squeeze(3), x


class FeedForward(nnx.Module):
    """The gated MLP."""

    def __init__(self, config: ModelConfig, linear: Callable[..., Linear]) -> None:
        linear = functools.partial(linear, use_bias=config.mlp_bias)
        self.swiglu = config.activation == "silu"  # which alone has kernels
        self.gate_up = linear(
            config.width,
            (2, config.mlp_width),
            kernel_init=_init(),
            axes=_from_stream(None, "mlp"),
            **_stored(axis=-2, gate=1, up=1),
        )
        self.down = linear(
            config.mlp_width,
            config.width,
            kernel_init=_init(1 / (2 * config.layers)),
            axes=_to_stream("mlp"),
            **_stored(down=1),
        )

    def __call__(self, x: Stream, norm: RMSNorm, places: Places) -> tuple[Stream, Stream]:
        """The MLP's result; and `x`, for the residual connection."""
        layers, gain = (self.gate_up, self.down), norm.gain
        if self.swiglu and all(layer.fusible for layer in layers):
            matmuls = (layer.matmul() for layer in layers)
            held = (layer.held(places.real) for layer in layers)
            return gated_matmuls(*matmuls, norm.prologue, (x, gain), *held)
        with jax.named_scope("gate_up"):
            gate_up, x = self.gate_up.project(x, norm.prologue, gain, places.real)
        with jax.named_scope("down"):
            inputs, prologue = (gate_up, SwiGLU()) if self.swiglu else (geglu(gate_up), None)
            return self.down.project(inputs, prologue, None, places.real)[0], x


class Block(nnx.Module):
    """One layer: attention and an MLP, each behind a norm and around a residual connection."""

    def __init__(
        self,
        config: ModelConfig,
        recipe: Recipe,
        backend: Backend,
        rngs: nnx.Rngs,
        lora: LoraConfig | None = None,
    ) -> None:
        linear = functools.partial(Linear, recipe=recipe, backend=backend, rngs=rngs)
        self.backend = backend
        self.attention_norm = RMSNorm(config.width, config)
        self.attention = Attention(config, linear)
        self.mlp_norm = RMSNorm(config.width, config)
        self.mlp: FeedForward | Mixture
        if config.experts:
            width = config.shared_width
            shared = FeedForward(replace(config, mlp_width=width), linear) if width else None
            self.mlp = Mixture(config, recipe, backend, rngs, shared)
        else:
            self.mlp = FeedForward(config, linear)
        self.attention_post_norm, self.mlp_post_norm = (
            nnx.data(RMSNorm(config.width, config) if config.post_norms else None) for _ in range(2)
        )
        if lora:
            adapt(self, lora, recipe, config.layers, rngs)

    def __call__(
        self, x: Stream, places: Places, window: int | None, rope: Rope
    ) -> tuple[Stream, Load | None]:
        """Run the layer on `x`, whose padding is zeros. A token sees `window` earlier ones."""
        # Scopes repeat the attribute names: `verify` finds a layer's matmuls by its path.
        with jax.named_scope("attention"):
            q, k, v, x = self.begin(x, places, rope)
            mixed = self.backend.attend(q, k, v, places.positions, window)
        return self.finish(x, mixed, places, k if self.backend.kernels.on_gpu else None)

    def begin(self, x: Stream, places: Places, rope: Rope) -> tuple[Queries, Keys, Keys, Stream]:
        """The layer up to attention. A decoder puts its cache between this and `finish`."""
        return self.attention.project(x, self.attention_norm, places, rope)

    def finish(
        self, x: Stream, mixed: Queries, places: Places, keys: Keys | None = None
    ) -> tuple[Stream, Load | None]:
        """The rest of the layer, given attention's result; and the load on any experts."""
        with jax.named_scope("attention/out"):
            y = self.attention.out.project(mixed, None, None, places.real)[0]
            x = self._add(x, y, self.attention_post_norm)
        with jax.named_scope("mlp"):
            if isinstance(self.mlp, Mixture):
                y, x, load = self.mlp(x, self.mlp_norm, places, after=keys)
            else:
                (y, x), load = self.mlp(x, self.mlp_norm, places), None
            return self._add(x, y, self.mlp_post_norm), load

    def _add(self, x: Stream, branch: Stream, norm: RMSNorm | None) -> Stream:
        """Add a branch to the residual stream, in the pass that sums the next norm's squares.

        Without the barrier, XLA has the GEMM add in place, to a copy that it makes of `x`.
        """
        if norm is not None:
            return x + norm(branch)
        fenced = self.backend.kernels.on_gpu
        return x + (jax.lax.optimization_barrier(branch) if fenced else branch)


class Ends(nnx.Module):
    """What lies around the layers: the embedding, the final norm and the output head."""

    def __init__(
        self,
        config: ModelConfig,
        recipe: Recipe,
        backend: Backend,
        key: Array,
        lora: LoraConfig | None = None,
    ) -> None:
        assert config.vocab_size
        self.config, self.recipe, self.backend = config, recipe, backend
        embedding_key, head_key, _ = jax.random.split(key, 3)
        normal = nnx.initializers.normal(0.02)
        self.embedding = nnx.Param(
            normal(embedding_key, (config.vocab_size, config.width)), axes=("vocab", "hidden")
        )
        self.final_norm = RMSNorm(config.width, config)
        kernel = normal(head_key, (config.width, config.vocab_size))
        head = nnx.Param(kernel, axes=("hidden", "vocab"), stored=Stored(inputs=1))
        self.head = nnx.data(None if config.tie_embeddings else head)
        self.frozen = lora is not None
        if lora:
            freeze(self, lora, recipe)
        self.tokens = (lora and lora.tokens) or ()  # whose rows train, in tables that are frozen
        self.embedding_rows, self.head_rows = (
            nnx.data(nnx.Param(jnp.zeros((len(self.tokens), config.width))) if wanted else None)
            for wanted in (self.tokens, self.tokens and not config.tie_embeddings)
        )

    @jax.named_scope("embedding")
    def embed(
        self, tokens: Int[Array, "batch seq"], places: Places, *, frozen: bool = False
    ) -> Stream:
        """The first layer's input. A `frozen` table is rounded already, and gets no gradient."""
        table, dtype = self.embedding[...], self.recipe.dtype
        if frozen:
            x = table[tokens].astype(dtype)
        else:
            x = look_up(table, tokens).astype(dtype) if self.frozen else embed(table, tokens, dtype)
        if self.embedding_rows is not None:
            added = differences_at(tokens, self.tokens, self.embedding_rows[...], len(table))
            x = (x.astype(jnp.float32) + constrain(added, STREAM)).astype(dtype)
        if self.config.scale_embedding:  # The factor is rounded too, as in `transformers`.
            x *= jnp.asarray(self.config.width**0.5, dtype)
        return places.blank(constrain(x, STREAM))

    def logits(self, x: Float[Array, "tokens width"]) -> Float[Array, "tokens vocab"]:
        """The logits of what the last layer gives."""
        head, kernel = self._head()
        return head.logits(self.final_norm(x).astype(self.recipe.dtype), kernel)

    def _head(self) -> tuple[Head, Float[Array, "width vocab"]]:
        kernel = self.embedding[...].T if self.head is None else self.head[...]
        if (rows := self._head_rows()) is not None:
            kernel = with_differences("head", kernel, self.tokens, jax.lax.stop_gradient(rows))
        return Head(self.recipe, self.backend, self.config.z_loss, self.frozen, self.tokens), kernel

    def _head_rows(self) -> Float[Array, "trained width"] | None:
        rows = self.embedding_rows if self.head is None else self.head_rows
        return None if rows is None else rows[...]


class Transformer(Ends):
    """Predicts each next token. The blocks follow `recipe`; all else stays wide.

    If `packed`, its rows hold several documents and padding, marked as `data.flags` says. With
    `lora` all its weights are frozen, and it has the adapters that `lora` names, if any.
    """

    def __init__(
        self,
        config: ModelConfig,
        recipe: Recipe,
        backend: Backend,
        key: Array,
        packed: bool = False,
        lora: LoraConfig | None = None,
    ) -> None:
        super().__init__(config, recipe, backend, key, lora)
        self.packed = packed
        # One Block whose arrays are stacked along a leading layer axis.
        self.layers = nnx.vmap(lambda key: Block(config, recipe, backend, nnx.Rngs(key), lora))(
            layer_keys(key, config.layers)
        )
        assign(self.layers, recipe, config.layers)

    def __call__(
        self, tokens: Int[Array, "batch seq"], places: Places = PLAIN, *, unroll: bool = False
    ) -> Stream:
        """What the last layer gives."""
        return self._layers(tokens, places, unroll)[0]

    def _layers(self, tokens: Array, places: Places, unroll: bool) -> tuple[Stream, Load | None]:
        """What the last layer gives, and each layer's load on any experts."""
        x, length, loads = self.embed(tokens, places), tokens.shape[1], []
        windows = [n if n < length - 1 else None for n in self.config.reaches(length)]
        kinds = list(zip(windows, self.config.ropes, strict=True))
        for span, stack in runs(self.layers, kinds):
            x, load = self._scan(stack, span, x, places, kinds[span.start], unroll)
            loads.append(load)
        return x, jax.tree.map(lambda *some: jnp.concatenate(some), *loads)

    def scores(self, rows: Int[Array, "batch seq_plus_one"]) -> dict[str, Array]:
        """The loss of each token but a row's first. It is 0 for one that is not scored."""
        x, targets, scored, _ = self._read(rows, training=False)
        with jax.named_scope("head"):
            head, kernel = self._head()
            return {"loss": jnp.where(scored, head.terms(x, kernel, targets)["loss"], 0)}

    def loss(self, rows: Int[Array, "batch seq_plus_one"], share: float) -> Loss:
        """`share` times the mean loss: what training differentiates, and its terms."""
        x, targets, scored, load = self._read(rows, training=True)
        weights = jnp.full(targets.shape, share / targets.size)
        weights = jnp.where(scored, weights, 0) if self.packed else weights
        with jax.named_scope("head"):
            head, kernel = self._head()
            total, terms = head.total(x, kernel, targets, weights, self._head_rows())
        if load is None:
            return total, terms
        weight = self.config.balance_weight * share * self.scored_share(rows)
        balance = weight * imbalance(load, self.config)
        routing = {"expert_tokens": load.tokens, "dropped_tokens": load.dropped.sum()}
        return total + balance, terms | {"balance_loss": balance} | routing

    def scored_share(self, rows: Array) -> Array | int:
        """The share of these rows' targets that the loss counts."""
        return scored_share(rows) if self.packed else 1

    def _read(
        self, rows: Array, *, training: bool
    ) -> tuple[Stream, Array, Array | bool, Load | None]:
        """What the head reads, its targets, which of them are scored, and the experts' load."""
        ids, places, scored = unpack(rows) if self.packed else (rows, PLAIN, True)
        unroll = training and self.backend.unroll and not self.backend.probing
        places = places._replace(capacity=self.config.expert_capacity if training else None)
        x, load = self._layers(ids[:, :-1], places, unroll)
        return self.final_norm(x), ids[:, 1:], scored, load

    def _scan(
        self,
        stack: Block,
        span: range,
        x: Stream,
        places: Places,
        kind: tuple[int | None, Rope],
        unroll: bool,
    ) -> tuple[Stream, Load | None]:
        graph, stacked = nnx.split(stack)
        frozen = stacks_of(self.layers)

        def layer(x: Stream, own: tuple[nnx.State, Array | None]) -> tuple[Stream, Load | None]:
            x = constrain(x, STREAM)  # Left free, it may be saved whole for the backward pass.
            block = nnx.merge(graph, own[0])
            for site, linear in linears(block).items() if frozen else ():
                linear.in_stack = nnx.data((frozen[site], own[1]))
            x, load = block(x, places, *kind)
            return constrain(x, STREAM), load

        if self.config.remat != "none":
            # With no loop between the passes, XLA would merge the repeated work and undo the remat.
            policy = (_FROZEN_POLICIES if frozen else _REMAT_POLICIES)[self.config.remat]
            layer = jax.checkpoint(layer, policy=policy, prevent_cse=unroll or len(span) == 1)
        numbers = jnp.arange(span.start, span.stop) if frozen else None
        if unroll and shard_shape(x.shape, STREAM)[1:] != x.shape[1:]:
            return scan_in_order(layer, x, stacked, numbers)
        return jax.lax.scan(layer, x, (stacked, numbers), unroll=unroll)


def layer_keys(key: Array, layers: int) -> Array:
    """The key of each layer's first weights, in a model that is made from `key`."""
    return jax.random.split(jax.random.split(key, 3)[2], layers)


@functools.cache
def stored_parts(config: ModelConfig, lora: LoraConfig | None = None) -> dict[str, Part]:
    """The arrays as which a resolved model and any adapters are stored, under every recipe."""

    def create(backend: Backend) -> Transformer:
        return Transformer(config, Wide(), backend, jax.random.key(0), lora=lora)

    return Skeleton(create, Backend(Lowering.CPU)).parts
