"""What the machine code of our kernels shows: instructions, registers, spills and structure."""

import importlib.metadata
import shutil
import subprocess
import tempfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax

from fp8train.costs.rates import BEST_OWN_RATE, OWN_RATE
from fp8train.errors import warn
from fp8train.kernels.kernel import Pace
from fp8train.tools.verify.binaries import binaries
from fp8train.tools.verify.hlo import Instruction
from fp8train.tools.verify.sass import Sass

_MATMUL, _WAIT = r"[HQ]GMMA", r"WARPGROUP\.DEPBAR"
_TENSOR_MATMUL, _COMMIT = r"UTC\w*MMA", "UTCBAR"  # Blackwell's


@dataclass(frozen=True)
class MachineCode:
    """The machine code of each kernel of ours that could be read, under the kernel's hash."""

    kernels: dict[bytes, Sass]
    complete: bool  # whether all could be read

    @classmethod
    def of(cls, compiled: jax.stages.Compiled, found: Iterable[Instruction]) -> "MachineCode":
        """Disassemble the kernels among `found`. One that cannot be read gets a notice."""
        hashes = {x.kernel_hash for x in found if x.is_ours}
        tool, images = _disassembler(), {}
        why = "there is no disassembler. Install one with: pip install nvidia-cuda-nvdisasm"
        if tool:
            images, why = binaries(compiled, hashes), f"it cannot be read under {jax.__version__}"
        with ThreadPoolExecutor() as threads:
            texts = threads.map(lambda image: _disassembled(str(tool), image), images.values())
        kernels = {own: Sass(text) for own, text in zip(images, texts, strict=True) if text}
        if missing := len(hashes) - len(kernels):
            warn(
                f"the machine code of {missing} of our kernels is left out, and so is the step's "
                f"time, which needs it: {why}."
            )
        return cls(kernels, not missing)

    def instructions(self, call: Instruction) -> float:
        """Return the instructions that one run of the kernel executes, in all of its threads."""
        pace = _pace(call)
        return pace.threads * self.kernels[call.kernel_hash].executed(pace.trips, pace.taken)

    def rate(self, call: Instruction) -> float:
        """Return the share of the library's rate that our GEMM or attention kernel is given.

        The higher one needs no spill, a warpgroup that only copies, and matmuls that do not each
        wait. A GEMM must also make tile after tile, and multicast, as DeepGEMM does. Attention must
        compute while a matmul is in flight, as FlashAttention-3 does. On Blackwell, yet another
        warpgroup must read the results out of tensor memory.
        """
        code = self.kernels[call.kernel_hash]
        matmul, wait, has_roles = _MATMUL, _WAIT, code.count("USETMAXREG") > 0
        if code.count(_TENSOR_MATMUL):
            matmul, wait = _TENSOR_MATMUL, _COMMIT
            has_roles = code.apart("UTMALDG", matmul, "LDTM")
        traits: list[Any] = [not code.spill_bytes, has_roles]
        traits.append(code.count(matmul) > 2 * code.count(wait))
        if call.is_own_gemm:
            traits += [code.depth(matmul) > 1, code.count(r"UTMALDG\S*MULTICAST")]
        else:
            traits.append(code.count(_WAIT + r"\S* gsb0, 0x1"))
        return BEST_OWN_RATE if all(traits) else OWN_RATE

    def report(self, found: Iterable[Instruction]) -> list[dict[str, Any]]:
        """List the kernels that could be read. Those that execute the most come first."""
        rows: dict[str, dict[str, Any]] = {}
        for call in (x for x in found if x.is_ours and x.kernel_hash in self.kernels):
            row = self._row(call)  # Calls from two lines have two hashes, and the same code.
            rows.setdefault(str(row), row | {"count": 0})["count"] += call.runs
        return sorted(rows.values(), key=lambda x: -x["count"] * x["threads"] * x["instructions"])

    def _row(self, call: Instruction) -> dict[str, Any]:
        code, pace, total = self.kernels[call.kernel_hash], _pace(call), self.instructions(call)
        return {
            "name": call.kernel,
            "shape": list(call.results[0].shape),
            "threads": pace.threads,
            "instructions": round(total / pace.threads),
            "code_instructions": len(code.code),
            "registers": code.registers,
            "spill_bytes": code.spill_bytes,
            **({"instructions_per_element": total / pace.elements} if pace.elements else {}),
            **({"rate": self.rate(call)} if call.is_matmul else {}),
        }


def _pace(call: Instruction) -> Pace:
    pace = Pace.of(call.scope)
    assert pace, f"the kernel {call.kernel} states no pace"
    return pace


def _disassembler() -> str | None:
    """Find NVIDIA's `nvdisasm`: the one that pip has installed, or one on the PATH."""
    for package in importlib.metadata.distributions(name="nvidia-cuda-nvdisasm"):
        return next(str(x.locate()) for x in package.files or () if x.name == "nvdisasm")
    return shutil.which("nvdisasm")


def _disassembled(tool: str, image: bytes) -> str:
    """Disassemble a binary. Return "" if the tool fails, as an old one does on a new card's."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(image)
        file.flush()
        done = subprocess.run([tool, "-ndf", file.name], capture_output=True, text=True)
    return "" if done.returncode else done.stdout
