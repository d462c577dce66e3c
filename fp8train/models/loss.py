"""Cross-entropy, and an output head that holds the logits of only some tokens at a time."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from fp8train.kernels.softmax import log_sum_exp
from fp8train.numerics.observation import amax_of
from fp8train.numerics.quantize import quantize
from fp8train.parallel.context import context_axes, part_count, per_part
from fp8train.parallel.layout import Axes, constrain, shard_count
from fp8train.parallel.manual import mesh_axes_of, per_shard
from fp8train.precision.backend import Backend
from fp8train.precision.dot import Side, dot
from fp8train.precision.experts.exchange import Stream
from fp8train.precision.matmul import FORWARD, FP8_SCOPE, INPUT_GRAD, WEIGHT_GRAD
from fp8train.precision.operand import Operand
from fp8train.precision.recipe import Recipe, Role
from fp8train.precision.recipes.current import CurrentScaling

# A device holds at most this many logits. Each chunk reads and writes the kernel's whole gradient,
# so fewer would be slower. Above an eighth of it, there are two chunks or more.
CHUNK = 2**29

HeadWeight = Float[Array, "width vocab"]
Targets = Int[Array, "batch seq"]
PerToken = Float[Array, "batch seq"]
Loss = tuple[Float[Array, ""], dict[str, Float[Array, ""]]]
"""What training differentiates, and the metrics to log. One of those is named "loss"."""

TokenLoss = Callable[[Array, PerToken, Any], dict[str, PerToken]]
"""Given logits, their log-sum-exp and the tokens' inputs: each token's "loss", and any metrics."""

_Gradients = tuple[Stream, HeadWeight | None, Array | None]  # the last of the trained columns
Visit = Callable[[Array | None, Any], tuple[Array, Any]]

_WHOLE_ROWS: Axes = ("groups", None, None)
_BY_VOCAB: Axes = ("groups", None, "vocab")
_STORED: Axes = ("hidden", "vocab")
_TRAINED = ("loss", "z_loss")  # the terms that have a gradient. Any other is only logged.
_SCALING = CurrentScaling()  # of an FP8 head, under any recipe: it needs no state


def cross_entropy(
    logits: Float[Array, "batch seq classes"], targets: Targets, log_sums: PerToken | None = None
) -> PerToken:
    """Return each token's loss in nats. A mask picks the target: an index would gather shards."""
    is_target = targets[:, :, None] == jnp.arange(logits.shape[-1])[None, None]
    total = jax.nn.logsumexp(logits, axis=-1) if log_sums is None else log_sums
    return total - jnp.sum(logits, axis=-1, where=is_target)


def tempered(temperature: float) -> TokenLoss:
    """Return the cross-entropy of the logits over a `temperature`."""

    def token_loss(logits: Array, log_sums: PerToken, targets: Targets) -> dict[str, PerToken]:
        if temperature == 1:
            return {"loss": cross_entropy(logits, targets, log_sums)}
        return {"loss": cross_entropy(logits / temperature, targets)}

    return token_loss


