"""The bytes that a compiled program's GPU kernels read and write.

A kernel is charged its operands and its results, each once. An array that it only slices, or
updates in place, counts for that part alone. Collectives are not counted.
"""

import collections
from collections.abc import Iterable

from fp8train.tools.verify.hlo import ArrayType, Instruction

# These name buffers, or run other instructions, and move nothing themselves.
_FREE = frozenset(
    """parameter constant tuple get-tuple-element bitcast opt-barrier after-all add-dependency
    partition-id replica-id while call conditional""".split()  # noqa: SIM905
)
_SLICES = ("slice", "dynamic-slice", "gather")
_UPDATES = {"dynamic-update-slice": 1, "scatter": 2}  # Which operand holds the new values.


def moved_bytes(kernel: Instruction) -> int:
    """Return the bytes that a kernel reads and writes over all its runs in a step.

    It is 0 for an instruction that is no kernel, and for a fusion that only points a library's GEMM
    at a slice.
    """
    waits = kernel.opcode.endswith("-done") or kernel.opcode == "async-start"
    idle = kernel.opcode in _FREE or waits or kernel.target == "AllocateBuffer"
    if idle or kernel.collective or not kernel.launched:
        return 0
    if any(x.target and x.is_matmul for x in kernel.fused):
        return 0
    if kernel.fused:
        return kernel.runs * _fusion_bytes(kernel.fused)
    if kernel.opcode == "copy-start":
        return kernel.runs * 2 * _size(kernel.operands)
    if kernel.opcode in _SLICES or kernel.opcode in _UPDATES:
        return kernel.runs * (_read(kernel, 0) + _size(kernel.operands[1:]) + _written(kernel))
    return kernel.runs * _size([*kernel.operands, *kernel.results])


def host_bytes(kernel: Instruction) -> int:
    """Return the bytes that one run of a kernel reads from host memory, or writes to it."""
    results = kernel.results[:1] if kernel.opcode == "copy-start" else kernel.results
    return _size(x for x in (*kernel.operands, *results) if x.on_host)


def _fusion_bytes(body: list[Instruction]) -> int:
    """Return the bytes that one run of a fusion reads and writes."""
    by_name, users = {x.name: x for x in body}, collections.defaultdict(list)
    for user in body:
        for place, name in enumerate(user.arguments):
            users[name].append((user, place))

    def read(array: Instruction) -> int:
        parts = (read(x) if x.opcode == "bitcast" else _read(x, at) for x, at in users[array.name])
        whole = _size(array.results)
        return whole if array is body[-1] else min(sum(parts), whole)

    def written(result: Instruction) -> int:
        if result.opcode in ("tuple", "bitcast"):
            return sum(written(by_name[name]) for name in result.arguments)
        return _written(result)

    return sum(read(x) for x in body if x.opcode == "parameter") + written(body[-1])


def _read(user: Instruction, place: int) -> int:
    """Return the bytes that an instruction reads of its operand at `place`."""
    if place == 0 and user.opcode in _SLICES:
        return _size(user.results)
    if place == 0 and user.opcode in _UPDATES:
        return _written(user) if user.opcode == "scatter" else 0
    return user.operands[place].bytes


def _written(x: Instruction) -> int:
    return x.operands[_UPDATES[x.opcode]].bytes if x.opcode in _UPDATES else _size(x.results)


def _size(arrays: Iterable[ArrayType]) -> int:
    return sum(array.bytes for array in arrays)
