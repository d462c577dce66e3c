"""`Mixer`: a layer's way to mix tokens, such as attention."""

import abc
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array

from fp8train.config.model import ModelConfig
from fp8train.config.plugins import check_protocol
from fp8train.config.registry import MIXERS
from fp8train.errors import UsageError
from fp8train.models.layers import RMSNorm
from fp8train.models.packed import Places
from fp8train.models.stored import Stored
from fp8train.parallel.layout import Axes
from fp8train.precision.backend import Backend
from fp8train.precision.experts.exchange import Stream
from fp8train.precision.linear import Linear
from fp8train.precision.matmul import MatmulAxes
from fp8train.precision.recipe import Recipe

STREAM: Axes = ("batch", "sequence", "embed")
"""The logical axes of the residual stream."""

BY_HEAD: Axes = ("batch", "length", "heads", None)

Shape = int | tuple[int, ...]


@dataclass(frozen=True)
class LayerBuilder:
    """What a layer's modules are built from. Its projections follow the recipe and the mesh."""

    config: ModelConfig
    recipe: Recipe
    backend: Backend
    rngs: nnx.Rngs
    variant: Any = None  # what the layer's `Mixer.variant` gave

    def from_stream(
        self, features: Shape, axes: Axes = ("mlp",), bias: bool = False, stored: Any = None
    ) -> Linear:
        """Build a projection from the model's width to `features`, with the logical `axes`."""
        own = MatmulAxes(STREAM, ("hidden", *axes), ("batch", "length", *axes))
        return self._linear((self.config.width, features), 1, own, bias, stored or Stored(inputs=1))

    def to_stream(
        self, features: Shape, axes: Axes = ("mlp",), bias: bool = False, stored: Any = None
    ) -> Linear:
        """Build a projection back to the model's width. In a deep model it starts out small."""
        own = MatmulAxes(("batch", "length", *axes), (*axes, "hidden"), STREAM)
        gain, stored = 1 / (2 * self.config.layers), stored or Stored(inputs=len(axes))
        return self._linear((features, self.config.width), gain, own, bias, stored)

    def to_heads(self, rank: int, heads: int, dim: int) -> Linear:
        """Build a projection from `rank` features, which no device splits, to the heads."""
        own = MatmulAxes(("batch", "length", None), ("hidden", "heads", None), BY_HEAD)
        return self._linear((rank, (heads, dim)), 1, own, False, Stored(inputs=1))

    def _linear(
        self, sizes: tuple[Shape, Shape], gain: float, axes: MatmulAxes, bias: bool, stored: Stored
    ) -> Linear:
        biases = tuple((f"{name}.bias", size) for name, size in stored.parts)
        of_bias = Stored(biases, stored.axis if len(biases) > 1 else None)
        return Linear(
            *sizes,
            rngs=self.rngs,
            recipe=self.recipe,
            backend=self.backend,
            use_bias=bias,
            kernel_init=nnx.initializers.variance_scaling(gain, "fan_in", "normal"),
            axes=axes,
            kernel_metadata={"role": "matrix", "stored": stored},
            bias_metadata={"role": "bias", "stored": of_bias},
        )


class Mixer(nnx.Module):
    """The part of a layer in which tokens meet. `examples/plugins/moving_average.py` has one.

    A layer calls `project`, then `mix`, then `output`. A decoder calls `prefill` or `decode` in
    place of `mix`. Each `nnx.Param` declares its `role`, and any logical `axes`.
    """

    recurrent: ClassVar[bool] = True  # False if its cache ignores what an earlier text left there
    cache_axes: ClassVar[Axes] = ("batch",)  # the first logical axes of its cache's arrays

    @classmethod
    def variant(cls, config: ModelConfig, layer: int) -> Hashable:
        """Return the settings in which this layer differs from others. None may change a shape."""
        return None

    @abc.abstractmethod
    def __init__(self, layer: LayerBuilder) -> None:
        """Create the parameters."""

    @abc.abstractmethod
    def project(self, x: Stream, norm: RMSNorm, places: Places) -> tuple[Any, Stream]:
        """Project `norm(x)`, each token by itself. Returns any pytree of the results, and `x`."""

    @abc.abstractmethod
    def mix(self, projected: Any, places: Places) -> Array:
        """Mix whole rows causally. A token at position 0 starts a document, and sees no other."""

    @abc.abstractmethod
    def output(self, mixed: Array, places: Places) -> Stream:
        """Project each mixed token back to the model's width."""

    @abc.abstractmethod
    def new_cache(self, slots: int, capacity: int, dtype: DTypeLike) -> Any:
        """Return an empty cache: a pytree whose arrays have a leading axis of `slots`.

        A cache that grows with the text keeps the last `capacity` tokens, in `dtype`.
        """

    @abc.abstractmethod
    def decode(self, projected: Any, places: Places, cache: Any) -> tuple[Array, Any]:
        """Mix one new token of each slot. Returns what `mix` would, and the next cache."""

    def lend(self, projected: Any) -> Any:
        """Return anything that later layers of this mixer shall get, as `places.lent`."""
        return None

    def prefill(self, projected: Any, places: Places, cache: Any) -> tuple[Array, Any]:
        """Mix one prompt, which is padded on the left, into an empty cache of one slot."""

        def one(cache: Any, token: Any) -> tuple[Any, Array]:
            own, where = jax.tree.map(lambda x: x[None, None], token)
            mixed, after = self.decode(own, where, cache)
            kept = jax.tree.map(lambda *pair: jnp.where(token[1].real, *pair), after, cache)
            return kept, mixed[0, 0]

        cache, mixed = jax.lax.scan(one, cache, jax.tree.map(lambda x: x[0], (projected, places)))
        return mixed[None], cache

    def insert(self, cache: Any, prompt: Any, slot: Array, cursor: Array) -> Any:
        """Write the cache that `prefill` gave into one slot of all."""
        return jax.tree.map(lambda whole, own: whole.at[slot].set(own[0]), cache, prompt)


def register_mixer(name: str, cls: type[Mixer]) -> None:
    """Let `model.mixers=[NAME, ...]` give layers this mixer. The name is part of its weights'."""
    if not name.isidentifier() or name.startswith(("mlp", "_")) or name in ("scale", "layer_input"):
        raise UsageError(f"a mixer cannot be named {name}. Use another Python name.")
    check_protocol(f"the mixer {name}", cls, Mixer)
    MIXERS.add(name, cls)
