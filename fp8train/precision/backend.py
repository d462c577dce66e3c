"""How a target runs a config: its kernels, its form of attention, and whether layers unroll."""

from dataclasses import dataclass
from typing import Any

from fp8train.config.schema import Config, MLPConfig
from fp8train.errors import UsageError
from fp8train.kernels.attention_forms import MASKED_CUDNN, forms_for
from fp8train.kernels.choice import Kernels
from fp8train.kernels.kernel import Kernel
from fp8train.kernels.lowering import Lowering
from fp8train.precision.recipe import Recipe

# Unrolled, compile time grows with the depth. These are the most layers for which that pays.
_UNROLLED_ON_GPUS, _UNROLLED_ON_A_CPU = 48, 6


@dataclass(frozen=True)
class Backend:
    lowering: Lowering
    kernels: Kernels
    forms: tuple[Kernel, ...]  # of attention, the best first
    unroll: bool
    microscaling: bool = False  # whether the device has MXFP8 GEMMs

    @classmethod
    def choose(cls, config: Config, recipe: Recipe, device: Any, devices: int) -> "Backend":
        """What the settings and the kind of device allow. Nothing is compiled or checked yet."""
        lowering, model = Lowering.for_device(device), config.model
        if isinstance(model, MLPConfig) or not recipe.allows_kernels:
            if config.kernels == "pallas":
                raise UsageError(
                    "kernels=pallas serves neither scalify nor model=mlp. Use kernels=xla."
                )
            kernels, forms = Kernels.XLA, tuple[Kernel, ...]()
        else:
            assert model.head_dim
            kernels, packed = Kernels.choose(config.kernels, device), bool(config.data.pack)
            forms = forms_for(device, kernels, model.head_dim, recipe.dtype, packed=packed)
        return cls(lowering, kernels, forms, _unrolls(config, kernels, device, devices))

    @property
    def form(self) -> Kernel | None:
        """The form of attention that runs. None is plain JAX."""
        return next((x for x in self.forms if x.name not in self.kernels.fallbacks), None)

    def notice(self, config: Config, recipe: Recipe, device: Any) -> str | None:
        """Why a GPU does not get the tuned path, if that is not the user's own choice."""
        model = config.model
        if device.platform != "gpu" or config.kernels == "xla" or not recipe.allows_kernels:
            return None
        if isinstance(model, MLPConfig):
            return None
        if not self.kernels.fused:
            return (
                f"the Pallas kernels are tuned for compute capability 9.0, so the "
                f"{device.device_kind} runs plain JAX in their place. kernels=xla hides this note."
            )
        if recipe.dtype != "float32" and self.forms in ((), (MASKED_CUDNN,)):
            return (
                f"no kernel of ours serves heads of size {model.head_dim} on the "
                f"{device.device_kind}, so attention takes a slower form."
            )
        return None

    @property
    def settings(self) -> dict[str, Any]:
        """The attributes that it gives a model's modules."""
        return {key: getattr(self, key) for key in ("lowering", "kernels", "form", "microscaling")}


def _unrolls(config: Config, kernels: Kernels, device: Any, devices: int) -> bool:
    """A loop copies what the backward pass needs into stacks, and out again.

    Under full remat that is little. XLA fuses some of those copies into its own kernels, but none
    into ours. On one CPU device they cost a sixth of the step.
    """
    model = config.model
    if isinstance(model, MLPConfig) or config.unroll is not None:
        return bool(config.unroll)
    if device.platform == "cpu":
        return devices == 1 and model.layers <= _UNROLLED_ON_A_CPU and model.remat == "none"
    return kernels.fused and model.layers <= _UNROLLED_ON_GPUS and model.remat != "full"
