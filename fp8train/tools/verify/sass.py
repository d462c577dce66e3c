"""Reads a kernel's machine code, as NVIDIA's disassembler prints it."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import networkx as nx

_LINE = re.compile(r"(\.L_x_\d+):|^\s+/\*[0-9a-f]{4,}\*/\s+(@\S+ +)?(.*?) *;", re.MULTILINE)
_REGISTERS = re.compile(r"EIATTR_REGCOUNT.*?\.word\s+0x(\w+)", re.DOTALL)
_BITS = re.compile(r"\.[US]?(8|16|64|128)\b")
_LONG = 48  # instructions. A shorter branch is counted as if it were always entered.


@dataclass(eq=False)
class _Block:
    """Instructions that always run together."""

    code: list[str] = field(default_factory=list)


class Sass:
    """One kernel's instructions, with the loops and branches in which they lie."""

    def __init__(self, text: str) -> None:
        first, self._flow = _control_flow(text.partition("\n.text.")[2])
        # A block's dominators lie on every way to it.
        tree = nx.DiGraph([(first, first), *nx.immediate_dominators(self._flow, first).items()])
        self._dominators = {x: {x, *nx.descendants(tree, x)} for x in self._flow}
        self._loops = self._find_loops()
        self.code = [line for block in self._flow for line in block.code]
        self.registers = int(_REGISTERS.findall(text)[0], 16)

    @property
    def spill_bytes(self) -> int:
        """The bytes that a thread's code stores to local memory, as `ptxas` counts its spills."""
        stores = (line.split()[0] for line in self.code if line.startswith("STL"))
        return sum(int(bits[1]) // 8 if (bits := _BITS.search(x)) else 4 for x in stores)

    def count(self, pattern: str) -> int:
        """Count the instructions that start with this regular expression."""
        return sum(bool(re.match(pattern, line)) for line in self.code)

    def depth(self, pattern: str) -> int:
        """Count the loops around the deepest instruction that starts with this expression."""
        return max((len(self._around(block)) for block in self._having(pattern)), default=0)

    def apart(self, *patterns: str) -> bool:
        """Return whether each of these instructions lies in a loop, and no loop holds two."""
        loops = [
            {x for block in self._having(own) for x in self._around(block)} for own in patterns
        ]
        return all(loops) and len(set().union(*loops)) == sum(map(len, loops))

    def executed(self, trips: Sequence[float], taken: float) -> float:
        """Count the instructions that a thread runs, given the `trips` and `taken` of a `Pace`.

        Two threads that compute share the cost of each one that fetches. It errs high, since
        every short branch is charged.
        """
        total, fetching = 0.0, self._having(r"USETMAXREG\.DEALLOC")
        trips = trips[max(len(trips) - self.depth(""), 0) :]  # A loop of one trip may be gone.
        for block in self._flow:
            around = self._around(block)
            optional = len(around) == len(trips) and self._is_optional(block, around)
            runs = math.prod(trips[: len(around)]) * (taken if optional else 1)
            total += len(block.code) * runs / (1 + bool(self._dominators[block] & fetching))
        return total

    def _having(self, pattern: str) -> set[_Block]:
        return {x for x in self._flow if any(re.match(pattern, line) for line in x.code)}

    def _is_optional(self, block: _Block, around: list[_Block]) -> bool:
        """Whether it is a long block that a trip of its innermost loop can pass by."""
        ends = [x for x in self._flow if not self._flow[x]]
        if around:
            header = min(around, key=lambda x: len(self._loops[x]))
            ends = [x for x in self._loops[header] if header in self._flow[x]]
        return len(block.code) >= _LONG and not any(block in self._dominators[x] for x in ends)

    def _around(self, block: _Block) -> list[_Block]:
        """Return the first block of each loop that holds this one."""
        return [header for header, body in self._loops.items() if block in body]

    def _find_loops(self) -> dict[_Block, set[_Block]]:
        """Return each loop's blocks, under its first. Waiting for a barrier is no loop."""
        loops: dict[_Block, set[_Block]] = {}
        for last, header in self._flow.edges:
            waits = header is last and any("TRYWAIT" in line for line in last.code[-4:])
            if header in self._dominators[last] and not waits:
                inside = nx.restricted_view(self._flow, [], list(self._flow.in_edges(header)))
                loops.setdefault(header, set()).update([last], nx.ancestors(inside, last))
        return loops


def _control_flow(text: str) -> tuple[_Block, nx.DiGraph]:
    """Cut the code at each label and jump. Return the first block, and the graph of its flow."""
    first = current = _Block()
    flow, labelled = nx.DiGraph({first: []}), defaultdict[str, _Block](_Block)
    targeted = set(re.findall(r"BRA.*`\((\.L_x_\d+)", text))  # Other labels are for a debugger.
    for label, guard, line in _LINE.findall(text):
        if label in targeted:
            flow.add_edge(current, current := labelled[label])
        current.code += [line] * (line not in ("", "NOP"))
        # BRA.DIV leads to code for a warp that has diverged, which ours never do.
        if re.match(r"(BRA(?!\.DIV)|EXIT|RET)", line):
            before, current = current, _Block()
            targets = re.findall(r"\.L_x_\d+", line) * line.startswith("BRA")
            flow.add_edges_from((before, labelled[target]) for target in targets)
            if guard or re.search(r"P\d,", line):  # The jump has a condition.
                flow.add_edge(before, current)
    flow.remove_nodes_from(flow.nodes - nx.descendants(flow, first) - {first})
    return first, flow
