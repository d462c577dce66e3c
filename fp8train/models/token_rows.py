"""Under LoRA, the rows of the embedding and the head that train: those the base never learned.

Such a row is a frozen one plus a trained difference, which starts at zero.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from fp8train.config.model import ModelConfig
from fp8train.models.ends import Ends
from fp8train.models.loss import Head
from fp8train.models.mixer import STREAM
from fp8train.models.stored import Read
from fp8train.parallel.layout import Layout, constrain

ROWS = {"embedding": "embedding_rows", "head": "head_rows"}
"""Each table's stored name, and that of its differences, which are tokens by width."""

# In SmolLM2-135M, as shares of the usual distance between neighbours: <|im_end|> has 0.02, and
# 99.9% of all rows have over 0.47. An added token is likelier to be new, so it needs less proof.
_NEAR, _NEAR_IF_ADDED = 0.3, 0.6
_SKETCH, _SAMPLE, _BLOCK = 128, 512, 256  # features, rows and rows


class EndsWithRows(Ends):
    """Frozen `Ends` in which the rows of some `tokens` train. `freeze` works in place."""

    def __init__(self, tokens: tuple[int, ...], freeze: Callable[[Ends], None], *ends: Any) -> None:
        super().__init__(*ends)
        freeze(self)
        self.tokens, shape = tokens, (len(tokens), self.config.width)
        self.embedding_rows = nnx.Param(jnp.zeros(shape), role="table")
        head_rows = None if self.head is None else nnx.Param(jnp.zeros(shape), role="table")
        self.head_rows = nnx.data(head_rows)

    def output_head(self) -> tuple[Head, jax.Array, jax.Array]:
        head, kernel, _ = super().output_head()
        rows = (self.embedding_rows if self.head_rows is None else self.head_rows)[...]
        kernel = with_differences("head", kernel, self.tokens, jax.lax.stop_gradient(rows))
        return replace(head, trained=self.tokens), kernel, rows

    def _rows(self, tokens: jax.Array) -> jax.Array:
        x, numbers = super()._rows(tokens), jnp.arange(len(self.tokens)) + 1
        slots = jnp.zeros(len(self.embedding), jnp.int32).at[np.array(self.tokens)].set(numbers)
        added = jnp.pad(self.embedding_rows[...], ((1, 0), (0, 0)))[slots[tokens]]
        return (x.astype(jnp.float32) + constrain(added, STREAM)).astype(x.dtype)


def with_differences(name: str, table: Any, tokens: Sequence[int], rows: Any) -> jax.Array:
    """Add `rows` to the rows of `tokens` in the stored table `name`, which keeps its type."""
    table, ids = jnp.asarray(table), np.array(tokens)
    at, rows = (np.s_[:, ids], rows.T) if name == "head" else (np.s_[ids], rows)
    return table.at[at].set((table[at].astype(jnp.float32) + rows).astype(table.dtype))


def with_rows(read: Read, tokens: Sequence[int] | None, dtype: Any) -> Read:
    """Return a `Read` whose tables have their trained rows, in `dtype`. `read` serves both."""

    def one(name: str, layer: int | None) -> Any:
        if not (tokens and name in ROWS):
            return read(name, layer)
        table = jnp.asarray(read(name, None), dtype)
        return with_differences(name, table, tokens, read(ROWS[name], None))

    return one


def unlearned(
    read: Read, model: ModelConfig, layout: Layout, used: np.ndarray, added: Collection[int]
) -> set[int]:
    """Find the `used` tokens whose row, in either table, is nearly another's or nearly zero.

    Training moves the rows of all tokens that never occur in the same way, and they stay together.
    """
    rng, found = np.random.default_rng(0), set[int]()
    features = np.linalg.qr(rng.standard_normal((model.width, min(model.width, _SKETCH))))[0]

    @functools.partial(layout.jit, out_shardings=layout.replicated, static_argnums=1)
    def sketch(x: jax.Array, axis: int) -> jax.Array:
        return jnp.tensordot(x.astype("f4"), features.astype("f4"), (axis, 0), precision="highest")

    limits = np.where(np.isin(used, list(added)), _NEAR_IF_ADDED, _NEAR)
    for name in ["embedding"] if model.tie_embeddings else ROWS:
        table = np.asarray(sketch(read(name, None), int(name != "head")))
        lengths = np.linalg.norm(table, axis=1)
        table = table - table.mean(0)
        usual = np.median(_nearest(table, rng.integers(len(table), size=_SAMPLE)))
        alike = _nearest(table, used) <= limits * usual
        found.update(used[alike | (lengths[used] < _NEAR * np.median(lengths))].tolist())
    return found


def _nearest(table: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """Return the distance from each of these rows to the nearest other row."""
    squares, found = np.square(table).sum(1), []
    for some in np.array_split(ids, -(-len(ids) // _BLOCK)):
        partial = squares - 2 * table[some] @ table.T
        partial[np.arange(len(some)), some] = np.inf
        found.append(np.sqrt(np.maximum(partial.min(1) + squares[some], 0)))
    return np.concatenate(found)
