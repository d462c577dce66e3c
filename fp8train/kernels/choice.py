"""Dispatches each call of a kernel to its fast path or to its reference."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import jax

from fp8train.config.parse import convert
from fp8train.config.schema import KernelChoice
from fp8train.errors import UsageError
from fp8train.kernels.kernel import Kernel
from fp8train.parallel.devices import compute_capability
from fp8train.parallel.layout import Axes
from fp8train.parallel.manual import shard_shape

HOPPER, BLACKWELL = TUNED = (9, 0), (10, 0)
"""The compute capabilities for which the kernels are tuned: the H100 and H200, and the B200."""


class Call(NamedTuple):
    """One call of a kernel, as noted during a trace."""

    kernel: Kernel
    shapes: tuple[Any, ...]  # a `ShapeDtypeStruct` of each array on one device, or None
    options: tuple[tuple[str, Any], ...]


@dataclass(frozen=True)
class Kernels:
    """Decides whether each kernel runs its fast path or its reference. All calls go through it."""

    fused: bool  # whether the step is built around the Pallas kernels
    interpret: bool = False  # the same kernels in Pallas's interpreter: right, and very slow
    on_gpu: bool = False
    tensor_memory: bool = False  # whether the GEMMs are Blackwell's, and not Hopper's
    fallbacks: frozenset[str] = frozenset()  # the names of the kernels whose references run instead
    note: Callable[[Call], object] | None = None  # if set, it gets each call, and references run

    XLA: ClassVar["Kernels"]
    PALLAS: ClassVar["Kernels"]
    INTERPRETED: ClassVar["Kernels"]

    @classmethod
    def choose(cls, setting: str, device: Any, key: str = "kernels") -> "Kernels":
        """Resolve "auto", "xla" or "pallas" for a device. An error names the setting as `key`."""
        convert(KernelChoice, setting, key)
        if setting == "xla" or (setting == "auto" and compute_capability(device) not in TUNED):
            return cls.XLA
        if device.platform == "cpu":
            return cls.INTERPRETED
        if compute_capability(device) < HOPPER:
            raise UsageError(
                f"{key}=pallas cannot run on {device.device_kind}: Mosaic GPU needs an NVIDIA GPU "
                f"of compute capability 9.0 or later, such as the H100. Use {key}=auto."
            )
        return replace(cls.PALLAS, tensor_memory=compute_capability(device)[0] == BLACKWELL[0])

    def __str__(self) -> str:
        return "Pallas" + ", interpreted" * (not self.on_gpu) if self.fused else "XLA"

    def has(self, *kernels: Kernel) -> bool:
        """Return whether all of these kernels run their fast paths."""
        return self.fused and not any(kernel.name in self.fallbacks for kernel in kernels)

    def run(self, kernel: Kernel, *arrays: jax.Array | None, **options: Any) -> Any:
        if kernel.name in self.fallbacks:
            return kernel.reference(*arrays, **options)
        if self.note is None:
            return _fast(kernel, interpret=self.interpret, **options)(*arrays)
        shapes = tuple(map(_shard, arrays, kernel.axes or [None] * len(arrays)))
        self.note(Call(kernel, shapes, tuple(options.items())))
        return kernel.reference(*arrays, **options)


def _shard(x: jax.Array | None, axes: Axes | None) -> jax.ShapeDtypeStruct | None:
    if x is None:
        return None
    return jax.ShapeDtypeStruct(shard_shape(x.shape, axes) if axes else x.shape, x.dtype)


@functools.cache
def _fast(kernel: Kernel, **options: Any) -> Callable[..., Any]:
    """Jit a fast path, so that all calls of one shape share a trace and a compiled kernel."""
    function = functools.partial(kernel.fast, **options)
    return jax.jit(function) if kernel.local else function


Kernels.XLA = Kernels(fused=False)
Kernels.PALLAS = Kernels(fused=True, on_gpu=True)
Kernels.INTERPRETED = Kernels(fused=True, interpret=True)
