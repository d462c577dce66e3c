"""How long one operation takes on a card, and one collective on its links."""

import functools
import math
from collections.abc import Mapping

import numpy as np

from fp8train.config.hardware import Hardware
from fp8train.costs.graph import Work
from fp8train.costs.placement import Transfer

LAUNCH_SECONDS = 2e-6
"""The time to launch a kernel that does nothing."""

OWN_RATE, BEST_OWN_RATE = 0.6, 0.8
"""The rate of our GEMMs over cuBLASLt's, and of our attention over cuDNN's.

The second is for a kernel that spills nothing, and is built like the best public one. Both are
assumptions: none of these kernels has been timed.
"""

_COLLECTIVES_CORES = 16  # NCCL's kernel takes a core for each of its channels.


class Rates:
    """The sustained rates of a card that has passed `check_plannable`."""

    def __init__(self, card: Hardware) -> None:
        assert card.efficiency and card.bf16_tflops and card.gpus_per_node
        assert card.link_bytes_per_second and card.network_bytes_per_second
        self.efficiency, self._node = card.efficiency, card.gpus_per_node
        self._hop_seconds = card.link_hop_seconds or 0, card.network_hop_seconds or 0
        self.bf16_peak = card.bf16_tflops * 1e12
        self.fp8_peak = (card.fp8_tflops or card.bf16_tflops) * 1e12
        self.fp4_peak = 2 * self.fp8_peak  # as NVIDIA gives it
        self.vector_peak = card.cores * card.fpus_per_core * card.clock_ghz * 1e9
        # One cast of ours has been timed, and it issued instructions at half of the peak.
        self.instructions = self.vector_peak / 2
        self.beside_collectives = max(card.cores - _COLLECTIVES_CORES, 1) / card.cores
        self.memory = card.memory_bytes_per_second * card.efficiency.memory
        self.host = (card.host_bytes_per_second or 0) * card.efficiency.link
        self._link = card.link_bytes_per_second * card.efficiency.link
        self._network = card.network_bytes_per_second * card.efficiency.network

    def flops(self, work: Work) -> float:
        """Return the FLOPs a second that one card sustains in this kind of work."""
        if work.unit == "vector":
            return self.vector_peak
        if work.unit == "attention":
            return self.bf16_peak * self.efficiency.attention
        if work.dtype.startswith("float8"):
            return self.fp8_peak * self.efficiency.fp8
        if work.dtype.startswith("float4"):
            return self.fp4_peak * self.efficiency.fp8
        # The step asks for true float32 products, which no tensor core makes.
        peak = 2 * self.vector_peak if work.dtype == "float32" else self.bf16_peak
        return peak * self.efficiency.bf16

    def seconds(self, transfer: Transfer, mesh: Mapping[str, int]) -> float:
        """Return a ring collective's time. A node's data leaves through all its adapters."""
        members = math.prod(mesh[axis] for axis in transfer.axes)
        nodes = _nodes_spanned(transfer.axes, tuple(mesh.items()), self._node)
        inside = transfer.payload * (members - 1) / members / self._link if members > nodes else 0
        # Each link of a ring carries all shares but one, also where it joins two nodes.
        leaving = (members - 1) / members / (members / nodes) if nodes > 1 else 0
        if transfer.kind == "all-to-all":  # There, each member has its own data for every node.
            leaving = (nodes - 1) / nodes
        outside = transfer.payload * leaving / self._network
        rounds, hops = 1, (members - nodes, nodes - 1)
        if transfer.kind == "all-reduce":  # NCCL sums along a tree, if that is quicker.
            rounds, hops = 2, (members // nodes - 1, math.ceil(math.log2(nodes)))
        latency = hops[0] * self._hop_seconds[0] + hops[1] * self._hop_seconds[1]
        return LAUNCH_SECONDS + rounds * (max(inside, outside) + latency)


@functools.cache
def _nodes_spanned(axes: tuple[str, ...], mesh: tuple[tuple[str, int], ...], node: int) -> int:
    """Count the most nodes that one group of a collective spans. Neighbours share the last axis."""
    names, sizes = zip(*mesh, strict=True)
    nodes = np.arange(math.prod(sizes)).reshape(sizes) // node
    inner = sorted(map(names.index, axes))
    members = math.prod(sizes[at] for at in inner)
    groups = np.moveaxis(nodes, inner, range(-len(inner), 0)).reshape(-1, members)
    return 1 + int(np.count_nonzero(np.diff(groups), axis=1).max())
