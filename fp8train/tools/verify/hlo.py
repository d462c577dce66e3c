"""Reads the instructions out of XLA's optimized HLO text."""

import codecs
import functools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from fp8train.kernels import flash, gemm_jobs, micro_dot, triton_flash
from fp8train.precision.experts.rounds import LATER_ROUNDS, RECOMPUTED

_COMPUTATION = re.compile(r"(ENTRY )?%(\S+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][a-z0-9-]*)\((.*?)\)(.*)")
_ARRAY = re.compile(r"\b([a-z][a-z0-9]*)\[([0-9,]*)\](\{[^}]*S\(5\))?")  # 5: host memory
_CALLEES = re.compile(r"\b(?:body|calls|to_apply|\w+_computations?)=(\{.*?\}|%[^\s,]+)")
_CONTROL = ("while", "call", "conditional", "async-start")
_FUSIONS = ("fusion", "fusion-start")  # The second runs on a stream of its own.
_FLASH = "__cudnn$fmha"
_COLLECTIVES = ("all-gather", "all-reduce", "reduce-scatter", "all-to-all", "collective-permute")


class ArrayType(NamedTuple):
    """The type of an instruction's operand or result."""

    dtype: str
    shape: tuple[int, ...]
    on_host: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        bits = re.search(r"[0-9]+", self.dtype)
        return self.size * (int(bits[0]) if bits else 8) // 8


@dataclass(frozen=True)
class Instruction:
    """One HLO instruction, with those that it fuses or calls."""

    opcode: str
    results: list[ArrayType]
    operands: list[ArrayType]
    attributes: str
    runs: int  # how often a step executes it: the product of the trip counts around it
    name: str
    arguments: list[str]  # the names of the instructions that give its operands
    launched: bool  # False inside a fusion, or in the function of a reduction
    fused: list["Instruction"]  # of a fusion: its parameters in order, then the rest, root last
    bodies: list[list["Instruction"]]  # of a loop, a call or a reduction, each in its schedule
    trips: int  # how often each of them runs, when it runs once

    @functools.cached_property
    def scope(self) -> str:
        """The path of JAX's named scopes and transformations that led here."""
        return _find(r'op_name="(.*?)"', self.attributes)

    @functools.cached_property
    def target(self) -> str:
        return _find(r'custom_call_target="(.*?)"', self.attributes)

    @property
    def is_matmul(self) -> bool:
        library = self.target.startswith(("__cublas$", micro_dot.TARGET))
        return self.opcode == "dot" or library or self.is_own_gemm or self.is_attention

    @property
    def is_ours(self) -> bool:
        """Whether it calls a Mosaic kernel."""
        return self.target.startswith("mosaic_gpu")

    @property
    def is_triton(self) -> bool:
        """Whether it calls a kernel of Pallas's Triton backend, whose machine code is not read."""
        return self.target == "__gpu$xla.gpu.triton"

    @property
    def is_own_gemm(self) -> bool:
        """Whether it is one of our GEMMs, which never widen their operands."""
        return self.is_ours and self.kernel in gemm_jobs.NAMES

    @property
    def is_attention(self) -> bool:
        return self._dots > 0

    @property
    def kernel_hash(self) -> bytes:
        """A Mosaic kernel's hash. MLIR writes a byte as it is, or as a backslash and 2 digits."""
        text = _find(r'kernel_hash = "(.*?)"', self.attributes).replace("\\\\", r"\5C")
        return codecs.escape_decode(text.replace("\\", r"\x"))[0]

    @property
    def kernel(self) -> str:
        """The name of a Pallas kernel's function, or else what XLA calls this kind of kernel."""
        if self.is_ours or self.is_triton:
            return self.scope.split("/")[-2]
        return self.target or re.sub(r"[._][0-9]+", "", self.name)

    @property
    def _dots(self) -> int:
        """How many matmuls an attention kernel makes with each tile of scores; else 0."""
        if self.target.startswith(_FLASH):
            return 5 if "Backward" in self.target else 2
        if self.is_triton:
            return triton_flash.MATMULS.get(self.kernel, 0)
        return flash.MATMULS.get(self.kernel, 0) if self.is_ours else 0

    @property
    def _keys(self) -> int:
        """The length of an attention kernel's keys. Its queries may be a stripe, or a block."""
        left, keys = self.operands[:2]
        alike = (x for x in self.operands if x.dtype == left.dtype) if self.is_ours else [keys]
        return max(x.shape[1] for x in alike)

    @property
    def flops(self) -> int:
        """A matmul's FLOPs on one device, over all its runs."""
        left, result = self.operands[0], self.results[0]
        if self._dots:  # As if causal, on batch x length x the rest. Skipped tiles are not known.
            halves = 2 if '"NO_MASK"' in self.attributes else 1  # cuDNN then skips no tile.
            return halves * self._dots * left.size * self._keys * self.runs
        if self.is_own_gemm:  # As if every tile had rows. It skips those that have none.
            return 2 * left.size * result.shape[-1] * self.runs
        # A dot and a call of cuBLAS each list the contracted axes. A block-scaled dot has the last.
        axes = _find(r'lhs_contracting_dim\w+(?:=\{|":\[)(.*?)[]}]', self.attributes)
        axes = "-1" if self.target == micro_dot.TARGET else axes
        contracted = math.prod(left.shape[int(axis)] for axis in re.findall(r"-?[0-9]+", axes))
        return 2 * contracted * result.size * self.runs

    @property
    def collective(self) -> str | None:
        name = self.opcode.removesuffix("-start")
        return name if name in _COLLECTIVES else None

    @property
    def payload(self) -> list[ArrayType]:
        """A collective's arrays at their full size: after a gather, or before a scatter."""
        if self.collective == "all-gather":
            return self.results[-len(self.operands) :]
        return self.operands


