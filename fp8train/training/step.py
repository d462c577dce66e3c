"""The one step builder: what `verify` proves is what `train` runs."""

import functools
import logging
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from fp8train.config.schema import Config
from fp8train.kernels.choice import Kernels
from fp8train.kernels.lowering import Lowering
from fp8train.kernels.trials import choosing
from fp8train.models.base import base_shapes
from fp8train.models.experts import rebalanced, reported
from fp8train.models.lora import check_recipe
from fp8train.models.skeleton import Skeleton, named
from fp8train.models.stored import Arrays
from fp8train.numerics.observation import Summary, summarize
from fp8train.optim.in_pieces import check_offload
from fp8train.optim.offload import Offloading, is_pieces
from fp8train.optim.optimizer import Model, apply_gradients, transformation
from fp8train.optim.schedule import schedule_for
from fp8train.parallel.abstract import AbstractLayout
from fp8train.parallel.layout import Layout
from fp8train.parallel.placement import HOST, zeros
from fp8train.precision.backend import Backend
from fp8train.precision.linear import Scales
from fp8train.precision.matmul import Matmul
from fp8train.precision.microscaling import native_formats
from fp8train.precision.recipe import Recipe, build_recipe
from fp8train.precision.recipes.wide import Wide
from fp8train.precision.scales import Observations, update_scales, with_draws
from fp8train.runs.state import Counters, Slot, TrainState, from_slots, slots
from fp8train.scaled.array import as_array
from fp8train.scaled.ops import cast_tree
from fp8train.tracking.statistics import health
from fp8train.training.gradients import Batch, gradients
from fp8train.training.tasks import task_of

log = logging.getLogger(__name__)

Window = dict[str, Summary]
"""Each layer's observations since the last logged step, so that no overflow goes unseen."""


class Metrics(NamedTuple):
    """What one step reports."""

    loss: jax.Array
    grad_norm: jax.Array
    lr: jax.Array
    skipped: jax.Array
    skipped_in_a_row: jax.Array
    health: jax.Array  # this step's `tracking.statistics.health`, for the guard
    others: dict[str, jax.Array]  # what training adds to `loss`, such as "z_loss"; "expert_load"
    loads: jax.Array | None = None  # of each layer's experts, over an even share


