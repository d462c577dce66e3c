"""Which experts each token goes to, and how one device lays the tokens out for them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from fp8train.config.model import ModelConfig
from fp8train.precision.grouped import Tiles

_FEWEST_ROWS, _MOST_ROWS = 16, 128  # in a tile


class Load(NamedTuple):
    """One layer's routing, summed over its tokens. Padding counts for nothing."""

    tokens: Float[Array, "... experts"]  # that each expert was chosen for
    probability: Float[Array, "... experts"]  # that the router gave each


def route(
    x: Float[Array, "batch seq width"],
    router: Float[Array, "experts width"],
    real: Bool[Array, "batch seq"] | None,
    config: ModelConfig,
) -> tuple[Int[Array, "batch seq chosen"], Float[Array, "batch seq chosen"], Load]:
    """Each token's experts and their weights, in float32. Padding gets the number past the last."""
    assert config.experts and config.experts_per_token
    logits = jnp.einsum("bsw,ew->bse", x.astype(jnp.float32), router, precision="highest")
    probability = jax.nn.softmax(logits)
    # Sorting, which a mesh splits by token. XLA's top-k would gather all tokens first.
    order = jnp.argsort(jax.lax.stop_gradient(-logits), axis=-1)
    chosen = order[..., : config.experts_per_token]
    if real is not None:
        chosen = jnp.where(real[..., None], chosen, config.experts)
        probability = jnp.where(real[..., None], probability, 0)
    picked = jax.nn.one_hot(chosen, config.experts)
    gates = (picked * probability[:, :, None]).sum(-1)
    if not config.raw_gates:
        total = gates.sum(-1, keepdims=True)
        gates /= jnp.where(total > 0, total, 1)
    return chosen, gates, Load(picked.sum((0, 1, 2)), probability.sum((0, 1)))


def imbalance(load: Load, config: ModelConfig) -> Float[Array, ""]:
    """Switch Transformer's balancing loss, of the layers' loads. Even routing gives the top k."""
    assert config.experts and config.experts_per_token
    if config.balance_pooled:
        load = Load(*(x.sum(0, keepdims=True) for x in load))
    count = jnp.maximum(load.tokens.sum(-1, keepdims=True) / config.experts_per_token, 1)
    return config.experts * (load.tokens / count * (load.probability / count)).sum(-1).mean()


class Seating(NamedTuple):
    """A row for each pair of a token and one of its experts. An expert's rows fill whole tiles.

    There are enough tiles for the worst routing, so no token is dropped.
    """

    row: Int[Array, "tokens chosen"]  # past the last, for padding
    pair: Int[Array, "tiles rows"]  # the inverse, and past the last for an empty row
    tiles: Tiles

    @classmethod
    def of(cls, chosen: Int[Array, "tokens chosen"], experts: int) -> "Seating":
        """Seat the tokens in the order of their experts.

        >>> Seating.of(jnp.array([[2], [0], [3], [2]]), experts=3).row.ravel().tolist()
        [16, 0, 48, 17]
        """
        flat, pairs = chosen.ravel(), chosen.size
        height = min(max(_FEWEST_ROWS, 1 << (pairs // (4 * experts)).bit_length()), _MOST_ROWS)
        count = min(pairs, (pairs + experts * (height - 1)) // height)
        sizes = jnp.bincount(flat, length=experts + 1)[:experts]
        taken = -(-sizes // height)
        ends = jnp.cumsum(taken)
        # From a pair's place in the sorted order to its row: past the earlier experts' empty rows.
        shift = (ends - taken) * height - (jnp.cumsum(sizes) - sizes)
        place = jnp.argsort(jnp.argsort(flat))
        row = jnp.where(flat < experts, place + shift[flat], count * height)
        pair = jnp.full(count * height, pairs).at[row].set(jnp.arange(pairs), mode="drop")
        pair = pair.reshape(count, height)
        expert = (jnp.arange(count)[:, None] >= ends[None, :-1]).sum(1)
        tiles = Tiles(expert, (pair < pairs).mean(1, dtype=jnp.float32))
        return cls(row.reshape(chosen.shape), pair, tiles)

    def dispatch(self, x: Float[Array, "tokens width"]) -> Float[Array, "tiles rows width"]:
        """Each token, in the rows that it has."""
        pairs = jnp.repeat(x, self.row.shape[1], axis=0)
        return _permuted(pairs, self.pair.ravel(), self.row.ravel()).reshape(*self.pair.shape, -1)

    def combine(
        self, y: Float[Array, "tiles rows width"], gates: Float[Array, "tokens chosen"]
    ) -> Float[Array, "tokens width"]:
        """The sum of each token's rows, weighed by its gates."""
        rows = _permuted(y.reshape(self.pair.size, -1), self.row.ravel(), self.pair.ravel())
        rows = rows.reshape(*gates.shape, -1).astype(jnp.float32)
        return (rows * gates[..., None]).sum(1).astype(y.dtype)


@jax.custom_vjp
def _permuted(x: Array, index: Array, inverse: Array) -> Array:
    """The rows of `x` at `index`, and zeros past its end. The gradient is a gather too."""
    return x.at[index].get(mode="fill", fill_value=0)


_permuted.defvjp(
    lambda x, index, inverse: (_permuted(x, index, inverse), (inverse, index)),
    lambda kept, g: (_permuted(g, *kept), None, None),
)