@dataclass(frozen=True)
class Head:
    """The loss of the logits `x @ kernel`.

    Each shard of the tokens is a *group*, with its own copy of the kernel and of its gradient.
    So both cross the mesh once, however many chunks there are.
    """

    recipe: Recipe
    backend: Backend
    z_loss: float = 0.0
    frozen: bool = False  # whether the kernel has no gradient
    trained: tuple[int, ...] = ()  # the tokens whose columns of a frozen kernel have one
    token_loss: TokenLoss | None = None  # by default the cross-entropy
    cap: float | None = None  # within which a tanh holds the logits

    def logits(self, x: Float[Array, "tokens width"], kernel: HeadWeight) -> Array:
        """Return all logits of a few tokens, in float32. `kernel` has been rounded already."""
        # A decoder holds it with a row for each token, so XLA cancels this transpose.
        left, right = (Operand(x), range(1, 2)), (Operand(kernel.T), range(1, 2))
        return self._capped(dot(self.backend, left, right, "float32", None, fast=True))

    def of_chunks(self, kernel: HeadWeight, rows: int) -> Callable[[Array], Array]:
        """Return a function that gives the logits of one chunk of so many `rows`."""
        copies = _copies(Operand(kernel), rows)
        return lambda x: self._capped(self._logits(Operand(x), copies))

    def _capped(self, logits: Array) -> Array:
        return self.cap * jnp.tanh(logits / self.cap) if self.cap else logits

    def terms(self, x: Stream, kernel: HeadWeight, targets: Any) -> dict[str, PerToken]:
        """Return each token's terms of the loss, by a wide head. Its gradient keeps every logit."""
        copies = _copies(Operand(kernel.astype(x.dtype)), len(x))

        def visit(chunk: Any) -> dict[str, PerToken]:
            return self._terms(self._logits(Operand(chunk[0]), copies), chunk[1])[0]

        found = jax.lax.map(visit, _cut(kernel, x, targets))
        return {name: _join(chunks, x.shape[:2]) for name, chunks in found.items()}

    def total(
        self,
        x: Stream,
        kernel: HeadWeight,
        targets: Any,
        weights: PerToken,
        rows: Array | None = None,
    ) -> Loss:
        """Return the sum of the tokens' losses times their `weights`.

        `rows` are in `kernel` already. They receive the gradient of its `trained` columns.
        """
        kernel = kernel if self.frozen else kernel.astype("float32")
        return _total(self, x, kernel, rows, targets, weights)

    def _total_and_gradients(
        self, x: Stream, kernel: HeadWeight, rows: Any, targets: Any, weights: PerToken
    ) -> tuple[Loss, _Gradients]:
        """Compute `total` and its gradients. A chunk's are taken while its logits are at hand."""
        dtype, inputs = x.dtype, self._operand(x, x.dtype, Role.INPUT, x)
        weight = self._operand(constrain(kernel, _STORED), dtype, Role.WEIGHT, kernel)
        copies = _copies(weight, len(x))

        def visit(dcopies: Any, chunk: Any) -> tuple[Any, Any]:
            values, targets, shares = chunk
            own = inputs._replace(values=values)
            logits = self._logits(own, copies)
            terms, pullback, sums = jax.vjp(lambda z: self._terms(z, targets), logits, has_aux=True)
            seeds = {n: shares if n in _TRAINED else jnp.zeros_like(shares) for n in terms}
            (dlogits,) = pullback(seeds)
            # The cross-entropy's gradient is at most its token's weight, but for the z-loss's part.
            bound = (
                weights * (1 + 2 * self.z_loss * jnp.abs(sums).max()) if self.z_loss else weights
            )
            g = self._operand(dlogits, dtype, Role.GRADIENT, dlogits if self.token_loss else bound)
            g = g.map(lambda values: constrain(values, _BY_VOCAB))
            if not self.frozen:
                sides = (own, range(1, 2)), (g, range(1, 2))
                part = self._dot(WEIGHT_GRAD, *sides, "float32", _BY_VOCAB)
                dcopies = part if dcopies is None else constrain(dcopies + part, _BY_VOCAB)
            elif self.trained:
                some = g.map(lambda values: values[..., np.array(self.trained)])
                sides = (some, range(1, 2)), (own, range(1, 2))
                dcopies += self._dot(WEIGHT_GRAD, *sides, "float32", _WHOLE_ROWS)
            dx = self._dot(INPUT_GRAD, (g, range(2, 3)), (copies, range(2, 3)), dtype, _WHOLE_ROWS)
            return dcopies, ({name: term * shares for name, term in terms.items()}, dx)

        chunks = _cut(kernel, inputs.values, targets, weights)
        if self.frozen:
            zeros = jnp.zeros((len(copies.values), *rows.shape)) if self.trained else None
            drows, found = jax.lax.scan(visit, zeros, chunks)
            drows = None if drows is None else drows.sum(0)
            return _summed(found[0]), (_join(found[1], x.shape), None, drows)
        dcopies, found = self._sum_over(visit, chunks, copies.values.shape)
        summed = dcopies.astype(self.recipe.reduction_dtype)
        dkernel = constrain(summed.sum(0, summed.dtype), _STORED).astype(jnp.float32)
        gradients = (_join(found[1], x.shape), dkernel, None)
        if self.backend.kernels.on_gpu:
            # XLA would leave the kernel's gradient to the end, where nothing hides its sum.
            gradients = jax.lax.optimization_barrier(gradients)
        return _summed(found[0]), gradients

    def _sum_over(self, visit: Visit, chunks: list[Any], shape: Any) -> tuple[Array, Any]:
        """Scan over the chunks. If the first is peeled off, the sum needs no zeros to start."""
        if not self.backend.peels_head:
            return jax.lax.scan(visit, constrain(jnp.zeros(shape, jnp.float32), _BY_VOCAB), chunks)
        total, first = visit(None, jax.tree.map(lambda x: x[0], chunks))
        found = jax.tree.map(lambda x: x[None], first)
        if len(chunks[0]) > 1:
            # XLA would keep the first chunk's logits for later, or fuse it with a single second.
            later = jax.tree.map(lambda x: x[1:], chunks)
            total, found, later = jax.lax.optimization_barrier((total, found, later))
            total, rest = jax.lax.scan(visit, total, later)
            found = jax.tree.map(lambda *pair: jnp.concatenate(pair), found, rest)
        return total, found

    def _operand(self, x: Array, dtype: Any, role: Role, bound: Array) -> Operand:
        """Cast `x` for the head's dots. No magnitude in it is above the largest in `bound`."""
        if not self.recipe.fp8_head:
            return Operand(x.astype(dtype))
        scale = _SCALING.tensor_scale(role, {}, lambda: amax_of(bound))
        values = quantize(x, scale, _SCALING.format(role), self.backend.lowering.value)
        return Operand(values, 1 / scale)

    def _terms(self, logits: Array, targets: Any) -> tuple[dict[str, PerToken], PerToken]:
        """Return each token's terms of the loss, and the log of its softmax's sum."""
        logits = self._capped(logits)
        sums = _log_sum(logits) if self.backend.kernels.fused else jax.nn.logsumexp(logits, axis=-1)
        if self.token_loss:
            own = self.token_loss(logits, sums, targets)
            terms = {name: x.astype(jnp.float32) for name, x in own.items()}
        else:
            terms = {"loss": cross_entropy(logits, targets, sums)}
        return terms | ({"z_loss": self.z_loss * sums**2} if self.z_loss else {}), sums

    def _logits(self, x: Operand, copies: Operand) -> Array:
        return self._dot(FORWARD, (x, range(2, 3)), (copies, range(1, 2)), "float32", _BY_VOCAB)

    def _dot(self, name: str, left: Side, right: Side, dtype: Any, axes: Axes) -> Array:
        """Run one dot for each group."""
        with jax.named_scope(name if left[0].scale_inv is None else f"{FP8_SCOPE}/{name}"):
            return dot(self.backend, left, right, dtype, axes, fast=name == FORWARD, batched=True)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _total(
    head: Head, x: Stream, kernel: HeadWeight, rows: Any, targets: Any, weights: PerToken
) -> Loss:
    return _summed({name: term * weights for name, term in head.terms(x, kernel, targets).items()})