def instructions(text: str) -> Iterator[Instruction]:
    """Yield every instruction that the entry computation reaches."""
    return walk(entry_of(text))


def walk(body: list[Instruction]) -> Iterator[Instruction]:
    """Yield each of these instructions, and after it those that it fuses or calls."""
    for instruction in body:
        yield instruction
        for inner in (instruction.fused, *instruction.bodies):
            yield from walk(inner)


def entry_of(text: str) -> list[Instruction]:
    """Parse the entry computation's instructions, in the order of the schedule."""
    entry, current = "", []
    bodies: dict[str, list[re.Match[str]]] = {}
    for line in text.splitlines():
        if header := _COMPUTATION.match(line):
            current = bodies[header[2]] = []
            entry = header[2] if header[1] else entry
        elif match := _INSTRUCTION.match(line.partition(', module = "')[0]):  # A kernel is long.
            current.append(match)

    def read(name: str, runs: int, launched: bool, recomputed: bool) -> Iterator[Instruction]:
        # XLA gives equal loop bodies one set of scopes, so the loop says whether it is recomputed.
        body = sorted(bodies.get(name, []), key=_parameters_first)
        types = {match[1]: _arrays(match[2]) for match in body}
        for match in body:
            own, _, opcode, text, attributes = match.groups()
            attributes = attributes.replace(
                'op_name="', 'op_name="' + f"{RECOMPUTED}/" * recomputed
            )
            arguments = re.findall(r"%([^\s,]+)", text)
            trips = int(_find(r'"known_trip_count":\{"n":"([0-9]+)"', attributes) or 1)
            if opcode == "while" and LATER_ROUNDS in attributes:  # Even routing needs none.
                trips = 0
            callees = re.findall(r"%([^\s,}]+)", " ".join(_CALLEES.findall(attributes)))
            fused = list(read(callees[0], runs, False, False)) if opcode in _FUSIONS else []
            how = (runs * trips, launched and opcode in _CONTROL, RECOMPUTED in attributes)
            called = [] if fused else [list(read(callee, *how)) for callee in callees]
            operands = [x for used in arguments for x in types[used]]
            fields = (opcode, types[own], operands, attributes, runs, own, arguments, launched)
            yield Instruction(*fields, fused, called, trips)

    return list(read(entry, 1, True, False))


def _parameters_first(match: re.Match[str]) -> float:
    return int(match[4]) if match[3] == "parameter" else math.inf


def _arrays(text: str) -> list[ArrayType]:
    return [
        ArrayType(dtype, tuple(int(n) for n in dims.split(",") if n), bool(host))
        for dtype, dims, host in _ARRAY.findall(text)
    ]


def _find(pattern: str, text: str) -> str:
    match = re.search(pattern, text)
    return match[1] if match else ""
