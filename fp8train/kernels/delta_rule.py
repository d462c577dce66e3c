"""The gated delta rule (Yang, Kautz and Hatamizadeh, 2024) in plain JAX: by chunks, and by tokens.

Each value head has a state S, keys by values. A token multiplies S by exp(`decay`), moves what S
holds for its key a share `rate` of the way to its value, and then reads S with its query.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from fp8train.kernels.lowering import Lowering

CHUNK = 64  # tokens

State = Float[Array, "batch heads group key value"]
Values = Float[Array, "batch seq heads group value"]


class Updates(NamedTuple):
    """Each token's part in the rule. A key head serves a group of value heads."""

    q: Float[Array, "batch seq heads key"]
    k: Float[Array, "batch seq heads key"]
    v: Values
    decay: Float[Array, "batch seq heads group"]  # a logarithm, in float32
    rate: Float[Array, "batch seq heads group"]
    starts: Bool[Array, "batch seq"]  # whether the state is emptied first


class _Dot(NamedTuple):
    """An einsum whose operands take this type, and whose result is by default float32."""

    lowering: Lowering
    dtype: np.dtype

    @property
    def precision(self) -> str | None:
        return "highest" if self.dtype == jnp.float32 else None

    def __call__(self, subscripts: str, *sides: Array, result: Any = jnp.float32) -> Array:
        sides = tuple(self.lowering.operand(x.astype(self.dtype)) for x in sides)
        how = {"precision": self.precision, "preferred_element_type": self.lowering.result(result)}
        return jnp.einsum(subscripts, *sides, **how).astype(result)


def one_token(token: Updates, state: State) -> tuple[Values, State]:
    """Apply the rule to rows of one token, in float32. Returns their results and the next state."""
    q, k, v, decay, rate, starts = (x[:, 0].astype(jnp.float32) for x in token)
    q, k = q[:, :, None, :, None], k[:, :, None, :, None]
    kept = jnp.exp(decay)[..., None, None] * state
    state = jnp.where(starts[:, None, None, None, None] > 0, 0, kept)
    state += k * (rate[..., None] * (v - (k * state).sum(-2)))[..., None, :]
    return (q * state).sum(-2)[:, None], state


def in_chunks(
    tokens: Updates, lowering: Lowering, across: tuple[str, ...] = ()
) -> tuple[Values, State]:
    """Apply the rule to whole rows. Returns their results in float32, and the last state.

    A chunk's effect on the state is linear. So all chunks are solved at once, in matmuls that take
    the values' type, and one matmul for each chunk then carries the state along, in float32.

    Within a `shard_map`, the rows may be one device's part of longer ones, along the axes `across`.
    """
    (rows, length), dtype = tokens.v.shape[:2], tokens.v.dtype
    size = min(CHUNK, 1 << (length - 1).bit_length())
    dot = _Dot(lowering, dtype)

    def cut(x: Array) -> Array:
        """Cut into chunks x rows x heads x ... x tokens. Added tokens leave the state alone."""
        x = jnp.pad(x, [(0, 0), (0, -length % size), *[(0, 0)] * (x.ndim - 2)])
        return jnp.moveaxis(x.reshape(rows, -1, size, *x.shape[2:]), (1, 2), (0, -1))

    q, k, v, decay, rate, starts = map(cut, tokens)
    q, k, v = (x.swapaxes(-1, -2) for x in (q, k, v))
    # between[i, j] is the share of what token j wrote that is left at token i. carried[i] is that
    # of the state with which the chunk began. Neither reaches across a document's start.
    summed, document = decay.cumsum(-1), starts.cumsum(-1, jnp.int32)[:, :, None, None]
    linked = (document[..., None] == document[..., None, :]) & _behind(size, 0, summed.ndim + 1)
    between = jnp.exp(jnp.where(linked, summed[..., None] - summed[..., None, :], -jnp.inf))
    carried = jnp.where(document == 0, jnp.exp(summed), 0)

    overlaps = dot("nbhik,nbhjk->nbhij", k, k)[:, :, :, None] * between * rate[..., None]
    solved = _inverse(jnp.where(_behind(size, 1, overlaps.ndim), overlaps, 0), dot.precision)
    solved *= rate[..., None, :]
    # Token i writes new[i] - erased[i] @ S, where S is the state at the chunk's start.
    new = dot("nbhgij,nbhgjv->nbhgiv", solved, v, result=dtype)
    erased = dot("nbhgij,nbhjk->nbhgik", solved * carried[..., None, :], k, result=dtype)
    lasting = k[:, :, :, None].astype(jnp.float32) * between[..., -1, :, None]
    lost = dot("nbhgik,nbhgil->nbhgkl", lasting, erased, result=dtype)
    gained = dot("nbhgik,nbhgiv->nbhgkv", lasting, new)
    chunks = carried[..., -1, None, None], lost, gained
    last, states = _carried_across(dot, across, *chunks) if across else _carried(dot, None, *chunks)
    written = new.astype(jnp.float32) - dot("nbhgik,nbhgkv->nbhgiv", erased, states)
    scores = dot("nbhik,nbhjk->nbhij", q, k)[:, :, :, None] * between
    mixed = dot("nbhgij,nbhgjv->nbhgiv", scores, written)
    mixed += carried[..., None] * dot("nbhik,nbhgkv->nbhgiv", q, states)
    return lax.collapse(jnp.moveaxis(mixed, (0, -2), (1, 2)), 1, 3)[:, :length], last


