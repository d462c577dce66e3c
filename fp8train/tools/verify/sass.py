"""Reads a kernel's machine code, as NVIDIA's disassembler prints it."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

_LINE = re.compile(r"(\.L_x_\d+):|^\s+/\*[0-9a-f]{4,}\*/\s+(@\S+ +)?(.*?) *;", re.MULTILINE)
_REGISTERS = re.compile(r"EIATTR_REGCOUNT.*?\.word\s+0x(\w+)", re.DOTALL)
_BITS = re.compile(r"\.[US]?(8|16|64|128)\b")
_LONG = 48  # instructions. A shorter branch is counted as if it were always entered.


@dataclass(eq=False)
class _Block:
    """Instructions that always run together."""

    code: list[str] = field(default_factory=list)
    following: list["_Block"] = field(default_factory=list)


class Sass:
    """One kernel's instructions, with the loops and branches in which they lie."""

    def __init__(self, text: str) -> None:
        self._blocks = _reachable(_blocks(text.partition("\n.text.")[2]))
        self._dominators = _dominators(self._blocks)
        self._loops = self._find_loops()
        self.code = [line for block in self._blocks for line in block.code]
        self.registers = int(_REGISTERS.findall(text)[0], 16)

    @property
    def spill_bytes(self) -> int:
        """The bytes that a thread's code stores to local memory, as `ptxas` counts its spills."""
        stores = (line.split()[0] for line in self.code if line.startswith("STL"))
        return sum(int(bits[1]) // 8 if (bits := _BITS.search(x)) else 4 for x in stores)

    def count(self, pattern: str) -> int:
        """How many instructions start with this regular expression."""
        return sum(bool(re.match(pattern, line)) for line in self.code)

    def depth(self, pattern: str) -> int:
        """In how many loops the deepest such instruction lies."""
        return max((len(self._around(block)) for block in self._having(pattern)), default=0)

    def executed(self, trips: Sequence[float], taken: float) -> float:
        """The instructions that a thread runs, given the `trips` and `taken` of a `Pace`.

        Two threads that compute share the cost of each one that fetches. It errs high, since
        every short branch is charged.
        """
        total, fetching = 0.0, self._having(r"USETMAXREG\.DEALLOC")
        trips = trips[max(len(trips) - self.depth(""), 0) :]  # A loop of one trip may be gone.
        for block in self._blocks:
            around = self._around(block)
            optional = len(around) == len(trips) and self._is_optional(block, around)
            runs = math.prod(trips[: len(around)]) * (taken if optional else 1)
            total += len(block.code) * runs / (1 + bool(self._dominators[block] & fetching))
        return total

    def _having(self, pattern: str) -> set[_Block]:
        return {x for x in self._blocks if any(re.match(pattern, line) for line in x.code)}

    def _is_optional(self, block: _Block, around: list[_Block]) -> bool:
        """Whether it is a long block that a trip of its innermost loop can pass by."""
        ends = [x for x in self._blocks if not x.following]
        if around:
            header = min(around, key=lambda x: len(self._loops[x]))
            ends = [x for x in self._loops[header] if header in x.following]
        return len(block.code) >= _LONG and not any(block in self._dominators[x] for x in ends)

    def _around(self, block: _Block) -> list[_Block]:
        """The first block of each loop that holds this one."""
        return [header for header, body in self._loops.items() if block in body]

    def _find_loops(self) -> dict[_Block, set[_Block]]:
        """Each loop's blocks, under its first. Waiting for a barrier is no loop."""
        loops: dict[_Block, set[_Block]] = {}
        for last in self._blocks:
            for header in self._dominators[last].intersection(last.following):
                if header is last and any("TRYWAIT" in line for line in last.code[-4:]):
                    continue
                body, pending = loops.setdefault(header, {header}), [last]
                while pending:
                    if (block := pending.pop()) not in body:
                        body.add(block)
                        pending += [x for x in self._blocks if block in x.following]
        return loops


def _blocks(text: str) -> _Block:
    """Cut the code at each label and jump, and return the first block."""
    first = current = _Block()
    labelled: dict[str, _Block] = {}
    targeted = set(re.findall(r"BRA.*`\((\.L_x_\d+)", text))  # Other labels are for a debugger.
    for label, guard, line in _LINE.findall(text):
        if label in targeted:
            current.following.append(current := labelled.setdefault(label, _Block()))
        current.code += [line] * (line not in ("", "NOP"))
        # BRA.DIV leads to code for a warp that has diverged, which ours never do.
        if re.match(r"(BRA(?!\.DIV)|EXIT|RET)", line):
            targets = re.findall(r"\.L_x_\d+", line) * line.startswith("BRA")
            before, current = current, _Block()
            before.following += [labelled.setdefault(x, _Block()) for x in targets]
            before.following += [current] * bool(guard or re.search(r"P\d,", line))
    return first


def _reachable(first: _Block) -> list[_Block]:
    found = [first]
    for block in found:
        found += [x for x in dict.fromkeys(block.following) if x not in found]
    return found


def _dominators(blocks: list[_Block]) -> dict[_Block, set[_Block]]:
    """For each block, those that lie on every way to it."""
    before = {block: [x for x in blocks if block in x.following] for block in blocks}
    found = {block: set(blocks) for block in blocks} | {blocks[0]: {blocks[0]}}
    while True:
        size = sum(map(len, found.values()))
        for block in blocks[1:]:
            found[block] = {block} | set.intersection(*(found[x] for x in before[block]))
        if size == sum(map(len, found.values())):
            return found
