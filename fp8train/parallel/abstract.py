"""Abstract GPUs. A program can be traced for them, with no CUDA installed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import AbstractMesh, AxisType

from fp8train.config.hardware import Hardware
from fp8train.config.mesh import Rules
from fp8train.parallel.compiler import Kind
from fp8train.parallel.layout import Layout


@dataclass(frozen=True)
class AbstractDevice:
    """A GPU that is not there, with the attributes that the step builder asks of a device."""

    device_kind: str
    compute_capability: str
    platform: str = "gpu"


class AbstractLayout(Layout):
    """A layout on a mesh of abstract GPUs, whose axes have the sizes `axes`."""

    def __init__(self, hardware: Hardware, axes: dict[str, int], rules: Rules) -> None:
        automatic = (AxisType.Auto,) * len(axes)
        mesh: Any = AbstractMesh(tuple(axes.values()), tuple(axes), automatic)
        super().__init__(mesh, rules)
        self.device = AbstractDevice(hardware.name, hardware.compute_capability)

    def jit(self, function: Callable[..., Any], kind: Kind | None = None, **options: Any) -> Any:
        return jax.jit(self.active()(function), **options)
