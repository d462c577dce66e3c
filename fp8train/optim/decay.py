"""Which weights decay."""

from collections.abc import Mapping
from typing import Any


def decay_mask(weights: Mapping[str, Any]) -> dict[str, bool]:
    """Optax's `mask` for weight decay: True for all but biases and the norms' gains.

    >>> decay_mask({"embedding": 0, "final_norm.weight": 0})
    {'embedding': True, 'final_norm.weight': False}
    """
    return {name: not name.endswith(("norm.weight", ".bias")) for name in weights}
