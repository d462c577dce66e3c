"""Reports that a run meant for GPUs has only the CPU, and why. Needs no JAX."""

import ctypes
import importlib.metadata
import re
from collections.abc import Mapping
from pathlib import Path

from fp8train.errors import Failure, warn

REQUIRE = "FP8TRAIN_REQUIRE_GPU"
_SLURM_COUNTS = ("SLURM_GPUS", "SLURM_GPUS_PER_NODE", "SLURM_GPUS_PER_TASK", "SLURM_GPUS_ON_NODE")
_SLURM_INDICES = ("SLURM_JOB_GPUS", "SLURM_STEP_GPUS")
_OLDEST_DRIVER = 580  # for CUDA 13
_PLUGINS = ("jax-cuda13-plugin", "jax-cuda12-plugin")


def report_no_gpu(environment: Mapping[str, str]) -> None:
    """Warn that JAX found no GPU, if one was expected.

    It raises instead if a launcher asked for GPUs, and this installation could have used them.
    """
    counted = any(environment.get(name, "") not in ("", "0") for name in _SLURM_COUNTS)
    by_slurm = counted or any(map(environment.get, _SLURM_INDICES))
    asked = environment[REQUIRE] != "0" if environment.get(REQUIRE) else by_slurm
    installed = _has_cuda_extra()
    if asked and installed:
        raise Failure(
            f"this job asked for GPUs, and JAX finds none: {likely_cause(environment)}. "
            f"To train on the CPU all the same, set {REQUIRE}=0."
        )
    if asked:
        warn("this job asked for GPUs, but the cuda extra is not installed: using the CPU.")
    elif installed and REQUIRE not in environment and not environment.get("JAX_PLATFORMS"):
        warn(f"using the CPU: {likely_cause(environment)}.", once=True)


def likely_cause(environment: Mapping[str, str], root: Path = Path("/")) -> str:
    """Say why JAX has probably found no GPU."""
    platforms = environment.get("JAX_PLATFORMS")
    if platforms and not re.search("cuda|gpu", platforms):
        return f"JAX_PLATFORMS={platforms} leaves them out"
    if (visible := environment.get("CUDA_VISIBLE_DEVICES")) in ("", "-1"):
        return f"CUDA_VISIBLE_DEVICES={visible} hides them all"
    if not any((root / device).exists() for device in ("dev/nvidiactl", "dev/dxg")):
        return (
            "there is no /dev/nvidiactl, so this machine has no NVIDIA driver, or its container "
            "was given no GPU"
        )
    path = root / "proc/driver/nvidia/version"
    found = path.exists() and re.search(r"\s([0-9]{3,})\.[0-9]+", path.read_text())
    if found and (driver := int(found[1])) < _OLDEST_DRIVER:
        return f"the NVIDIA driver is version {driver}, and CUDA 13 needs {_OLDEST_DRIVER} or later"
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return (
            "the driver's libcuda.so.1 cannot be loaded. Add its folder to LD_LIBRARY_PATH; on "
            "GKE that is /usr/local/nvidia/lib64"
        )
    return "the driver loads, but CUDA did not start. See whether nvidia-smi lists a GPU"


def _has_cuda_extra() -> bool:
    return any(next(iter(importlib.metadata.distributions(name=name)), None) for name in _PLUGINS)
