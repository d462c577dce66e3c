"""The one step builder: what `verify` proves is what `train` runs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from fp8train.config.schema import Config
from fp8train.models.transformer import Transformer
from fp8train.numerics.observation import Summary, summarize
from fp8train.precision.linear import Scales
from fp8train.precision.lowering import Lowering
from fp8train.precision.recipe import build_recipe
from fp8train.precision.scales import Observations, update_scales, value_and_grad
from fp8train.sharding.compiler import compiler_options
from fp8train.sharding.layout import Layout
from fp8train.training.optimizer import adam, apply_gradients, learning_rate
from fp8train.training.state import Arrays, Counters, Skeleton, TrainState, named

Batch = Int[Array, "microbatches rows seq_plus_one"]

Window = dict[str, Summary]
"""Each layer's observations since the last logged step, so that no overflow goes unseen."""


class Metrics(NamedTuple):
    loss: jax.Array
    grad_norm: jax.Array
    lr: jax.Array
    skipped: jax.Array
    skipped_in_a_row: jax.Array


def token_losses(model: Transformer, rows: Int[Array, "rows seq_plus_one"]) -> Array:
    """The cross-entropy of each token but a row's first, in nats."""
    logits = model(rows[:, :-1])
    # A mask picks the target: an index would gather the logits over the vocabulary's shards.
    is_target = rows[:, 1:, None] == jnp.arange(logits.shape[-1])[None, None]
    return jax.nn.logsumexp(logits, axis=-1) - jnp.sum(logits, axis=-1, where=is_target)


