"""The step builder for an abstract GPU, and the FLOPs by which a run's speed is judged."""

import math
from dataclasses import replace
from typing import Any

import jax

from fp8train.config.lora import LoraConfig
from fp8train.config.mesh import MeshShape
from fp8train.config.model import ModelConfig
from fp8train.config.schema import Config
from fp8train.costs.api import roofline
from fp8train.kernels.attention_forms import CUDNN, abstract_form
from fp8train.models.stored import Part
from fp8train.parallel.abstract import AbstractLayout
from fp8train.parallel.devices import compute_capability
from fp8train.precision.backend import Backend
from fp8train.precision.microscaling import microscaled_formats
from fp8train.training.step import Program


class AbstractProgram(Program):
    """A program that can be traced anywhere, and not compiled."""

    def __init__(self, config: Config, layout: AbstractLayout) -> None:
        """Its optimizer's state lies on the device. `plan` counts an offload apart."""
        super().__init__(
            replace(config, optimizer=replace(config.optimizer, offload=False)), layout
        )

    @classmethod
    def on_one_device(cls, config: Config) -> "AbstractProgram":
        """The config's model on one row, in bf16 and with no kernels of ours."""
        plain = replace(
            config,
            precision={"recipe": "wide"},
            kernels="xla",
            accumulate=1,
            batch_size=1,
            lora=config.lora.following(),
        )
        return cls(plain, AbstractLayout(config.hardware, MeshShape().axes, config.rules))

    def _checked(self, backend: Backend) -> Backend:
        """Use stand-ins. Interpreted, kernels have the same operands, and need no Mosaic."""
        microscaling = microscaled_formats(self.recipe) * (
            compute_capability(self.device) >= (10, 0)
        )
        kernels = replace(backend.kernels, interpret=True)
        forms = tuple(map(abstract_form, backend.forms))
        return replace(backend, kernels=kernels, forms=forms, microscaling=microscaling)


class _Textbook(AbstractProgram):
    def _checked(self, backend: Backend) -> Backend:
        return replace(backend, forms=(abstract_form(CUDNN),))


def model_flops(config: Config) -> int:
    """A step's useful FLOPs: three times the forward matmuls, with causal attention at half.

    That is what the model needs in any recipe, on any mesh, so recomputation earns nothing. A
    frozen weight has no gradient, so its matmul counts twice.
    """
    model, routers = config.model, 0
    if isinstance(model, ModelConfig) and model.experts:
        routers, model = model.layers * model.width * model.experts, model.dense()
    program = _Textbook.on_one_device(replace(config, model=model, mesh=None, lora=LoraConfig()))

    @program.layout.active()
    def forward(weights: dict[str, jax.Array], batch: jax.Array) -> jax.Array:
        return program.skeleton.assemble(weights, {}).scores(batch[0])["loss"]

    cost = roofline(forward)(program.state_shapes.weights, program.batch_shape)[1]
    flops = 3 * (int(sum(cost.matmul_flops.values())) + 2 * config.seq_len * routers)
    if config.lora.rank:
        shapes = program.skeleton.weight_shapes
        frozen = sum(x.size for name, x in shapes.items() if name.endswith(".kernel"))
        frozen += shapes.get("head", shapes["embedding"]).size
        adapters = _Textbook.on_one_device(config).skeleton.trained_parts
        met = sum(_met(part, config.model) for part in adapters)
        flops += 2 * config.seq_len * (3 * met - frozen - routers)
    return config.batch_size * flops


def _met(part: Part, model: Any) -> int:
    """How many of a stored array's numbers one token is multiplied by."""
    size = math.prod(part.layers + part.shape)
    return size // model.experts * model.experts_per_token if part.by_expert else size