def _carried_across(
    dot: _Dot, across: tuple[str, ...], kept: Array, lost: Array, gained: Array
) -> tuple[State, Array]:
    """Carry the state along parts of rows, with no device waiting for another's loop.

    Each state is A + B @ S, where S is the one with which the device's part begins. So A and B are
    carried side by side, from zero and the identity, and the devices then work out their S.
    """
    keys, values = gained.shape[-2:]
    spare = [(0, 0)] * (gained.ndim - 1)
    first = jnp.eye(keys, values + keys, values, dtype=jnp.float32)
    first = jnp.broadcast_to(first, (*gained.shape[1:-1], values + keys))
    last, states = _carried(dot, first, kept, lost, jnp.pad(gained, [*spare, (0, keys)]))
    count, index = lax.axis_size(across), lax.axis_index(across)

    def from_earlier(x: Array, distance: int) -> Array:
        return lax.ppermute(x, across, [(n, n + distance) for n in range(count - distance)])

    for distance in (1 << n for n in range((count - 1).bit_length())):  # a parallel prefix scan
        joined = jnp.matmul(last[..., values:], from_earlier(last, distance), precision="highest")
        joined += jnp.pad(last[..., :values], [*spare[1:], (0, keys)])
        last = jnp.where(index >= distance, joined, last)
    begun = dot("nbhgkl,bhglv->nbhgkv", states[..., values:], from_earlier(last[..., :values], 1))
    return last[..., :values], (states[..., :values].astype(jnp.float32) + begun).astype(dot.dtype)


def _along(dot: _Dot, subscripts: str, first: State, chunks: Any, reverse: bool) -> Any:
    """Take S to kept * S - lost @ S + gained for each chunk. Returns the last S, and each first."""

    def carry(state: State, chunk: tuple[Array, Array, Array]) -> tuple[State, State]:
        kept, lost, gained = chunk
        narrow = state.astype(dot.dtype)
        return kept * state - dot(subscripts, lost, narrow) + gained.astype(jnp.float32), narrow

    return lax.scan(carry, first, chunks, reverse=reverse)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _carried(
    dot: _Dot, first: State | None, kept: Array, lost: Array, gained: Array
) -> tuple[State, Array]:
    """Carry the state along, from zero or from a constant `first`.

    Autodiff would fill more stacks, and add a matmul to the loop.
    """
    first = jnp.zeros_like(gained[0]) if first is None else first
    return _along(dot, "bhgkl,bhglv->bhgkv", first, (kept, lost, gained), False)


def _carried_forward(dot: _Dot, first: Any, kept: Array, lost: Array, gained: Array) -> Any:
    last, states = _carried(dot, first, kept, lost, gained)
    return (last, states), (kept, lost, states)


def _carried_backward(dot: _Dot, saved: Any, g: tuple[State, Array]) -> tuple[Any, ...]:
    kept, lost, states = saved
    _, after = _along(dot, "bhglk,bhglv->bhgkv", g[0], (kept, lost, g[1]), True)
    of_lost = -dot("nbhgkv,nbhglv->nbhgkl", after, states, result=dot.dtype)
    after = after.astype(jnp.float32)
    of_kept = (after * states.astype(jnp.float32)).sum((-2, -1), keepdims=True)
    return None, of_kept, of_lost, after


_carried.defvjp(_carried_forward, _carried_backward)


def _behind(size: int, least: int, rank: int) -> np.ndarray:
    """Return the mask of a chunk's pairs (i, j) in which j is `least` or more tokens before i."""
    return np.tri(size, k=-least, dtype=bool).reshape(*[1] * (rank - 2), size, size)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _inverse(lower: Float[Array, "... size size"], precision: Any) -> Array:
    """Invert the identity plus a strictly lower triangle, by doubling blocks along the diagonal.

    A power series would take as many matmuls, but its terms explode where keys are alike.
    """
    size, shape = lower.shape[-1], (1,) * (lower.ndim - 2) + lower.shape[-2:]
    times = functools.partial(jnp.matmul, precision=precision)

    def corners(block: int) -> Array:
        """Keep what joins each two neighbouring blocks of this size."""
        own = np.arange(size) // block
        return jnp.where(((own[:, None] ^ own[None]) == 1).reshape(shape), lower, 0)

    found = -corners(1) + np.eye(size, dtype=np.float32).reshape(shape)
    for level in range(1, (size - 1).bit_length()):
        found -= times(found, times(corners(1 << level), found))
    return found


def _inverse_backward(precision: Any, found: Array, g: Array) -> tuple[Array]:
    times = functools.partial(jnp.matmul, precision=precision)
    return (-times(found.mT, times(g, found.mT)),)


_inverse.defvjp(lambda *args: (found := _inverse(*args), found), _inverse_backward)
