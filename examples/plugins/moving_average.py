"""A mixer: a gated moving average, whose cache is one vector however long the text is.

fp8train train 'plugins=[examples.plugins.moving_average]' 'model.mixers=[moving_average,attention]'
"""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import fp8train

Pair = tuple[jax.Array, jax.Array]


class MovingAverage(fp8train.Mixer):
    """Each token keeps a share of the state, which it chooses, and fills up with its own value."""

    cache_axes = ("batch", "mlp")

    def __init__(self, layer: fp8train.LayerBuilder) -> None:
        self.width, self.dtype = layer.config.width, layer.recipe.dtype
        self.gate_value = layer.from_stream((2, self.width), (None, "mlp"))
        self.out = layer.to_stream(self.width)
        # Some features start with a short memory, and some with a long one.
        self.memory = nnx.Param(jnp.linspace(-1.0, 4.0, self.width), role="bias", axes=("mlp",))

    def project(self, x: jax.Array, norm: Any, places: fp8train.Places) -> Pair:
        return self.gate_value(norm(x), mask=places.real), x

    def mix(self, projected: jax.Array, places: fp8train.Places) -> jax.Array:
        def join(first: Pair, second: Pair) -> Pair:
            return first[0] * second[0], first[1] * second[0] + second[1]

        states = jax.lax.associative_scan(join, self.update(projected, places), axis=1)[1]
        return states.astype(self.dtype)

    def output(self, mixed: jax.Array, places: fp8train.Places) -> jax.Array:
        return self.out(mixed, mask=places.real)

    def new_cache(self, slots: int, capacity: int, dtype: Any) -> jax.Array:
        return jnp.zeros((slots, self.width), jnp.float32)

    def decode(self, projected: jax.Array, places: fp8train.Places, cache: jax.Array) -> Pair:
        kept, added = self.update(projected, places)
        state = kept * cache[:, None] + added
        return state.astype(self.dtype), state[:, 0]

    def update(self, projected: jax.Array, places: fp8train.Places) -> Pair:
        """Return the share of the state that each token keeps, and what it adds."""
        gate, value = jnp.unstack(projected.astype(jnp.float32), axis=2)
        kept = jax.nn.sigmoid(gate + self.memory[...])
        starts = places.positions_in(projected)[..., None] == 0  # A document sees no other.
        return jnp.where(starts, 0, kept), (1 - kept) * value


fp8train.register_mixer("moving_average", MovingAverage)
