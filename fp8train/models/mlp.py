"""A ReLU classifier of images."""

import itertools

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from fp8train.config.schema import MLPConfig
from fp8train.models.loss import Loss, cross_entropy
from fp8train.precision.backend import Backend
from fp8train.precision.linear import Linear
from fp8train.precision.matmul import MatmulAxes
from fp8train.precision.recipe import Recipe
from fp8train.precision.stacks import recipe_map
from fp8train.scaled.ops import rescale_backward

_AXES = MatmulAxes(("batch", None), ("hidden", "mlp"), ("batch", "mlp"))
_LAST_AXES = MatmulAxes(("batch", "mlp"), ("mlp", None), ("batch", None))


class MLP(nnx.Module):
    """A stack of dense layers in `recipe`. The last one's weight stays wide."""

    def __init__(self, config: MLPConfig, recipe: Recipe, backend: Backend, key: jax.Array) -> None:
        rngs, normal = nnx.Rngs(key), nnx.initializers.normal(config.init_std)
        sizes = [config.features, *[config.width] * config.layers, config.classes]
        recipes = recipe_map(recipe, ["dense"], len(sizes) - 1)["dense"]
        self.dense: nnx.List[Linear] = nnx.List()
        for index, (inputs, outputs) in enumerate(itertools.pairwise(sizes)):
            last = index == config.layers
            layer = Linear(
                inputs,
                outputs,
                recipe=recipe,
                use_bias=True,
                kernel_init=normal,
                bias_init=normal,
                wide_weight=last,
                axes=_LAST_AXES if last else _AXES,
                backend=backend,
                rngs=rngs,
            )
            layer.assign([recipes[index]])
            self.dense.append(layer)

    def __call__(self, x: Float[Array, "batch features"]) -> Float[Array, "batch classes"]:
        for index, layer in enumerate(self.dense):
            with jax.named_scope(f"dense/{index}"):
                x = layer(jax.nn.relu(x) if index else x)
        # As the classifier grows sure, this gradient shrinks in a way that no static rule sees.
        return rescale_backward(x.astype(jnp.float32))

    def loss(self, rows: Int[Array, "batch pixels_then_label"], share: float) -> Loss:
        """`share` times the mean loss."""
        loss = self.scores(rows)["loss"].mean() * share
        return loss, {"loss": loss}

    def scored_share(self, rows: Array) -> int:
        """Every row counts toward the loss."""
        return 1

    def scores(self, rows: Int[Array, "batch pixels_then_label"]) -> dict[str, Array]:
        """Each row's loss, and 1 where it is classified correctly."""
        logits = self(rows[:, :-1].astype(jnp.float32) / 255)[:, None]
        labels = rows[:, -1:]
        hits = (logits.argmax(axis=-1) == labels).astype(jnp.float32)
        return {"loss": cross_entropy(logits, labels), "accuracy": hits}
