"""The config's `hardware` section: one kind of GPU."""

import re
from dataclasses import dataclass

from fp8train.config.parse import Count, Positive
from fp8train.errors import UsageError


@dataclass(frozen=True)
class Hardware:
    """What XLA needs to know of a GPU to compile for it."""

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

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[0-9]+\.[0-9]", self.compute_capability):
            raise UsageError(
                f"hardware.compute_capability={self.compute_capability} is not MAJOR.MINOR. "
                'Write it like "9.0".'
            )
