"""Weights in safetensors files, under Hugging Face's names, to our stored form and back."""

import collections
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fp8train.config.model import ModelConfig
from fp8train.errors import UsageError, warn
from fp8train.hub import ModelFiles
from fp8train.models import quantized
from fp8train.models.family import FAMILIES, Family
from fp8train.models.stored import Part
from fp8train.models.token_rows import ROWS
from fp8train.models.transformer import stored_parts
from fp8train.models.weight_files import EMBEDDING, HEAD, entries

_TYPES = ("F32", "BF16", "F16", "F64")
_OTHER_HEADS = ("v_head.", "score.", "classifier.")  # No logit depends on them.


class HubTensor(NamedTuple):
    """One of their tensors: one of our arrays, or one layer of it."""

    part: Part
    layer: int | None
    name: str  # theirs
    expert: int | None = None

    @property
    def own_shape(self) -> tuple[int, ...]:
        """Its shape in our form: that of one layer, and of one expert."""
        return self.part.shape[self.part.by_expert :]

    @property
    def shape(self) -> tuple[int, ...]:
        """Its shape in their files. A projection is outputs by inputs, and heads have no axis."""
        ours, inputs = self.own_shape, self.part.inputs
        if inputs:
            return math.prod(ours[inputs:]), math.prod(ours[:inputs])
        return (math.prod(ours),) if self.name.endswith(".bias") else ours

    def among(self, layer: np.ndarray) -> np.ndarray:
        """Pick this tensor from one layer's array: all of it, or one expert's part."""
        return layer[self.expert] if self.part.by_expert else layer

    def ours(self, array: np.ndarray) -> np.ndarray:
        return (array.T if self.part.inputs else array).reshape(self.own_shape)

    def theirs(self, array: np.ndarray) -> np.ndarray:
        matrix = array.reshape(self.shape[::-1]).T if self.part.inputs else array
        return np.ascontiguousarray(matrix.reshape(self.shape))


def tensors(model: ModelConfig, family: Family) -> Iterator[HubTensor]:
    """Return every tensor of a resolved model, as `family` names it."""
    for name, part in stored_parts(model).items():
        module, _, kind = (name, "", "weight") if name in family.names else name.rpartition(".")
        for layer in part.indices:
            for expert in range(part.shape[0]) if part.by_expert else [None]:
                theirs = family.names[module].format(layer, expert)
                yield HubTensor(part, layer, f"{theirs}.{kind}", expert)


class Safetensors:
    """A model's weight files, checked against its config. Reads one tensor at a time."""

    def __init__(self, files: ModelFiles, model: ModelConfig) -> None:
        family = FAMILIES.find(str(model.family), "model.family")
        self._label, self._rows = files.name, model.vocab_size or 0
        self._entries = entries(files)
        if model.tie_embeddings and HEAD in self._entries:
            self._entries.setdefault(EMBEDDING, self._entries[HEAD])
        rows = files.json("config.json").get("vocab_size")
        if isinstance(rows, int) and 0 < rows < self._rows:  # It grows for its tokenizer.
            model = replace(model, vocab_size=rows)
        self._tensors = collections.defaultdict[Any, list[HubTensor]](list)  # one for each expert
        for tensor in (every := list(tensors(model, family))):
            self._tensors[tensor.part.name, tensor.layer].append(tensor)
        headers = {name: (entry.shape, entry.dtype) for name, entry in self._entries.items()}
        self._scaled: dict[str, tuple[str, quantized.BlockShape]] = {}  # each FP8 weight's scales
        in_fp8 = any(dtype in quantized.TYPES for _, dtype in headers.values())
        if declared := quantized.declared(files, in_fp8=in_fp8):
            self._find_scales(headers, quantized.block_sizes(declared))
        for tensor in sorted(every, key=lambda tensor: tensor.name):
            self._check(tensor, headers.pop(tensor.name, None))
        if model.tie_embeddings and (headers.pop(HEAD, None) is not None):
            self._check_tied()
        # Early versions of `transformers` saved RoPE's frequencies, which the config implies.
        for name in sorted(name for name in headers if not name.endswith("rotary_emb.inv_freq")):
            if not name.startswith(_OTHER_HEADS):
                raise UsageError(
                    f"{self._label} has the tensor {name}, for which its config.json has no "
                    "place. Use a model of a plain architecture; merge any adapter first."
                )
            warn(f"{name} of {self._label} is another head, and is not used.", once=True)

    def __call__(self, name: str, layer: int | None) -> np.ndarray:
        """Read one of our stored arrays, or one layer of it, in the type that the file has.

        One in FP8 comes dequantized, in float32. Each row that a table gains is the others' mean.
        """
        some = self._tensors[name, layer]
        arrays = [tensor.ours(self._read(tensor.name)) for tensor in some]
        if name in ROWS and (more := self._rows - arrays[0].shape[axis := int(name == "head")]):
            mean = arrays[0].mean(axis, np.float64, keepdims=True).astype(arrays[0].dtype)
            return np.concatenate([arrays[0], mean.repeat(more, axis)], axis)
        return np.stack(arrays) if some[0].part.by_expert else arrays[0]

    def _find_scales(self, headers: dict[str, Any], blocks: set[quantized.BlockShape]) -> None:
        """Pair each FP8 weight with its scales, and take all scales out of `headers`."""
        for name, (shape, dtype) in list(headers.items()):
            if name.endswith(quantized.UNUSED):
                del headers[name]
            if dtype not in quantized.TYPES or len(shape) != 2 or name not in headers:
                continue
            own = next((name + end for end in quantized.SCALES if name + end in headers), "")
            sizes, kind = headers.pop(own, ((), None))
            if kind not in _TYPES or not (block := quantized.block_for(shape, sizes, blocks)):
                found = f"{own} is {kind} of the shape {sizes}" if own else "it has no scale"
                raise UsageError(
                    f"{name} of {self._label} is in FP8, of the shape {shape}, but {found}. It "
                    "needs one for the tensor, each row or each block, as its config.json says."
                )
            self._scaled[name] = own, block

    def _read(self, name: str) -> np.ndarray:
        values = self._entries[name].read()
        if name not in self._scaled:
            return values
        scales, block = self._scaled[name]
        return quantized.dequantize(values, self._read(scales), block)

    def _check(self, tensor: HubTensor, header: tuple[tuple[int, ...], str] | None) -> None:
        name = tensor.name
        if header is None:
            raise UsageError(
                f"{self._label} lacks the tensor {name}, which its config.json implies. "
                "Fetch or save the model again."
            )
        if header[1] not in _TYPES and name not in self._scaled:
            raise UsageError(
                f"{name} of {self._label} is stored as {header[1]}, which is not implemented. "
                f"Use weights in {', '.join(_TYPES)}, or in FP8 with a quantization_config."
            )
        if header[0] != tensor.shape:
            raise UsageError(
                f"{name} of {self._label} has the shape {header[0]}, but its config.json implies "
                f"{tensor.shape}. Use the config.json that came with these weights."
            )

    def _check_tied(self) -> None:
        if not np.array_equal(self._read(HEAD), self._read(EMBEDDING)):
            raise UsageError(
                f"the config.json of {self._label} has tie_word_embeddings, but its lm_head.weight "
                "differs from its embedding. Download it, and give its folder."
            )
