"""Under LoRA, the rows of the embedding and the head that train: those the base never learned.

Such a row is a frozen one plus a trained difference, which starts at zero.
"""

from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fp8train.config.model import ModelConfig
from fp8train.models.stored import Read
from fp8train.parallel.layout import Layout

ROWS = {"embedding": "embedding_rows", "head": "head_rows"}
"""Each table's stored name, and that of its differences, which are tokens by width."""

# In SmolLM2-135M, as shares of the usual distance between neighbours: <|im_end|> has 0.02, and
# 99.9% of all rows have over 0.47. An added token is likelier to be new, so it needs less proof.
_NEAR, _NEAR_IF_ADDED = 0.3, 0.6
_SKETCH, _SAMPLE, _BLOCK = 128, 512, 256  # features, rows and rows


def with_differences(name: str, table: Any, tokens: Sequence[int], rows: Any) -> jax.Array:
    """The stored table `name`, with `rows` added to those of `tokens`. It keeps its type."""
    table, ids = jnp.asarray(table), np.array(tokens)
    at, rows = (np.s_[:, ids], rows.T) if name == "head" else (np.s_[ids], rows)
    return table.at[at].set((table[at].astype(jnp.float32) + rows).astype(table.dtype))


def with_rows(read: Read, tokens: Sequence[int] | None, dtype: Any) -> Read:
    """A `Read` whose tables have their trained rows, in `dtype`. `read` serves both."""

    def one(name: str, layer: int | None) -> Any:
        if not (tokens and name in ROWS):
            return read(name, layer)
        table = jnp.asarray(read(name, None), dtype)
        return with_differences(name, table, tokens, read(ROWS[name], None))

    return one


def differences_at(ids: jax.Array, tokens: Sequence[int], rows: jax.Array, size: int) -> jax.Array:
    """What is added to the embedding of each of `ids`, in a vocabulary of `size`."""
    slots = jnp.zeros(size, jnp.int32).at[np.array(tokens)].set(jnp.arange(len(tokens)) + 1)
    return jnp.pad(rows, ((1, 0), (0, 0)))[slots[ids]]


def unlearned(
    read: Read, model: ModelConfig, layout: Layout, used: np.ndarray, added: Collection[int]
) -> set[int]:
    """Those of the `used` tokens whose row, in either table, is nearly another's or nearly zero.

    Training moves the rows of all tokens that never occur in the same way, and they stay together.
    """
    rng, found = np.random.default_rng(0), set[int]()
    features = np.linalg.qr(rng.standard_normal((model.width, min(model.width, _SKETCH))))[0]
    sketch = layout.jit(
        lambda x, axis: jnp.tensordot(
            x.astype("f4"), features.astype("f4"), (axis, 0), precision="highest"
        ),
        out_shardings=layout.replicated,
        static_argnums=1,
    )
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
    """The distance from each of these rows to the nearest other row."""
    squares, found = np.square(table).sum(1), []
    for some in np.array_split(ids, -(-len(ids) // _BLOCK)):
        partial = squares - 2 * table[some] @ table.T
        partial[np.arange(len(some)), some] = np.inf
        found.append(np.sqrt(np.maximum(partial.min(1) + squares[some], 0)))
    return np.concatenate(found)
