"""The tensors of Hugging Face's files: their names, their shapes, and our arrays in each."""

import collections
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fp8train.config.model import ModelConfig
from fp8train.models.family import FAMILIES, Family, TensorLayout
from fp8train.models.stored import Part
from fp8train.models.transformer import stored_skeleton

_ONE_EXPERT = re.compile(r"(.*\.experts)\.\{\}\.\w+\.weight")


class HubTensor(NamedTuple):
    """One of their tensors. It holds one layer of some of our arrays, each in rows of its own."""

    name: str
    parts: tuple[Part, ...]
    layer: int | None  # its index in our stack
    expert: int | None = None
    layout: TensorLayout | None = None

    @property
    def module(self) -> str:
        return self.name.removesuffix(".weight")

    @property
    def experts(self) -> tuple[int, ...]:
        """The shape of its leading axis of experts, which is empty unless it holds them all."""
        first = self.parts[0]
        return first.shape[:1] if first.by_expert and self.expert is None else ()

    @property
    def is_projection(self) -> bool:
        return self.parts[0].role == "matrix"

    @property
    def matrix(self) -> tuple[int, ...]:
        """Its rows and any columns, for one expert. A projection's rows are its outputs."""
        shapes = [_matrix(part) for part in self.parts]
        return sum(shape[0] for shape in shapes), *shapes[0][1:]

    @property
    def shape(self) -> tuple[int, ...]:
        """Its shape in their files."""
        if self.layout == "convolution":
            return self.matrix[0], 1, self.matrix[1]
        return self.experts + self.matrix[:: -1 if self.layout == "interleaved" else 1]

    @property
    def rows(self) -> dict[str, slice]:
        """The rows of each part, by its name."""
        if self.layout == "interleaved":
            return {x.name: slice(at, None, len(self.parts)) for at, x in enumerate(self.parts)}
        ends = itertools.accumulate((_matrix(part)[0] for part in self.parts), initial=0)
        spans = zip(self.parts, itertools.pairwise(ends), strict=True)
        return {part.name: slice(*span) for part, span in spans}

    def ours(self, array: np.ndarray, part: Part) -> np.ndarray:
        """Take one of our arrays out of this tensor: one layer of it, and maybe only one expert."""
        own = self._view(array, part)
        own = own.swapaxes(-1, -2) if part.inputs else own
        return own.reshape(self.experts + part.shape[part.by_expert :])

    def theirs(self, layers: Sequence[np.ndarray]) -> np.ndarray:
        """Make this tensor from a layer of each of its parts."""
        array = np.empty(self.shape, layers[0].dtype)
        for part, own in zip(self.parts, layers, strict=True):
            view = self._view(array, part)
            view = view.swapaxes(-1, -2) if part.inputs else view
            view[...] = (own if self.expert is None else own[self.expert]).reshape(view.shape)
        return array

    def _view(self, array: np.ndarray, part: Part) -> np.ndarray:
        if self.layout == "convolution":
            array = array[:, 0]
        elif self.layout == "interleaved" and part.inputs:
            array = array.swapaxes(-1, -2)
        return array[(*[slice(None)] * len(self.experts), self.rows[part.name])]


def _matrix(part: Part) -> tuple[int, ...]:
    """Return a part's shape in their files, in which heads have no axis of their own."""
    ours, inputs = part.shape[part.by_expert :], part.inputs
    if inputs:
        return math.prod(ours[inputs:]), math.prod(ours[:inputs])
    return (math.prod(ours),) if part.role == "bias" else ours


def tensors(model: ModelConfig, *, stacked: bool = False) -> Iterator[HubTensor]:
    """Yield every tensor of a resolved model, as its family names it.

    With `stacked`, a layer's experts lie together, as `transformers` holds them in memory.
    """
    family, skeleton = FAMILIES.find(str(model.family), "model.family"), stored_skeleton(model)
    order = [*family.names, *family.tensor_names]
    found = collections.defaultdict[tuple[str, int | None, int | None], list[Part]](list)
    for name, part in skeleton.parts.items():
        theirs = _name(family, name)[1]
        if stacked and (match := _ONE_EXPERT.fullmatch(theirs)):
            theirs = f"{match[1]}.{'down' if name.endswith('.down') else 'gate_up'}_proj"
        layers = skeleton.stack.layers_of.get(skeleton.whole_of[name], [None])
        for index, layer in zip(part.indices, layers, strict=True):
            for expert in range(part.shape[0]) if theirs.count("{}") > 1 else [None]:
                found[theirs.format(layer, expert), index, expert].append(part)
    for (theirs, index, expert), parts in found.items():
        parts.sort(key=lambda part: order.index(_name(family, part.name)[0]))
        layout = next((x for end, x in family.layouts.items() if theirs.endswith(end)), None)
        yield HubTensor(theirs, tuple(parts), index, expert, layout)


def _name(family: Family, ours: str) -> tuple[str, str]:
    """Return the family's entry for one of our arrays, and their name for it."""
    if ours in family.tensor_names:
        return ours, family.tensor_names[ours]
    module, _, kind = (ours, "", "weight") if ours in family.names else ours.rpartition(".")
    return module, f"{family.names[module]}.{kind}"