class Program:
    """The jitted functions of one resolved config on one mesh, and their arguments' shapes.

    The mesh's devices pick the lowering. They need not exist: shapes are enough to compile.
    """

    def __init__(
        self,
        config: Config,
        mesh: Mesh | AbstractLayout,
        *,
        chosen: frozenset[str] | None = None,
        hasty: bool = False,
    ) -> None:
        """Choose and check the backend. `hasty` checks only attention's forms.

        `chosen` repeats an earlier choice: those kernels give way, and no other is timed.
        """
        self.config, self._chosen, self._hasty = config, chosen, hasty
        self.layout = layout = (
            mesh if isinstance(mesh, AbstractLayout) else Layout(mesh, config.rules)
        )
        layout.check_batch(config.batch_size, config.accumulate)
        self.device = mesh.device if isinstance(mesh, AbstractLayout) else mesh.devices.flat[0]
        self.task, self.recipe = task_of(config), build_recipe(config.precision)
        check_recipe(config.lora, self.recipe)
        self.optimizer = config.optimizer
        check_offload(self.optimizer, self.recipe)
        shape = (config.accumulate, config.batch_size // config.accumulate, self.task.row_length)
        self.batch_shape = jax.ShapeDtypeStruct(
            shape, jnp.int32, sharding=layout.sharding(("batch", None), shape)
        )
        self.backend = self._checked(self.task.backend(self.recipe, self.device, layout.mesh.size))
        self.native = self.backend.lowering is Lowering.NATIVE
        self.skeleton = self._skeleton(self.recipe, self.backend)
        self.offloading = Offloading(self.weight_shapes()) if self.optimizer.offload else None
        self.step_traces = 0

        self.state_shapes = self._state_shapes()
        self.shardings = jax.tree.map(lambda x: x.sharding, self.state_shapes)

        whole, self.jit = layout.replicated, layout.jit
        experts = getattr(config.model, "experts", None)
        self.init = self.jit(self.new_state, out_shardings=self.shardings._replace(base={}))
        self.calibrate = self.jit(self._calibrate, out_shardings=whole)
        self.step = self.jit(
            self._step,
            out_shardings=(self.shardings, whole, whole),
            donate_argnums=(0, 1),
            kind="unrolled" if self.backend.unroll else "experts" if experts else None,
        )
        self.survey = self.jit(self._observe, out_shardings=whole)
        self.diagnose = self.jit(self._diagnose, out_shardings=whole)
        self.evaluate = self.jit(self._evaluate, out_shardings=whole)

    def rebuilt(self, config: Config) -> "Program":
        """The program of another config, on this mesh and with this choice of kernels."""
        return Program(config, self.layout.mesh, chosen=self.backend.kernels.fallbacks)

    def matmuls(self) -> dict[str, list[Matmul]]:
        """For each `Linear`, how each of its stacked layers multiplies."""
        layers = self.skeleton.linears.items()
        return {name: list(map(layer.matmul, layer.by_layer())) for name, layer in layers}

    @property
    def in_fp8(self) -> bool:
        """Whether any dot takes FP8 values."""
        blocks = any(m.narrow for site in self.matmuls().values() for m in site)
        return blocks or self.recipe.fp8_head

    @property
    def emulated(self) -> bool:
        """Whether any dot on FP8 values runs in a wider type."""
        blocks = any(m.narrow and not m.native for site in self.matmuls().values() for m in site)
        return blocks or (self.recipe.fp8_head and not self.native)

    def lower_step(self) -> jax.stages.Lowered:
        return self.step.lower(self.state_shapes, self.window_shapes(), self.batch_shape)

    def place(self, rows: np.ndarray) -> Batch:
        """A step's rows, split into microbatches and sent to their devices."""
        return jax.device_put(rows.reshape(self.batch_shape.shape), self.batch_shape.sharding)

    def weight_shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        """Each weight that trains, in float32 and with its sharding."""
        return {
            name: jax.ShapeDtypeStruct(
                x.shape, "f4", sharding=self.layout.sharding(x.axes, x.shape)
            )
            for name, x in self.skeleton.parameters.items()
        }

    def window_shapes(self) -> Window:
        def summary(probe: Any) -> Summary:
            shape: Any = jax.ShapeDtypeStruct(
                probe.shape[:-1], "float32", sharding=self.layout.replicated
            )
            return Summary(*[shape] * len(Summary._fields))

        layers = self.skeleton.linears.items()
        return {name: summary(layer.probe) for name, layer in layers if layer.probe is not None}

    def empty_window(self) -> Window:
        return zeros(self.window_shapes())

    def statistics(self, state: TrainState, window: Window, batch: Batch) -> Window:
        """What to log: the steps' own window, or else what a pass over `batch` observes."""
        return window if self.recipe.observes_each_step else self.survey(state, batch)

    def new_state(self, weights: Any = None) -> TrainState:
        """The state before step 1, around `weights` or the seed's, and without any base."""
        model = self._new_model(self.recipe, self.backend)
        weights = named(model, nnx.Param) if weights is None else as_array(weights, jnp.float32)
        counters = Counters(*jnp.zeros(len(Counters._fields), jnp.int32))
        moments = transformation(self.optimizer).init(weights)
        weights, moments = self.recipe.wrap(self.recipe.hold)(weights, moments)
        moments = self.offloading.to_host(moments) if self.offloading else moments
        return TrainState(weights, moments, named(model, Scales), counters)

    def _checked(self, backend: Backend) -> Backend:
        """`backend` without what fails or is slow on this process's device, or on another's."""
        present = [x for x in jax.local_devices() if x in self.layout.mesh.devices]
        device = present[0] if present else self.device
        backend = replace(backend, microscaling=native_formats(self.recipe, device))
        if backend.notice:
            log.warning(backend.notice, extra={"once": True})
        if not (backend.kernels.fused or backend.forms):
            return backend

        @self.layout.active()
        def trace(kernels: Kernels) -> None:
            skeleton = self._skeleton(self.recipe, replace(backend, kernels=kernels, unroll=False))

            def passes(weights: Arrays, batch: Batch) -> None:
                scales = skeleton.scales({})
                gradients(skeleton, weights, scales, batch[:1], probing=False)
                if present:  # A run also calibrates and evaluates.
                    gradients(skeleton, weights, scales, batch[:1], probing=True)
                    skeleton.assemble(weights, scales).scores(batch[0])

            jax.eval_shape(
                passes, skeleton.weight_shapes | skeleton.frozen_shapes, self.batch_shape
            )

        kernels, config = (
            replace(backend.kernels, fallbacks=self._chosen or frozenset()),
            self.config,
        )
        timed = bool(present) and config.kernels == "auto" and self._chosen is None
        judge = choosing.Judge(
            device, kernels.interpret, bool(present), timed, config.timeout.kernel
        )
        kernels = choosing.chosen(kernels, trace, judge, backend.forms, only_forms=self._hasty)
        return replace(backend, kernels=kernels)

    def _skeleton(self, recipe: Recipe, backend: Backend) -> Skeleton:
        return Skeleton(functools.partial(self._new_model, recipe), backend)

    def _new_model(self, recipe: Recipe, backend: Backend) -> nnx.Module:
        return self.task.model(recipe, backend, jax.random.key(self.config.seed))

    def _state_shapes(self) -> TrainState:
        """The state's shapes and shardings. What is shaped like a weight is sharded like it."""

        def placed(slot: Slot, held: Any) -> Any:
            def place(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
                sharding = self.layout.sharding(slot.parameter.axes if x.ndim else (), x.shape)
                sharding = sharding.with_memory_kind(HOST) if is_pieces(held) else sharding
                return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

            return jax.tree.map(place, held)

        state = jax.eval_shape(self.new_state)
        arrays = [placed(*each) for each in slots(state, self.skeleton.parameters).items()]
        return from_slots(state, arrays)._replace(base=base_shapes(self.skeleton, self.layout))

    def _updated_scales(self, state: TrainState, observations: Observations) -> Arrays:
        shapes = self.skeleton.weight_shapes | self.skeleton.frozen_shapes  # It reads no weight.
        model = self.skeleton.assemble(shapes, state.scales)
        update_scales(model, observations)
        return named(model, Scales)

    def _probe(self, state: TrainState, batch: Batch, **how: bool) -> tuple[Array, Observations]:
        """The batch's loss and observations, in a pass of their own: the step pays nothing."""

        def observe(weights: Arrays, scales: Arrays, batch: Batch) -> Any:
            terms, _, observations = gradients(
                self.skeleton, weights, scales, batch, probing=True, **how
            )
            return terms["loss"], observations

        return as_array(self.recipe.wrap(observe)(state.model_arrays, state.scales, batch))

    def _calibrate(self, state: TrainState, batch: Batch) -> Arrays:
        """Scales from this batch's own tensors."""
        loss, observations = self._probe(state, batch)
        scales = self._updated_scales(state, observations)
        return optax.tree.where(jnp.isfinite(loss), scales, state.scales)

    def _observe(self, state: TrainState, batch: Batch) -> Window:
        observations = self._probe(state, batch)[1]
        return {name: summarize(x) for name, x in observations.items()}

    def _diagnose(self, state: TrainState, batch: Batch) -> Observations:
        return self._probe(state, batch, diagnosing=True)[1]

    def _update(
        self,
        weights: Arrays,
        moments: Any,
        scales: Arrays,
        base: Arrays,
        batch: Batch,
        rate: jax.Array,
    ) -> tuple[Any, Any]:
        """Forward pass, backward pass and optimizer: what a recipe may transform."""
        terms, grads, observations = gradients(
            self.skeleton, weights | base, scales, batch, probing=False
        )
        grad_norm = optax.tree.norm(cast_tree(grads, jnp.float32))
        seen = observations if self.recipe.observes_each_step else {}

        def update(*arrays: Any) -> Any:
            dtype = "float32" if self.recipe.name == "float32" else "bfloat16"
            model = Model(self.skeleton.parameters, dtype, self.backend.lowering)
            return apply_gradients(
                self.optimizer, *arrays, grad_norm=grad_norm, rate=rate, model=model
            )

        def update_if_finite(*arrays: Any) -> Any:
            return optax.tree.where(_finite(terms["loss"], grad_norm), update(*arrays), arrays[:2])

        if self.offloading:
            with jax.named_scope("optimizer"):
                updated = self.offloading.update(update_if_finite, weights, moments, grads)
        else:
            updated = self.recipe.hold(*update(weights, moments, grads))
        return updated, (terms, grad_norm, seen)

    def _step(
        self, state: TrainState, window: Window, batch: Batch
    ) -> tuple[TrainState, Window, Metrics]:
        self.step_traces += 1
        config, (step, skipped, in_a_row) = self.config, state.counters
        assert config.steps
        rate = jnp.float32(schedule_for(config.optimizer, config.steps)(step))
        drawn = with_draws(state.scales, config.seed, step)
        held, results = self.recipe.wrap(self._update)(*state[:2], drawn, state.base, batch, rate)
        terms, grad_norm, observations = as_array(results)
        loss = terms.pop("loss")
        scales = self._updated_scales(state, observations)

        # The scales are held back too: beside a NaN, even the finite amaxes are suspect.
        finite = _finite(loss, grad_norm)
        with jax.named_scope("optimizer"):
            if not self.offloading:  # which has held each piece back on its way
                held = optax.tree.where(finite, held, state[:2])
            (weights, moments), scales = held, optax.tree.where(finite, scales, state.scales)
            weights = rebalanced(state.weights, weights, terms, config.model, finite)
        skipped, in_a_row = skipped + ~finite, jnp.where(finite, 0, in_a_row + 1)
        seen = {name: summarize(x) for name, x in observations.items()}
        window = window | {name: window[name].merge(x) for name, x in seen.items()}
        state = TrainState(
            weights, moments, scales, Counters(step + 1, skipped, in_a_row), state.base
        )
        watched = health({} if config.guard.action == "off" else seen)
        figures = (loss, grad_norm, rate, skipped, in_a_row, watched)
        return state, window, Metrics(*figures, *reported(terms))

    def _evaluate(
        self,
        weights: Arrays,
        scales: Arrays,
        rows: Int[Array, "rows length"],
        lengths: Int[Array, "rows"],
    ) -> dict[str, Float[Array, ""]]:
        """Each of the model's scores, summed over each row's first `lengths` targets."""
        recipe, skeleton = self.recipe, self.skeleton
        if self.task.scored_in_float32:
            recipe, weights = Wide(dtype="float32"), as_array(weights, jnp.float32)
            skeleton = self._skeleton(recipe, self.backend)

        def totals(weights: Arrays, scales: Arrays, rows: jax.Array, lengths: jax.Array) -> Any:
            scores = skeleton.assemble(weights, scales).scores(rows)
            counted = jnp.arange(scores["loss"].shape[1])[None] < lengths[:, None]
            return {name: score.sum(where=counted) for name, score in scores.items()}

        return as_array(recipe.wrap(totals)(weights, scales, rows, lengths))


def _finite(loss: jax.Array, grad_norm: jax.Array) -> jax.Array:
    return jnp.isfinite(loss) & jnp.isfinite(grad_norm)
