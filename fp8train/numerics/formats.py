"""The two FP8 formats, and FP4."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax.typing import DTypeLike


@dataclass(frozen=True)
class Format:
    """A narrow floating-point format."""

    dtype: DTypeLike
    largest: float
    mantissa_bits: int
    min_exponent: int  # of the smallest normal number

    @property
    def family(self) -> str:
        """The name of the formats of this width: "FP8" or "FP4"."""
        return f"FP{jnp.finfo(self.dtype).bits}"

    @property
    def smallest(self) -> float:
        """The smallest subnormal. Half of it, or less, rounds to zero."""
        return 2.0 ** (self.min_exponent - self.mantissa_bits)

    def __reduce__(self) -> Any:
        """Pickle those below by name, so that `is` holds in the process that checks a kernel."""
        names = (name for name, own in globals().items() if own is self)
        return next(names, (Format, tuple(vars(self).values())))


E4M3 = Format(jnp.float8_e4m3fn, largest=448.0, mantissa_bits=3, min_exponent=-6)
E5M2 = Format(jnp.float8_e5m2, largest=57344.0, mantissa_bits=2, min_exponent=-14)
E2M1 = Format(jnp.float4_e2m1fn, largest=6.0, mantissa_bits=1, min_exponent=0)

FP8_TYPES = {jnp.dtype(fmt.dtype).name: fmt for fmt in (E4M3, E5M2)}
