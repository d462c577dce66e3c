"""The share of a card's memory that a run may fill: the same for `train`, `plan` and `verify`."""

import math
import os

from fp8train.config.hardware import Hardware
from fp8train.errors import UsageError

SHARE = 0.9
"""The default share. The CUDA context and NCCL's buffers lie in the rest."""

_NAMES = ("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION")  # JAX reads either.
_PINNED_LIMIT = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"


def users_share() -> dict[str, str]:
    """The environment variable by which the user has set a share, if any, with its value."""
    given = {name: os.environ[name] for name in _NAMES if os.environ.get(name)}
    if len(given) > 1:
        raise UsageError(f"{' and '.join(given)} are both set, which JAX refuses. Unset one.")
    return given


def memory_share() -> float:
    for name, text in users_share().items():
        try:
            share = float(text)
        except ValueError:
            share = math.nan
        if not 0 < share < math.inf:  # Above 1 is for unified memory.
            raise UsageError(f"{name}={text} is no share of a card. Write it like {SHARE}.")
        return share
    return SHARE


def usable_bytes(card: Hardware) -> int:
    return int(memory_share() * card.memory_bytes)


def reserve_memory() -> None:
    """Set JAX's limits on device and pinned host memory. Call it before the backend starts."""
    share = memory_share()
    if not users_share():
        os.environ[_NAMES[0]] = str(share)
    # A save stages the whole state in pinned host memory.
    os.environ.setdefault(_PINNED_LIMIT, str(host_memory_bytes() // 2**30))


def host_memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
