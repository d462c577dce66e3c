"""The memory that XLA assigns to a compiled program."""

from typing import Any

import jax


def peak_bytes(compiled: jax.stages.Compiled) -> int:
    """Return one device's memory: arguments, results that do not reuse them, and temporaries."""
    memory: Any = compiled.memory_analysis()
    results = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return memory.argument_size_in_bytes + results + memory.temp_size_in_bytes