def _summed(terms: dict[str, Array]) -> Loss:
    metrics = {name: term.sum() for name, term in terms.items()}
    return functools.reduce(jnp.add, (metrics[n] for n in _TRAINED if n in metrics)), metrics


def _backward(_: Head, gradients: _Gradients, cotangents: Loss) -> Any:
    (dx, *others), g = gradients, cotangents[0]  # The metrics are only logged.
    dx = (dx.astype(g.dtype) * g).astype(dx.dtype)
    return dx, *jax.tree.map(lambda x: x * g, others), None, None


_total.defvjp(Head._total_and_gradients, _backward)


@jax.custom_jvp
def _log_sum(logits: Float[Array, "batch seq classes"]) -> PerToken:
    """Compute `logsumexp` with one pass over each device's logits."""
    split = mesh_axes_of(logits.shape[-1:], _BY_VOCAB[-1:])
    result = (logits.shape[:-1], _BY_VOCAB[:-1])
    return per_shard(lambda z: (log_sum_exp(z, split),), [(logits, _BY_VOCAB)], [result])[0]


@_log_sum.defjvp
def _log_sum_slope(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    total = _log_sum(*primals)
    return total, (jnp.exp(primals[0] - total[..., None]) * tangents[0]).sum(-1)


def _copies(kernel: Operand, rows: int) -> Operand:
    """Gather the kernel, and give each group a copy."""

    def copy(values: HeadWeight) -> Array:
        with jax.named_scope("gather_weight"):
            gathered = constrain(constrain(values, _STORED), (None, "vocab"))
        shape = (shard_count("batch", rows) * part_count(), *values.shape)
        return constrain(jnp.broadcast_to(gathered, shape), _BY_VOCAB)

    return kernel.map(copy)


def _cut(kernel: HeadWeight, *per_token: Any) -> list[Any]:
    """Cut the arrays into chunks x groups x tokens, padded with zeros."""
    rows, length = per_token[0].shape[:2]
    (groups, tokens), vocab = _grouping(rows, length), kernel.shape[1]
    logits = tokens * vocab // shard_count("vocab", vocab)
    count = max(-(-logits // CHUNK), 1 + (logits > CHUNK // 8))
    size = -(-tokens // count)
    size += -size % 16 if count > 1 else 0  # for the tensor cores

    def cut(x: Array) -> Array:
        (by_row, axes), shape = _axes(x.ndim), (groups, tokens, *x.shape[2:])
        if context_axes():
            (x,) = per_part(
                lambda own: (own.reshape(1, *shape[1:]),), [(x, by_row)], [(shape, axes)]
            )
        else:
            x = constrain(x, by_row).reshape(shape)
        x = jnp.pad(x, [(0, 0), (0, -tokens % size)] + [(0, 0)] * (x.ndim - 2))
        return constrain(jnp.moveaxis(x.reshape(groups, -1, size, *x.shape[2:]), 1, 0), axes)

    return jax.tree.map(cut, list(per_token))


def _join(chunks: Array, shape: tuple[int, ...]) -> Array:
    """Undo `_cut`: join the chunks into an array of `shape`."""
    grouped = jax.lax.collapse(jnp.moveaxis(chunks, 0, 1), 1, 3)
    grouped = grouped[:, : _grouping(*shape[:2])[1]]
    if not context_axes():
        return grouped.reshape(shape)
    (by_row, axes), rows = _axes(len(shape)), shape[0] // shard_count("batch", shape[0])
    return per_part(
        lambda own: (own.reshape(rows, -1, *shape[2:]),), [(grouped, axes)], [(shape, by_row)]
    )[0]


def _grouping(rows: int, length: int) -> tuple[int, int]:
    """Return how many groups these rows make, and how many tokens each has."""
    shards, parts = shard_count("batch", rows), part_count()
    return shards * parts, rows // shards * -(-length // parts)


def _axes(rank: int) -> tuple[Axes, Axes]:
    """Return the logical axes of an array with an entry for each token: in rows, and in groups."""
    rest = (None,) * (rank - 2)
    return ("batch", "length", *rest), ("groups", None, *rest)
