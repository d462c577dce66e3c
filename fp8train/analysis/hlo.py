"""Reads the matmuls and collectives out of XLA's optimized HLO text."""

import collections
import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

_COMPUTATION = re.compile(r"(ENTRY )?%(\S+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][a-z0-9-]*)\((.*?)\)(.*)")
_ARRAY = re.compile(r"\b([a-z][a-z0-9]*)\[([0-9,]*)\]")
_CALLEES = re.compile(r"\b(body|calls|to_apply|\w+_computations?)=(\{.*?\}|%[^\s,]+)")
_FLASH = "__cudnn$fmha"
_MX = "__cudnn$blockScaledDot"
_COLLECTIVES = ("all-gather", "all-reduce", "reduce-scatter", "all-to-all", "collective-permute")


class ArrayType(NamedTuple):
    dtype: str
    shape: tuple[int, ...]

    @property
    def bytes(self) -> int:
        bits = re.search(r"[0-9]+", self.dtype)
        return math.prod(self.shape) * (int(bits[0]) if bits else 8) // 8


@dataclass(frozen=True)
class Instruction:
    opcode: str
    results: list[ArrayType]
    operands: list[ArrayType]
    attributes: str
    runs: int  # how often a step executes it: the product of the trip counts around it
    depth: int  # 0 in the entry computation, and more inside a loop or a fusion

    @property
    def scope(self) -> str:
        """The path of JAX's named scopes and transformations that led here."""
        return _find(r'op_name="(.*?)"', self.attributes)

    @property
    def target(self) -> str:
        return _find(r'custom_call_target="(.*?)"', self.attributes)

    @property
    def is_matmul(self) -> bool:
        return self.opcode == "dot" or self.target.startswith(("__cublas$", _FLASH, _MX))

    @property
    def flops(self) -> int:
        """Of a matmul: on one device, over all its runs."""
        if self.target.startswith(_FLASH):  # Causal, on batch x length x heads x size.
            queries = self.operands[0].shape
            dots = 5 if "Backward" in self.target else 2
            return dots * math.prod(queries) * queries[1] * self.runs
        if self.target == _MX:
            axes = ["-1"]
        elif self.opcode == "dot":
            axes = _find(r"lhs_contracting_dims=\{(.*?)\}", self.attributes).split(",")
        else:
            axes = json.loads(_find(r'"lhs_contracting_dimensions":(\[.*?\])', self.attributes))
        contracted = math.prod(self.operands[0].shape[int(axis)] for axis in axes if axis != "")
        return 2 * contracted * math.prod(self.results[0].shape) * self.runs

    @property
    def collective(self) -> str | None:
        name = self.opcode.removesuffix("-start")
        return name if name in _COLLECTIVES else None

    @property
    def payload(self) -> list[ArrayType]:
        """Of a collective: its arrays at their full size, after a gather or before a scatter."""
        if self.collective == "all-gather":
            return self.results[-len(self.operands) :]
        return self.operands


def instructions(text: str) -> Iterator[Instruction]:
    """Every instruction that the entry computation reaches."""
    entry, current = "", []
    bodies: dict[str, list[re.Match[str]]] = {}
    for line in text.splitlines():
        if header := _COMPUTATION.match(line):
            current = bodies[header[2]] = []
            entry = header[2] if header[1] else entry
        elif match := _INSTRUCTION.match(line):
            current.append(match)

    pending = collections.deque([(entry, 1, 0)])
    while pending:
        name, runs, depth = pending.popleft()
        body = bodies.get(name, [])
        types = {match[1]: _arrays(match[2]) for match in body}
        for match in body:
            own, _, opcode, arguments, attributes = match.groups()
            operands = [x for used in re.findall(r"%([^\s,]+)", arguments) for x in types[used]]
            yield Instruction(opcode, types[own], operands, attributes, runs, depth)
            trips = int(_find(r'"known_trip_count":\{"n":"([0-9]+)"', attributes) or 1)
            for _, callees in _CALLEES.findall(attributes):
                pending.extend(
                    (c, runs * trips, depth + 1) for c in re.findall(r"%([^\s,}]+)", callees)
                )


def _arrays(text: str) -> list[ArrayType]:
    found = _ARRAY.findall(text)
    return [ArrayType(dtype, tuple(int(n) for n in dims.split(",") if n)) for dtype, dims in found]


def _find(pattern: str, text: str) -> str:
    match = re.search(pattern, text)
    return match[1] if match else ""
