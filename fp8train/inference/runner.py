"""A source in a precision, on this machine's devices."""

import math
from typing import Any

import jax

from fp8train.config.mesh import MeshShape
from fp8train.inference import ring
from fp8train.inference.decoder import Weights
from fp8train.inference.engine import RULES, Engine
from fp8train.inference.served import TokenScaled
from fp8train.inference.source import Source
from fp8train.inference.text import capacity_for
from fp8train.models.lora import check_recipe
from fp8train.models.stored import Arrays, Read
from fp8train.parallel.compile_cache import keep_compiles
from fp8train.parallel.devices import local_mesh
from fp8train.parallel.layout import Layout
from fp8train.precision.recipe import build_recipe
from fp8train.precision.recipes.wide import Wide
from fp8train.runs.needs import naming_plugins

CACHES = {None: None, "bf16": ring.BF16, "fp8": ring.FP8}


class Runner:
    """Holds a source with the recipe and the mesh that it is to run in."""

    def __init__(
        self, source: Source, precision: str | None = None, mesh: str | None = None
    ) -> None:
        self.source = source
        section = source.precision(precision)
        with naming_plugins(source.run):
            self.recipe = build_recipe(section)
        if source.rounds_inputs and isinstance(self.recipe, Wide):
            self.recipe = TokenScaled(dtype=self.recipe.dtype)
        self.lora = source.lora.following() if source.lora and precision else source.lora
        if self.lora:
            check_recipe(self.lora, self.recipe)
        self._scaled = section == source.trained_in  # Scales suit only their own recipe.
        keep_compiles()
        devices = 1 if jax.default_backend() == "cpu" else jax.device_count()
        across = math.gcd(devices, source.model.experts or 1)  # Experts stay where they are.
        shape = MeshShape(model=devices // across, expert=across)
        shape = shape if mesh is None else MeshShape.parse(mesh)
        shape.check_experts(source.model.experts)
        self.layout = Layout(local_mesh(shape), RULES)

    def load(self) -> tuple[Read, Arrays]:
        return self.source.load(self.layout, self._scaled)

    def rows(self, wanted: int) -> int:
        """The next count of rows that splits over the mesh."""
        return wanted + -wanted % (self.layout.mesh.size // self.layout.mesh.shape["model"])

    def engine(
        self, slots: int, longest: int, cache: str | None, **options: Any
    ) -> tuple[Engine, Weights]:
        """An engine and its weights, for texts of at most `longest` tokens."""
        model = self.source.model
        slots = slots if self.recipe.allows_kernels else 1  # Its scales span all that runs at once.
        engine = Engine(
            model,
            self.recipe,
            self.layout.mesh,
            slots=self.rows(slots),
            capacity=capacity_for(model, model.longest, longest),
            cache_dtype=CACHES[cache],
            lora=self.lora,
            **options,
        )
        return engine, engine.decoder.load(*self.load())
