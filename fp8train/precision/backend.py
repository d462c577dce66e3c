"""`Backend`: how one kind of device runs a model."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

from fp8train.config.model import ModelConfig
from fp8train.config.schema import Config
from fp8train.kernels.attention import Keys, Queries, Reach, Sinks, blockwise_attention
from fp8train.kernels.attention_forms import MASKED_CUDNN, TRITON, forms_for
from fp8train.kernels.choice import BLACKWELL, Kernels
from fp8train.kernels.kernel import Kernel
from fp8train.kernels.lowering import Lowering
from fp8train.kernels.split_attention import split_attention
from fp8train.parallel.context import context_axes
from fp8train.parallel.devices import compute_capability
from fp8train.precision.recipe import Recipe

# Unrolled, compile time grows with the depth. These are the most layers for which that pays.
_UNROLLED_ON_GPUS, _UNROLLED_ON_A_CPU = 48, 6


@dataclass(frozen=True)
class Backend:
    """How a target runs things. It is chosen once, and each module takes it at construction."""

    lowering: Lowering
    kernels: Kernels = Kernels.XLA
    forms: tuple[Kernel, ...] = ()  # of attention, the best first
    largest_head: float = math.inf  # that they serve. Larger ones run in plain JAX.
    unroll: bool = False  # the layers of the training step. Other passes are rare, and loop.
    microscaling: bool = False  # whether the device has GEMMs for MXFP8 and NVFP4
    peels_head: bool = True  # whether the head's first chunk of tokens runs before its loop
    notice: str | None = None  # why a GPU misses the tuned path, if the user did not choose that
    by_token: bool = False  # whether each token's input is rounded as if it were alone
    # These two differ between the passes of one run.
    probing: bool = True  # see `Recipe.quantize`; False once every scale is known to be set
    diagnosing: bool = False  # whether probes get diagnoses, in place of observations

    @classmethod
    def plain(cls, device: Any) -> Self:
        """Return the backend that runs everything on `device` in plain JAX."""
        return cls(Lowering.for_device(device))

    @classmethod
    def choose(cls, kernels: str, recipe: Recipe, device: Any) -> Self:
        """Return the backend for matmuls alone, as the setting `kernels` and the device allow."""
        if recipe.wraps_step:
            return cls.plain(device)
        blackwell = compute_capability(device) >= BLACKWELL
        chosen = Kernels.choose(kernels, device)
        return cls(Lowering.for_device(device), chosen, microscaling=blackwell)

    @classmethod
    def for_transformer(cls, config: Config, recipe: Recipe, device: Any, devices: int) -> Self:
        """Choose the kernels, attention's forms and the unrolling. Nothing is compiled."""
        model, kernels, unroll = config.model, config.kernels, config.unroll
        assert isinstance(model, ModelConfig)
        backend = cls.choose(kernels, recipe, device)
        if unroll is None:
            unroll = _unrolls(model, backend.kernels, device, devices)
        if recipe.wraps_step:
            return replace(backend, unroll=unroll)
        packed = bool(config.data.pack) or in_stripes(config)  # Each gives the queries a reach.
        how, notice = {"packed": packed, "sinks": model.attention_sinks}, None
        how["triton"] = kernels != "xla"
        sizes = sorted(model.head_sizes, reverse=True)
        serving = {n: forms_for(device, backend.kernels, n, recipe.dtype, **how) for n in sizes}
        dim = next(filter(serving.get, sizes), 0)
        if not backend.kernels.fused:
            notice = (
                f"the Pallas kernels are tuned for compute capabilities 9.0 and 10.0, so the "
                f"{device.device_kind} runs plain JAX in their place."
            )
            if not (dim and serving[dim][0] in TRITON.values()):  # which it would turn off
                notice += " kernels=xla hides this note."
        elif recipe.dtype != "float32" and serving[sizes[0]] in ((), (MASKED_CUDNN,)):
            notice = (
                f"no kernel of ours serves heads of size {sizes[0]} on the {device.device_kind}, "
                "so attention takes a slower form."
            )
        told = device.platform == "gpu" and kernels != "xla"
        backend = replace(backend, unroll=unroll, notice=notice if told else None)
        return replace(backend, forms=serving[dim], largest_head=dim) if dim else backend

    def for_small_dots(self) -> Self:
        """Return the backend for dots that are too small to gain from a CPU's bfloat16."""
        narrow = self.lowering is Lowering.CPU_NARROW
        return replace(self, lowering=Lowering.CPU) if narrow else self

    @property
    def form(self) -> Kernel | None:
        """The form of attention that runs. None is plain JAX."""
        return next((x for x in self.forms if x.name not in self.kernels.fallbacks), None)

    def attend(
        self, q: Queries, k: Keys, v: Keys, reach: Reach, window: int | None, sinks: Sinks = None
    ) -> Queries:
        """Causal attention in that form. A query sees at most `window` earlier tokens."""
        if context_axes():

            def local(q: Queries, k: Keys, v: Keys, reach: Reach, sinks: Sinks) -> Queries:
                return self.attend(q, k, v, reach, window, sinks)

            return split_attention(local, q, k, v, reach, sinks)
        if self.form and max(q.shape[-1], v.shape[-1]) <= self.largest_head:
            return self.kernels.run(self.form, q, k, v, sinks, reach, window=window)
        return blockwise_attention(q, k, v, self.lowering, reach, window, sinks)


def in_stripes(config: Config) -> bool:
    """Return whether the "context" axis has more devices than attention's heads can occupy."""
    model, mesh = config.model, config.mesh_shape
    if not (mesh and isinstance(model, ModelConfig)):
        return False
    by_head = config.rules.split("heads", model.axis_sizes["heads"], mesh.axes)
    return model.heads // math.prod(mesh.axes[name] for name in by_head) % mesh.context > 0


def _unrolls(model: ModelConfig, kernels: Kernels, device: Any, devices: int) -> bool:
    """Return whether unrolling the layers pays.

    A loop copies what the backward pass needs into stacks, and out again. Under full remat that is
    little. XLA fuses some of those copies into its own kernels, but none into ours. On one CPU
    device they cost a sixth of the step. A layer of experts has many kernels to compile, and saves
    little beside its own work.
    """
    if device.platform == "cpu":
        return devices == 1 and model.layers <= _UNROLLED_ON_A_CPU and model.remat == "none"
    saves_much = model.remat in ("none", "dots")
    pays = model.layers <= _UNROLLED_ON_GPUS and saves_much and not model.experts
    return kernels.fused and pays