class Program:
    """The jitted functions of one resolved config on one mesh, and their arguments' shapes.

    The mesh's devices pick the lowering. They need not exist: shapes are enough to compile.
    """

    def __init__(self, config: Config, mesh: Mesh) -> None:
        self.config = config
        self.layout = layout = Layout(mesh, config.rules)
        layout.check_batch(config.batch_size, config.accumulate)
        self.device = mesh.devices.flat[0]
        self.recipe = build_recipe(config.precision)
        self.lowering = Lowering.for_device(self.device)
        self.native = self.lowering is Lowering.NATIVE
        self.skeleton = Skeleton(self._new_model, self.lowering)
        self.step_traces = 0

        self.state_shapes = self._state_shapes()
        self.shardings = jax.tree.map(lambda x: x.sharding, self.state_shapes)
        shape = (config.accumulate, config.batch_size // config.accumulate, config.seq_len + 1)
        self.batch_shape = jax.ShapeDtypeStruct(
            shape, jnp.int32, sharding=layout.sharding(("batch", None), shape)
        )

        whole = layout.replicated
        self.init = self.jit(self.new_state, out_shardings=self.shardings)
        self.calibrate = self.jit(self._calibrate, out_shardings=whole)
        self.step = self.jit(
            self._step, out_shardings=(self.shardings, whole, whole), donate_argnums=(0, 1)
        )
        self.evaluate = self.jit(self._evaluate, out_shardings=whole)

    def jit(self, function: Callable[..., Any], **options: Any) -> Any:
        """`jax.jit` under this program's layout and compiler options."""
        return jax.jit(
            self.layout.active()(function),
            compiler_options=compiler_options(self.device.platform),
            **options,
        )

    def lower_step(self) -> jax.stages.Lowered:
        return self.step.lower(self.state_shapes, self.window_shapes(), self.batch_shape)

    def place(self, rows: np.ndarray) -> Batch:
        """A step's rows, split into microbatches and sent to their devices."""
        return jax.device_put(rows.reshape(self.batch_shape.shape), self.batch_shape.sharding)

    def window_shapes(self) -> Window:
        def summary(probe: Any) -> Summary:
            shape: Any = jax.ShapeDtypeStruct(
                probe.shape[:-1], "float32", sharding=self.layout.replicated
            )
            return Summary(*[shape] * len(Summary._fields))

        layers = self.skeleton.linears.items()
        return {name: summary(layer.probe) for name, layer in layers if layer.probe is not None}

    def empty_window(self) -> Window:
        zeros = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), self.window_shapes())
        return jax.device_put(zeros, self.layout.replicated)

    def _new_model(self) -> Transformer:
        model = self.config.model
        # On one CPU device a loop's buffers cost a sixth of the step. A few layers compile fast.
        unroll = self.device.platform == "cpu" and self.layout.mesh.size == 1 and model.layers <= 6
        return Transformer(model, self.recipe, jax.random.key(self.config.seed), unroll=unroll)

    def new_state(self) -> TrainState:
        """The state before step 1. Call it under `jit`, as `init` does, to build it in shards."""
        model = self._new_model()
        weights = named(model, nnx.Param)
        counters = Counters(*jnp.zeros(len(Counters._fields), jnp.int32))
        moments = adam(self.config.optimizer).init(weights)
        return TrainState(weights, moments, named(model, Scales), counters)

    def _state_shapes(self) -> TrainState:
        """A weight's moments sit under its name, and are sharded like it. The rest is small."""
        axes = self.skeleton.weight_axes()

        def place(path: tuple[Any, ...], x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            sharding = self.layout.sharding(axes.get(getattr(path[-1], "key", ""), ()), x.shape)
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

        return jax.tree.map_with_path(place, jax.eval_shape(self.new_state))

    def _gradients(
        self, state: TrainState, batch: Batch, *, calibrated: bool
    ) -> tuple[Float[Array, ""], Arrays, Observations]:
        """The batch's mean loss, its gradients and its observations, summed over microbatches."""

        def microbatch(rows: jax.Array) -> tuple[jax.Array, Arrays, Observations]:
            model = self.skeleton.assemble(state.weights, state.scales, calibrated=calibrated)
            # Dividing first keeps the gradients' size, and so their scales, free of `accumulate`.
            share = value_and_grad(lambda model: token_losses(model, rows).mean() / len(batch))
            loss, grads, observations = share(model)
            pinned = jax.lax.with_sharding_constraint(
                named(grads, nnx.Param), self.shardings.weights
            )
            return loss, pinned, observations

        if len(batch) == 1:
            return microbatch(batch[0])
        traced_once = jax.jit(microbatch)
        zeros = optax.tree.zeros_like(traced_once.eval_shape(batch[0]))
        return jax.lax.scan(
            lambda total, rows: (optax.tree.add(total, traced_once(rows)), None), zeros, batch
        )[0]

    def _updated_scales(self, state: TrainState, observations: Observations) -> Arrays:
        model = self.skeleton.assemble(state.weights, state.scales)
        update_scales(model, observations)
        return named(model, Scales)

    def _calibrate(self, state: TrainState, batch: Batch) -> Arrays:
        """Scales from this batch's own tensors. A pass of its own, so the step pays nothing."""
        loss, _, observations = self._gradients(state, batch, calibrated=False)
        scales = self._updated_scales(state, observations)
        return optax.tree.where(jnp.isfinite(loss), scales, state.scales)

    def _step(
        self, state: TrainState, window: Window, batch: Batch
    ) -> tuple[TrainState, Window, Metrics]:
        self.step_traces += 1
        config, (step, skipped, in_a_row) = self.config, state.counters
        assert config.steps
        loss, grads, observations = self._gradients(state, batch, calibrated=True)
        grad_norm = optax.tree.norm(grads)
        rate = learning_rate(config.optimizer, config.steps, step + 1)
        weights, moments = apply_gradients(
            config.optimizer, state.weights, state.optimizer, grads, grad_norm=grad_norm, rate=rate
        )
        updated = (weights, moments, self._updated_scales(state, observations))

        # The scales are held back too: beside a NaN, even the finite amaxes are suspect.
        finite = jnp.isfinite(loss) & jnp.isfinite(grad_norm)
        weights, moments, scales = optax.tree.where(finite, updated, state[:3])
        counters = Counters(step + 1, skipped + ~finite, jnp.where(finite, 0, in_a_row + 1))
        window = {name: window[name].merge(summarize(x)) for name, x in observations.items()}
        state = TrainState(weights, moments, scales, counters)
        return state, window, Metrics(loss, grad_norm, rate, *counters[1:])

    def _evaluate(
        self,
        weights: Arrays,
        scales: Arrays,
        rows: Int[Array, "rows seq_plus_one"],
        lengths: Int[Array, "rows"],
    ) -> Float[Array, ""]:
        """The summed loss of each row's first `lengths` targets."""
        losses = token_losses(self.skeleton.assemble(weights, scales), rows)
        return losses.sum(where=jnp.arange(losses.shape[1])[None] < lengths[:, None])
