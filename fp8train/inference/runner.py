"""A source in a precision, on this machine's devices."""

import functools
import math
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

import jax

from fp8train.config.mesh import MeshShape, Rules
from fp8train.decoding.decoder import DecoderWeights
from fp8train.decoding.engine import RULES, Engine, batch_shards, capacity_for
from fp8train.inference.served import Served
from fp8train.inference.source import Source
from fp8train.models import ring
from fp8train.models.base import Freezing, load_base
from fp8train.models.skeleton import Skeleton
from fp8train.models.stored import Arrays, Read, stack
from fp8train.models.transformer import Prediction, TransformerBlueprint
from fp8train.parallel.compile_cache import keep_compiles
from fp8train.parallel.devices import local_mesh
from fp8train.parallel.layout import Layout
from fp8train.precision.backend import Backend
from fp8train.precision.recipe import Recipe, build_recipe
from fp8train.precision.recipes.wide import Wide
from fp8train.runs.needs import naming_plugins
from fp8train.scaled.array import as_array

CACHES = {None: None, "bf16": ring.BF16, "fp8": ring.FP8}


class Runner:
    """Holds a source with the recipe and the mesh that it is to run in.

    With `keep` it serves several calls: it keeps its weights, and the engines of the last few.
    """

    def __init__(
        self, source: Source, precision: str | None = None, mesh: Any = None, *, keep: bool = False
    ) -> None:
        self.source, section, tuning = source, source.precision(precision), source.tuning
        with naming_plugins(source.run):
            self.recipe = build_recipe(section)
        source.check_recipe(section, self.recipe)
        if source.rounds_inputs and isinstance(self.recipe, Wide):
            self.recipe = Served(dtype=self.recipe.dtype, formats=source.rounds_inputs)
        if precision and isinstance(tuning, Freezing):  # The base then follows that recipe.
            tuning = replace(tuning, held=None)
        self.blueprint = TransformerBlueprint(source.model, self.recipe, tuning)
        keep_compiles()
        devices = 1 if jax.default_backend() == "cpu" else jax.device_count()
        across = math.gcd(devices, source.model.experts or 1)  # Experts stay where they are.
        shape = MeshShape(model=devices // across, expert=across)
        shape = shape if mesh is None else MeshShape.parse(mesh)
        shape.check_experts(source.model.experts)
        self.layout = Layout(local_mesh(shape), Rules(**asdict(RULES)))  # Scoring splits rows.
        scaled = section == source.trained_in  # Scales suit only their own recipe.
        load = functools.partial(_load, source, self.layout, scaled, self.recipe)
        self.load = functools.cache(load) if keep else load
        if keep:  # Each engine has a copy of the weights.
            self._engine = functools.lru_cache(2)(self._engine)  # type: ignore[method-assign]

    def rows(self, wanted: int) -> int:
        """Round a count of rows to score up to one that splits over the mesh."""
        mesh = self.layout.mesh.shape
        return wanted + -wanted % (batch_shards(mesh) // mesh.get("context", 1))

    def whole_model(
        self, blueprint: TransformerBlueprint, *, by_token: bool = False
    ) -> tuple[Skeleton, Arrays, Arrays]:
        """Load the trainer's own form of the model. Returns its skeleton, weights and scales."""
        layout, recipe, (read, saved) = self.layout, self.recipe, self.load()
        backend = replace(Backend.plain(layout.mesh.devices.flat[0]), by_token=by_token)
        skeleton = Skeleton(blueprint, backend)
        join = layout.jit(recipe.wrap(lambda stored: recipe.hold(skeleton.join(stored), {})[0]))
        weights = join(stack(read, skeleton.trained_parts, layout))
        weights |= load_base(read, skeleton, layout)
        return skeleton, weights, skeleton.first_scales() | saved

    @functools.cached_property
    def losses(self) -> Callable[[jax.Array], jax.Array]:
        """A function from packed rows to each token's loss. It keeps its weights and compiles."""
        return self.scorer(Prediction.losses)

    def scorer(
        self, score: Callable[[Prediction], Any], *, by_token: bool = False
    ) -> Callable[[jax.Array], Any]:
        """Load the model, and return a function that gives the `score` of packed rows.

        With `by_token`, no document's rounding depends on its neighbours.
        """
        blueprint, recipe = replace(self.blueprint, packed=True), self.recipe
        if not (recipe.fp8 or recipe.per_layer or isinstance(blueprint.tuning, Freezing)):
            # Frozen, wide weights are held in the type that their dots take, and not in float32.
            blueprint = replace(blueprint, tuning=Freezing())
        skeleton, *arrays = self.whole_model(blueprint, by_token=by_token)

        def scored(weights: Arrays, scales: Arrays, rows: jax.Array) -> Any:
            return score(skeleton.assemble(weights, scales, probing=True)(rows))

        run = self.layout.jit(lambda *args: as_array(recipe.wrap(scored)(*args)))
        return functools.partial(run, *arrays)

    def engine(
        self, slots: int, longest: int, cache: str | None, **options: Any
    ) -> tuple[Engine, DecoderWeights]:
        """Build an engine and load its weights, for texts of at most `longest` tokens."""
        model = self.source.model
        # A recipe that wraps the step has scales that span all that runs at once.
        slots = 1 if self.recipe.wraps_step else slots
        slots += -slots % batch_shards(self.layout.mesh.shape)
        capacity = capacity_for(model, model.longest, longest)
        return self._engine(slots=slots, capacity=capacity, cache_dtype=CACHES[cache], **options)

    def _engine(self, **options: Any) -> tuple[Engine, DecoderWeights]:
        engine = Engine(self.blueprint, self.layout.mesh, **options)
        return engine, engine.decoder.load(*self.load())


def _load(source: Source, layout: Layout, scaled: bool, recipe: Recipe) -> tuple[Read, Arrays]:
    """Open a source's weights, and the state of `recipe` as far as the source has it."""
    read, scales = source.load(layout, scaled)
    return read, source.input_scales() if isinstance(recipe, Served) else scales
