"""Cross-entropy, and an output head that holds the logits of only some tokens at a time."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from fp8train.precision.lowering import Lowering
from fp8train.precision.matmul import FORWARD, INPUT_GRAD, WEIGHT_GRAD
from fp8train.sharding.layout import Axes, constrain, shard_count

# A device holds at most this many logits. Each chunk reads and writes the kernel's whole gradient,
# so fewer would be slower. Above an eighth of it, there are two chunks or more.
CHUNK = 2**29

Stream = Float[Array, "batch seq width"]
Kernel = Float[Array, "width vocab"]
Targets = Int[Array, "batch seq"]
PerToken = Float[Array, "batch seq"]

_WHOLE_ROWS: Axes = ("batch", None, None)
_BY_VOCAB: Axes = ("batch", None, "vocab")


def cross_entropy(logits: Float[Array, "batch seq classes"], targets: Targets) -> PerToken:
    """In nats. A mask picks the target: an index would gather the logits over their shards."""
    is_target = targets[:, :, None] == jnp.arange(logits.shape[-1])[None, None]
    return jax.nn.logsumexp(logits, axis=-1) - jnp.sum(logits, axis=-1, where=is_target)


@dataclass(frozen=True)
class Head:
    """The loss of the logits `x @ kernel`.

    Each data shard's tokens are a *group*, with its own copy of the kernel and of its gradient.
    So both cross the mesh once, however many chunks there are.
    """

    lowering: Lowering

    def losses(self, x: Stream, kernel: Kernel, targets: Targets) -> PerToken:
        """Of each token. Differentiating this would keep every logit; `total` does not."""
        copies, chunks = _cut(kernel.astype(x.dtype), x, targets)
        found = jax.lax.map(lambda c: cross_entropy(self._logits(c[0], copies), c[1]), chunks)
        return _join(found, targets.shape)

    def total(self, x: Stream, kernel: Kernel, targets: Targets, weights: PerToken) -> Array:
        """The sum of the tokens' losses times their `weights`."""
        return _total(self, x, kernel.astype(jnp.float32), targets, weights)

    def _total_and_gradients(
        self, x: Stream, kernel: Kernel, targets: Targets, weights: PerToken
    ) -> tuple[Array, tuple[Stream, Kernel]]:
        """A chunk's gradients are taken while its logits are at hand, so none is computed twice."""
        copies, chunks = _cut(kernel.astype(x.dtype), x, targets, weights)

        def visit(dcopies: Array, chunk: Any) -> tuple[Array, Any]:
            x, targets, weights = chunk
            losses, pullback = jax.vjp(lambda z: cross_entropy(z, targets), self._logits(x, copies))
            g = constrain(pullback(weights)[0].astype(x.dtype), _BY_VOCAB)
            dx = self._dot(INPUT_GRAD, "gtv,gwv->gtw", g, copies, x.dtype)
            dcopies += self._dot(WEIGHT_GRAD, "gtw,gtv->gwv", x, g, jnp.float32)
            return constrain(dcopies, _BY_VOCAB), (losses * weights, constrain(dx, _WHOLE_ROWS))

        zeros = constrain(jnp.zeros(copies.shape, jnp.float32), _BY_VOCAB)
        dcopies, (losses, dx) = jax.lax.scan(visit, zeros, chunks)
        return losses.sum(), (_join(dx, x.shape), constrain(dcopies.sum(0), ("hidden", "vocab")))

    def _logits(self, x: Array, copies: Array) -> Array:
        return constrain(self._dot(FORWARD, "gtw,gwv->gtv", x, copies, jnp.float32), _BY_VOCAB)

    def _dot(self, name: str, spec: str, a: Array, b: Array, dtype: Any) -> Array:
        with jax.named_scope(name):
            return jnp.einsum(
                spec,
                self.lowering.operand(a),
                self.lowering.operand(b),
                precision="highest" if a.dtype == jnp.float32 else None,
                preferred_element_type=jnp.float32 if self.lowering is Lowering.CPU else dtype,
            ).astype(dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _total(head: Head, x: Stream, kernel: Kernel, targets: Targets, weights: PerToken) -> Array:
    return (head.losses(x, kernel, targets) * weights).sum()


def _backward(_: Head, gradients: tuple[Stream, Kernel], g: Array) -> Any:
    dx, dkernel = gradients
    return (dx.astype(g.dtype) * g).astype(dx.dtype), dkernel * g, None, None


_total.defvjp(Head._total_and_gradients, _backward)


def _cut(kernel: Kernel, *per_token: Array) -> tuple[Array, list[Array]]:
    """Each group's kernel, and the arrays as chunks x groups x tokens, padded with zeros."""
    rows, length = per_token[0].shape[:2]
    groups, vocab = shard_count("batch", rows), kernel.shape[1]
    tokens = rows // groups * length
    logits = tokens * vocab // shard_count("vocab", vocab)
    count = max(-(-logits // CHUNK), 1 + (logits > CHUNK // 8))
    size = -(-tokens // count)
    size += -size % 16 if count > 1 else 0  # for the tensor cores

    def cut(x: Array) -> Array:
        axes = ("batch", *(None,) * (x.ndim - 1))
        x = constrain(x, axes).reshape(groups, tokens, *x.shape[2:])
        x = jnp.pad(x, [(0, 0), (0, -tokens % size)] + [(0, 0)] * (x.ndim - 2))
        return constrain(jnp.moveaxis(x.reshape(groups, -1, size, *x.shape[2:]), 1, 0), axes)

    with jax.named_scope("gather_weight"):
        gathered = constrain(constrain(kernel, ("hidden", "vocab")), (None, "vocab"))
    copies = constrain(jnp.broadcast_to(gathered, (groups, *kernel.shape)), _BY_VOCAB)
    return copies, [cut(x) for x in per_token]


def _join(chunks: Array, shape: tuple[int, ...]) -> Array:
    """The inverse of `_cut`."""
    grouped = jax.lax.collapse(jnp.moveaxis(chunks, 0, 1), 1, 3)
    return grouped[:, : shape[0] * shape[1] // len(grouped)].reshape(shape)
