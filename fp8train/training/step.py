"""The one step builder: what `verify` proves is what `train` runs."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int

from fp8train.kernels.lowering import Lowering
from fp8train.models.base import base_shapes
from fp8train.models.experts import reported
from fp8train.models.skeleton import Skeleton
from fp8train.models.stored import Arrays, sharded
from fp8train.numerics import compact
from fp8train.numerics.observation import Summary, summarize
from fp8train.optim.optimizer import HeldState, Updater
from fp8train.optim.schedule import schedule_for
from fp8train.parallel.layout import Layout, constrain
from fp8train.parallel.placement import put_own_rows, zeros
from fp8train.precision.backend import Backend
from fp8train.precision.matmul import Matmul
from fp8train.precision.recipes.wide import Wide
from fp8train.precision.scales import Observations, with_draws
from fp8train.runs.state import Counters, StateSpec, TrainState
from fp8train.scaled.array import as_array
from fp8train.tracking.statistics import health
from fp8train.training.objective import SECOND, Objective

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
    others: dict[str, jax.Array]  # the other metrics, such as "z_loss" and "expert_load"
    loads: jax.Array | None = None  # of each layer's experts, over an even share

    def of(self, name: str) -> float:
        """Return the loss, or another metric, once they are on the host."""
        return float(self.loss if name == "loss" else self.others[name])


Batch = Any
"""The pytree that an objective makes of a step's rows. Its arrays are microbatches x rows x ..."""


def gradients(
    objective: Objective,
    skeleton: Skeleton,
    weights: Arrays,
    scales: Arrays,
    batch: Batch,
    **how: bool,
) -> tuple[Arrays, Arrays, Observations]:
    """Return the loss's metrics, its gradients in the weights' shards, and the summed observations.

    `weights` holds any frozen ones too. `how` is the kind of pass, as `Skeleton.assemble` takes it.
    """
    count, quantized = len(jax.tree.leaves(batch)[0]), []
    # Each target weighs the same, whichever microbatch it is in. Dividing before the backward pass
    # keeps the gradients' size, and so their scales, free of `accumulate`.
    share = 1 / (count * objective.scored_share(batch))
    if count > 1:  # Each weight is quantized once a step, not once a microbatch.
        with jax.named_scope("weight_casts"):
            quantized = skeleton.quantized(weights, scales, **how)

    def microbatch(own: Batch) -> tuple[Arrays, Arrays, Observations]:
        def loss(trained: Arrays, probes: Observations) -> Any:
            model = skeleton.assemble(weights | trained, scales, probes, quantized, **how)
            return objective.whole_loss(model, own, share, weights)

        trained = {name: weights[name] for name in skeleton.parameters}
        (grads, seen), terms = jax.grad(loss, (0, 1), has_aux=True)(trained, skeleton.probes())
        return terms, {n: constrain(x, skeleton.parameters[n].axes) for n, x in grads.items()}, seen

    first = jax.tree.map(lambda x: x[0], batch)
    if count == 1:
        return microbatch(first)
    traced_once = jax.jit(microbatch)
    zeros = optax.tree.zeros_like(traced_once.eval_shape(first))
    return jax.lax.scan(lambda total, own: (_add(total, traced_once(own)), None), zeros, batch)[0]


@jax.named_scope("accumulation")
def _add(total: Any, found: Any) -> Any:
    """Add one microbatch's results to the others'. A sum in bfloat16 is rounded with no bias."""

    def add(a: jax.Array, b: jax.Array) -> jax.Array:
        return compact.add(a, b) if a.dtype == jnp.bfloat16 else a + b

    return jax.tree.map(add, total, found)


