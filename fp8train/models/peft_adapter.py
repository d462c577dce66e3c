"""A PEFT adapter in terms of our arrays: what it adds to each, and our adapters that do so."""

import collections
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from fp8train.config.model import ModelConfig
from fp8train.errors import UsageError
from fp8train.models.hub_tensors import HubTensor, tensors
from fp8train.models.lora import DOWN, UP
from fp8train.models.peft_files import Pair, PeftFiles
from fp8train.models.stored import Part
from fp8train.models.transformer import stored_parts
from fp8train.models.weight_files import EMBEDDING, HEAD

_TABLES = {"embedding": EMBEDDING, "head": HEAD}


class PeftAdapter:
    """Matches an adapter's pairs with a model's tensors, and refuses any that has no place."""

    def __init__(self, files: PeftFiles, model: ModelConfig) -> None:
        self.files, self._parts = files, stored_parts(model)
        self._pairs = collections.defaultdict[Any, list[tuple[HubTensor, Pair]]](list)
        self.wide: dict[str, Pair] = {}  # those of the tensors that are no projections, by module
        left = dict(files.pairs)
        for tensor in (x for stacked in (False, True) for x in tensors(model, stacked=stacked)):
            if pair := left.pop(_module(tensor, left), None):
                self._check(tensor, pair)
                self.wide |= {} if tensor.is_projection else {tensor.module: pair}
                for part in tensor.parts:
                    self._pairs[part.name, tensor.layer].append((tensor, pair))
        for module, pair in left.items():
            if module.startswith("model.layers.") or pair.b.read().any():  # Text trains no tower.
                raise UsageError(
                    f"{files.label} changes {pair.module}, which the text model of "
                    f"{files.base.name} lacks. If that is its base, merge the two with PEFT."
                )
        for table, entry in files.rows.items():
            if table not in _TABLES.values() or entry.shape != (
                len(files.tokens_of(table)),
                model.width,
            ):
                raise UsageError(
                    f"{entry.name} of {files.label} does not fit its trainable_token_indices."
                )

    def updated(self, array: np.ndarray, part: Part, layer: int | None) -> np.ndarray:
        """Add its update, if it has one, to a layer of one of our arrays. The result is float32."""
        array = array.astype(np.float32)
        if (part.name, layer) in self._pairs:
            update = np.matmul(*self._factors(part, layer))
            array += (update if part.inputs else update.swapaxes(-1, -2)).reshape(array.shape)
        return array

    def with_rows(self, array: np.ndarray, name: str) -> np.ndarray:
        """Put its tokens' rows into a table, in place."""
        if entry := self.files.rows.get(table := _TABLES.get(name, "")):
            (array.T if name == "head" else array)[list(self.files.tokens_of(table))] = entry.read()
        return array

    def rank(self) -> int:
        """Return the least rank at which our adapters hold its projections' updates."""
        own = (key for key in self._pairs if self._parts[key[0]].role == "matrix")
        return max(
            (self._factors(self._parts[name], at)[0].shape[-1] for name, at in own), default=1
        )

    def continued(self, fresh: Mapping[str, Any], gain: float) -> dict[str, Any]:
        """Return new adapters, `fresh`, with its matrices in their first columns and rows."""
        found = {name: np.array(x) for name, x in fresh.items()}
        for name, layer in (key for key in self._pairs if self._parts[key[0]].role == "matrix"):
            a, b = self._factors(self._parts[name], layer)
            if name + DOWN not in found or (rank := a.shape[-1]) > found[name + DOWN].shape[-1]:
                fix = f"lora.rank={self.rank()}" if name + DOWN in found else "lora.sites=null"
                raise UsageError(
                    f"the adapter {self.files.label} needs more room in {name}. Pass {fix}."
                )
            down, up = found[name + DOWN][layer], found[name + UP][layer]
            down.reshape(*a.shape[:-1], -1)[..., :rank] = a
            up.reshape(*b.shape[:-2], -1, b.shape[-1])[..., :rank, :] = b / gain
        return found

    def _factors(self, part: Part, layer: int | None) -> tuple[np.ndarray, np.ndarray]:
        """Return A, inputs by rank, and B times its scale. Any experts' axis comes first."""
        each = {}
        for tensor, pair in self._pairs[part.name, layer]:
            a, b = (entry.read().astype(np.float32) for entry in pair[:2])
            a, b = (b.T, a.T) if pair.of_embedding else (a, b)
            rank, name = len(a) // math.prod(tensor.experts), pair.module
            if tensor.experts:  # B's columns go by rank, and then by expert.
                name = f"{name.removesuffix('.base_layer')}.{tensor.name.rpartition('.')[2]}"
            b = b[tensor.rows[part.name]] * self.files.scale(name, rank)
            a, b = a.reshape(-1, rank, a.shape[1]), b.reshape(len(b), rank, -1).T
            # In the adapter of a fused tensor, another part's columns may be all zeros.
            used = b.any((0, 2)) if len(tensor.parts) > 1 else np.ones(rank, bool)
            each[tensor.expert] = a[:, used].swapaxes(1, 2), b[:, used]
        if None in each:
            return each[None] if part.by_expert else (each[None][0][0], each[None][1][0])
        rank, (a, b) = max(b.shape[1] for _, b in each.values()), next(iter(each.values()))
        shapes = (part.shape[0], a.shape[1], rank), (part.shape[0], rank, b.shape[2])
        down, up = (np.zeros(shape, np.float32) for shape in shapes)
        for expert, (a, b) in each.items():
            down[expert, :, : b.shape[1]], up[expert, : b.shape[1]] = a[0], b[0]
        return down, up

    def _check(self, tensor: HubTensor, pair: Pair) -> None:
        if not _fits(tensor, pair):
            raise UsageError(
                f"{pair.module} of {self.files.label} has the shapes {pair.a.shape} and "
                f"{pair.b.shape}, which do not fit {self.files.base.name}. Name its own base in "
                "adapter_config.json."
            )


def _fits(tensor: HubTensor, pair: Pair) -> bool:
    a, b = (
        (pair.b.shape[::-1], pair.a.shape[::-1])
        if pair.of_embedding
        else (pair.a.shape, pair.b.shape)
    )
    if not len(a) == len(b) == len(tensor.matrix) == 2:
        return False
    ranks = a[0] == b[1] > 0 and a[0] % math.prod(tensor.experts) == 0
    return ranks and (b[0], a[1]) == tensor.matrix


def _module(tensor: HubTensor, pairs: Mapping[str, Pair]) -> str:
    """Return the module under which PEFT would hold a tensor's pair.

    It wraps a layer's experts once for each of their weights, so the first lies one level down.
    """
    if not (tensor.experts and tensor.is_projection):
        return tensor.module
    outer = tensor.name.rpartition(".")[0]
    if len(tensor.parts) > 1 and f"{outer}.base_layer" in pairs:
        return f"{outer}.base_layer"
    return outer if outer in pairs and _fits(tensor, pairs[outer]) else ""
