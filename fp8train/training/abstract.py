"""The step builder for an abstract GPU, and the FLOPs by which a run's speed is judged."""

import math
from dataclasses import replace
from typing import Any

import jax

from fp8train.config.mesh import MeshShape
from fp8train.config.model import ModelConfig
from fp8train.config.schema import Config
from fp8train.costs.api import roofline
from fp8train.kernels.attention_forms import TEXTBOOK, abstract_form
from fp8train.models.skeleton import Skeleton
from fp8train.models.stored import Part
from fp8train.models.transformer import Tuning
from fp8train.optim.updaters import updater_for
from fp8train.parallel.abstract import AbstractLayout
from fp8train.precision.backend import Backend
from fp8train.training.build import checked_objective
from fp8train.training.objective import Objective
from fp8train.training.step import Program


class AbstractProgram(Program):
    """A program that can be traced anywhere, and not compiled. Its state lies on the devices."""

    def __init__(self, config: Config, layout: AbstractLayout) -> None:
        objective, backend = checked_objective(config, layout, layout.device)
        self._device = layout.device
        updater = updater_for(config.optimizer, on_devices=True)
        super().__init__(objective, layout, self._with_stand_ins(objective, backend), updater)

    @classmethod
    def on_one_device(cls, config: Config) -> "AbstractProgram":
        """Build the config's model on one row, in bf16 and with no kernels of ours."""
        wide = config.in_high_precision("bfloat16")
        plain = replace(wide, kernels="xla", accumulate=1, batch_size=1)
        return cls(plain, AbstractLayout(config.hardware, MeshShape().axes, config.rules))

    @property
    def device(self) -> Any:
        return self._device

    def _with_stand_ins(self, objective: Objective, backend: Backend) -> Backend:
        """Interpret the kernels: they then have the same operands, and need no Mosaic."""
        return replace(
            backend,
            kernels=replace(backend.kernels, interpret=True),
            forms=tuple(map(abstract_form, backend.forms)),
        )


class _Textbook(AbstractProgram):
    def _with_stand_ins(self, objective: Objective, backend: Backend) -> Backend:
        return replace(backend, forms=(TEXTBOOK,), largest_head=math.inf)


def model_flops(config: Config) -> int:
    """Count a step's useful FLOPs: three times the forward matmuls, causal attention at half.

    That is what the model needs in any recipe, on any mesh, so recomputation earns nothing. A
    frozen weight has no gradient, so its matmul counts twice.
    """
    model, routers = config.model, 0
    if isinstance(model, ModelConfig) and model.experts:
        # The routers' weights, and those by which the dense layers differ from the others.
        dense, firsts = model.dense(), len(set(model.dense_layers))
        wider = 3 * firsts * ((model.dense_width or 0) - (dense.mlp_width or 0))
        routers, model = model.width * ((model.layers - firsts) * model.experts + wider), dense
    program = _Textbook.on_one_device(replace(config, model=model, mesh=None))
    skeleton = plain = program.skeleton
    if skeleton.frozen:
        plain = Skeleton(replace(program.objective.blueprint, tuning=Tuning()), program.backend)

    @program.layout.active()
    def forward(weights: dict[str, Any], rows: jax.Array) -> jax.Array:
        return program.objective.scores(plain.assemble(weights, {}), rows[0])["loss"]

    cost = roofline(forward)(plain.weight_shapes, program.rows_shape)[1]
    flops = 3 * (int(sum(cost.matmul_flops.values())) + 2 * config.seq_len * routers)
    if skeleton.frozen:
        sizes = (math.prod(x.shape) for x in skeleton.frozen.values() if x.role == "matrix")
        frozen = sum(sizes) + math.prod(skeleton.frozen["embedding"].shape)  # and the head
        adapters = _Textbook.on_one_device(config).skeleton.trained_parts
        met = sum(_met(part, config.model) for part in adapters)
        flops += 2 * config.seq_len * (3 * met - frozen - routers)
    return config.batch_size * flops


def _met(part: Part, model: Any) -> int:
    """Count how many of a stored array's numbers one token is multiplied by."""
    size = math.prod(part.layers + part.shape)
    return size // model.experts * model.experts_per_token if part.by_expert else size