class Program(StateSpec):
    """The jitted functions of one objective on one mesh. `training.build` checks what goes in."""

    def __init__(
        self, objective: Objective, layout: Layout, backend: Backend, updater: type[Updater]
    ) -> None:
        config, skeleton = objective.config, Skeleton(objective.blueprint, backend)
        super().__init__(config, layout, skeleton, updater)
        self.objective, self.backend, self.step_traces = objective, backend, 0
        self.native = backend.lowering is Lowering.NATIVE
        if second := objective.second_skeleton(backend):
            own = {SECOND + name: x for name, x in base_shapes(second, layout).items()}
            self.state_shapes = self.state_shapes._replace(base=self.state_shapes.base | own)

        def by_row(x: Any) -> jax.ShapeDtypeStruct:
            return sharded(layout, x, ("batch", *[None] * (x.ndim - 2)))

        rows = (config.accumulate, config.batch_size // config.accumulate)
        self.rows_shape = by_row(jax.ShapeDtypeStruct((*rows, objective.row_length), "int32"))
        self.batch_shape = jax.tree.map(by_row, objective.batch_shapes(rows))
        self.shardings = jax.tree.map(lambda x: x.sharding, self.state_shapes)
        whole, self.jit = layout.replicated, layout.jit
        experts = getattr(config.model, "experts", None)
        self.init = self.jit(self.new_state, out_shardings=self.shardings._replace(base={}))
        self.calibrate = self.jit(self._calibrate, out_shardings=whole)
        self.step = self.jit(
            self._step,
            out_shardings=(self.shardings, whole, whole),
            donate_argnums=(0, 1),
            kind="unrolled" if backend.unroll else "experts" if experts else None,
        )
        self.survey = self.jit(self._observe, out_shardings=whole)
        self.diagnose = self.jit(self._diagnose, out_shardings=whole)
        self.evaluate = self.jit(self._evaluate, out_shardings=whole)

    @property
    def device(self) -> Any:
        """One of the mesh's devices, which are all of a kind."""
        return self.layout.mesh.devices.flat[0]

    @property
    def matmuls(self) -> list[Matmul]:
        """How each projection of each layer multiplies."""
        return [matmul for site in self.skeleton.sites.values() for matmul in site.matmuls]

    @property
    def in_fp8(self) -> bool:
        """Whether any dot takes FP8 values."""
        return any(matmul.narrow for matmul in self.matmuls) or self.recipe.fp8_head

    @property
    def emulated(self) -> bool:
        """Whether any dot on FP8 values runs in a wider type."""
        blocks = any(matmul.narrow and not matmul.native for matmul in self.matmuls)
        return blocks or (self.recipe.fp8_head and not self.native)

    def lower_step(self) -> jax.stages.Lowered:
        return self.step.lower(self.state_shapes, self.window_shapes(), self.batch_shape)

    def place(self, rows: np.ndarray) -> Batch:
        """Make a batch of this process's rows of a step, and send it to their devices."""
        batch = self.objective.batch(rows.reshape(-1, self.objective.row_length))
        return jax.tree.map(put_own_rows, batch, self.batch_shape)

    def window_shapes(self) -> Window:
        def summary(probe: Any) -> Summary:
            x: Any = jax.ShapeDtypeStruct(probe.shape[:-1], "f4", sharding=self.layout.replicated)
            return Summary(*[x] * len(Summary._fields))

        return {path: summary(probe) for path, probe in self.skeleton.probe_shapes.items()}

    def empty_window(self) -> Window:
        return zeros(self.window_shapes())

    def statistics(self, state: TrainState, window: Window, batch: Batch) -> Window:
        """Return what to log: the steps' own window, or else what a pass over `batch` observes."""
        return window if self.recipe.observes_each_step else self.survey(state, batch)

    def gradients(
        self, weights: Arrays, scales: Arrays, batch: Batch, **how: bool
    ) -> tuple[Arrays, Arrays, Observations]:
        """Return the objective's metrics, the gradients and the observations of one batch."""
        return gradients(self.objective, self.skeleton, weights, scales, batch, **how)

    def _probe(self, state: TrainState, batch: Batch, **how: bool) -> tuple[Array, Observations]:
        """Return the loss and the observations, from a pass of their own: the step pays nothing."""

        def observe(weights: Arrays, scales: Arrays, batch: Batch) -> Any:
            terms, _, observations = self.gradients(weights, scales, batch, probing=True, **how)
            return terms["loss"], observations

        return as_array(self.recipe.wrap(observe)(state.model_arrays, state.scales, batch))

    def _calibrate(self, state: TrainState, batch: Batch) -> Arrays:
        """Return scales that are made from this batch's own tensors."""
        loss, observations = self._probe(state, batch)
        scales = self.skeleton.updated_scales(state.scales, observations)
        return optax.tree.where(jnp.isfinite(loss), scales, state.scales)

    def _observe(self, state: TrainState, batch: Batch) -> Window:
        return {name: summarize(x) for name, x in self._probe(state, batch)[1].items()}

    def _diagnose(self, state: TrainState, batch: Batch) -> Observations:
        return self._probe(state, batch, diagnosing=True)[1]

    def _update(
        self, held: HeldState, scales: Arrays, base: Arrays, batch: Batch, step: Arrays
    ) -> tuple[HeldState, Any]:
        """Run both passes and the optimizer: the part of the step that a recipe may transform."""
        terms, grads, observations = self.gradients(held[0] | base, scales, batch, probing=False)
        grads = self.updater.received(grads)
        grad_norm = self.updater.norm(grads)
        updated = self.updater.update(
            held, grads, lambda: _finite(terms["loss"], grad_norm), grad_norm=grad_norm, **step
        )
        return updated, (terms, grad_norm, observations if self.recipe.observes_each_step else {})

    def _step(
        self, state: TrainState, window: Window, batch: Batch
    ) -> tuple[TrainState, Window, Metrics]:
        self.step_traces += 1
        config, (step, skipped, in_a_row) = self.config, state.counters
        assert config.steps
        rate = jnp.float32(schedule_for(config.optimizer, config.steps)(step))
        before = state.weights, state.optimizer
        drawn = with_draws(state.scales, config.seed, step)
        own = {"rate": rate, "draw": step.astype(jnp.uint32)}
        held, results = self.recipe.wrap(self._update)(before, drawn, state.base, batch, own)
        terms, grad_norm, observations = as_array(results)
        loss = terms.pop("loss")
        scales = self.skeleton.updated_scales(state.scales, observations)
        finite = _finite(loss, grad_norm)
        with jax.named_scope("optimizer"):
            weights, moments = self.updater.commit(finite, held, before)
            # The scales are held back too: beside a NaN, even the finite amaxes are suspect.
            scales = optax.tree.where(finite, scales, state.scales)
            weights = self.skeleton.blueprint.after_update(state.weights, weights, terms, finite)
        skipped, in_a_row = skipped + ~finite, jnp.where(finite, 0, in_a_row + 1)
        seen = {name: summarize(x) for name, x in observations.items()}
        window = window | {name: window[name].merge(x) for name, x in seen.items()}
        counters = Counters(step + 1, skipped, in_a_row)
        state = TrainState(weights, moments, scales, counters, state.base)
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
        """Sum each of the objective's scores over each row's first `lengths` targets."""
        recipe, skeleton = self.recipe, self.skeleton
        if self.objective.scored_in_float32:
            recipe, weights = Wide(dtype="float32"), as_array(weights, jnp.float32)
            skeleton = Skeleton(replace(skeleton.blueprint, recipe=recipe), self.backend)  # type: ignore[type-var]

        def totals(weights: Arrays, scales: Arrays, rows: jax.Array, lengths: jax.Array) -> Any:
            scores = self.objective.scores(skeleton.assemble(weights, scales), rows)
            counted = jnp.arange(scores["loss"].shape[1])[None] < lengths[:, None]
            return {name: score.sum(where=counted) for name, score in scores.items()}

        return as_array(recipe.wrap(totals)(weights, scales, rows, lengths))


def _finite(loss: jax.Array, grad_norm: jax.Array) -> jax.Array:
    return jnp.isfinite(loss) & jnp.isfinite(grad_norm)
