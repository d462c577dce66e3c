"""`ExportSite`: the projections of one layer that a server quantizes together, or not at all."""

import collections
import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from fp8train.config.model import ModelConfig
from fp8train.models.hub_tensors import HubTensor
from fp8train.models.stored import STACK
from fp8train.models.transformer import stored_skeleton


@dataclass(frozen=True, order=True)
class ExportSite:
    """One `Linear` of one layer, with all the parts that it fuses; or all of a layer's experts."""

    layer: int
    name: str  # as in `precision.per_layer`, such as "attention.qkv" or "mlp.experts"
    index: int = field(compare=False)  # among the layers that have it
    tensors: dict[str, list[HubTensor]] = field(compare=False)  # by the path of their `Linear`

    @property
    def every_tensor(self) -> list[HubTensor]:
        return [tensor for some in self.tensors.values() for tensor in some]

    @property
    def of_experts(self) -> bool:
        return self.every_tensor[0].parts[0].by_expert

    @property
    def size(self) -> int:
        """The count of its weights."""
        return sum(math.prod(tensor.shape) for tensor in self.every_tensor)


def export_sites(model: ModelConfig, tensors: Iterable[HubTensor]) -> list[ExportSite]:
    """Group the projections among a model's tensors into sites, in the order of the layers."""
    skeleton, found = stored_skeleton(model), dict[tuple[int, str], ExportSite]()
    for tensor in (tensor for tensor in tensors if tensor.is_projection):
        assert tensor.layer is not None
        first = tensor.parts[0]
        path = skeleton.whole_of[first.name].removesuffix(".kernel")
        name = (path.rpartition(".")[0] if first.by_expert else path).removeprefix(STACK)
        layer = skeleton.sites[path].layers[tensor.layer]
        if (layer, name) not in found:
            found[layer, name] = ExportSite(
                layer, name, tensor.layer, collections.defaultdict(list)
            )
        found[layer, name].tensors[path].append(tensor)
    return sorted(found.values())
