"""The config's `hardware` section: one kind of GPU."""

import re
from dataclasses import dataclass
from typing import Annotated

from fp8train.config.parse import Count, NonNegative, Positive, Range
from fp8train.errors import UsageError

Factor = Annotated[float, Range(lambda x: 0 < x <= 1, "above 0, and at most 1")]


@dataclass(frozen=True)
class Efficiency:
    """The share of each peak that long kernels sustain."""

    bf16: Factor  # matmuls in any type but FP8
    fp8: Factor
    attention: Factor  # of the bf16 peak
    memory: Factor
    link: Factor
    network: Factor


@dataclass(frozen=True)
class Hardware:
    """Describes a GPU: first what XLA needs to compile for it, then what only `plan` needs."""

    name: str
    compute_capability: str
    memory_bytes: Positive
    memory_bytes_per_second: Positive
    l2_cache_bytes: Count
    cores: Count
    fpus_per_core: Count
    clock_ghz: Positive
    threads_per_core: Count
    shared_memory_per_core_bytes: Count
    bf16_tflops: Positive | None = None  # the dense peak
    fp8_tflops: Positive | None = None
    gpus_per_node: Count | None = None
    link_bytes_per_second: Positive | None = None  # within a node: from one GPU, one way
    link_hop_seconds: NonNegative | None = None
    network_bytes_per_second: Positive | None = None  # between nodes: likewise
    network_hop_seconds: NonNegative | None = None
    efficiency: Efficiency | None = None
    host_bytes_per_second: Positive | None = None  # to or from host memory

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[0-9]+\.[0-9]", self.compute_capability):
            raise UsageError(
                f"hardware.compute_capability={self.compute_capability} is not MAJOR.MINOR. "
                'Write it like "9.0".'
            )

    @property
    def has_fp8_units(self) -> bool:
        return tuple(map(int, self.compute_capability.split("."))) >= (8, 9)

    def describes(self, device_kind: str) -> bool:
        """Whether a device is this card. Its kind may have more words, but an L40S is no L4."""
        return bool(re.match(rf"{re.escape(self.name)}(?![A-Za-z0-9])", device_kind))

    def peak_of(self, device_kind: str, count: int) -> float | None:
        """The bf16 FLOP/s of `count` such devices, if they are this card."""
        known = self.describes(device_kind) and self.bf16_tflops
        return count * known * 1e12 if known else None

    def check_plannable(self, *, offload: bool = False) -> None:
        """Refuse a card whose file lacks a figure that a prediction of speed needs."""
        used = {"fp8_tflops": self.has_fp8_units, "host_bytes_per_second": offload}
        needed = [key for key in vars(self) if used.get(key, True)]
        if missing := [f"hardware.{key}" for key in needed if getattr(self, key) is None]:
            raise UsageError(
                f"the file of {self.name} gives no {', '.join(missing)}, which a prediction needs. "
                "Add what is missing, as in configs/hardware/h100.yaml."
            )
