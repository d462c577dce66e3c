"""Weights in safetensors files, under Hugging Face's names, to our stored form and back."""

import collections
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401 (it teaches NumPy, and so safetensors, the name "bfloat16")
import numpy as np
import safetensors

from fp8train.config.model import ModelConfig
from fp8train.errors import UsageError, first_line
from fp8train.hub import ModelFiles, read_json
from fp8train.models import quantized
from fp8train.models.family import FAMILIES, Family
from fp8train.models.stored import Part
from fp8train.models.transformer import stored_parts

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"

_TYPES = ("F32", "BF16", "F16")
_PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json", "consolidated.00.pth")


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
        """Its part of one layer's array: all of it, or one expert's."""
        return layer[self.expert] if self.part.by_expert else layer

    def ours(self, array: np.ndarray) -> np.ndarray:
        return (array.T if self.part.inputs else array).reshape(self.own_shape)

    def theirs(self, array: np.ndarray) -> np.ndarray:
        matrix = array.reshape(self.shape[::-1]).T if self.part.inputs else array
        return np.ascontiguousarray(matrix.reshape(self.shape))


def tensors(model: ModelConfig, family: Family) -> Iterator[HubTensor]:
    """Every tensor of a resolved model, as `family` names it."""
    for name, part in stored_parts(model).items():
        module, _, kind = (name, "", "weight") if name in family.names else name.rpartition(".")
        for layer in range(*part.layers) if part.layers else [None]:
            for expert in range(part.shape[0]) if part.by_expert else [None]:
                theirs = family.names[module].format(layer, expert)
                yield HubTensor(part, layer, f"{theirs}.{kind}", expert)


class Safetensors:
    """A model's weight files, checked against its config. Reads one tensor at a time."""

    def __init__(self, files: ModelFiles, model: ModelConfig) -> None:
        family = FAMILIES.find(str(model.family), "model.family")
        self._label = files.name
        self._tensors = collections.defaultdict[Any, list[HubTensor]](list)  # one for each expert
        for tensor in (every := list(tensors(model, family))):
            self._tensors[tensor.part.name, tensor.layer].append(tensor)
        self._paths: dict[str, Path] = {}
        headers: dict[str, Any] = {}
        for path in _weight_files(files):
            with _open(path) as file:
                for name in file.keys():  # noqa: SIM118 (it is no dict)
                    entry = file.get_slice(name)
                    headers[name] = (tuple(entry.get_shape()), entry.get_dtype())
                    self._paths[name] = path
        self._headers = dict(headers)
        self._scaled: dict[str, tuple[str, quantized.Block]] = {}  # the scales of each FP8 weight
        described = read_json(own) if (own := files.find("config.json")) else {}
        if declared := described.get("quantization_config"):
            self._find_scales(headers, quantized.block_sizes(declared))
        for tensor in sorted(every, key=lambda tensor: tensor.name):
            self._check(tensor, headers.pop(tensor.name, None))
        if model.tie_embeddings and headers.pop("lm_head.weight", None):
            self._check_tied()
        # Early versions of `transformers` saved RoPE's frequencies, which the config implies.
        if extra := sorted(name for name in headers if not name.endswith("rotary_emb.inv_freq")):
            raise UsageError(
                f"{self._label} has the tensor {extra[0]}, for which its config.json has no "
                "place. Use a model of a plain architecture; merge any adapter first."
            )

    def __call__(self, name: str, layer: int | None) -> np.ndarray:
        """Read one of our stored arrays, or one layer of it, in the type that the file has.

        One in FP8 comes dequantized, in float32.
        """
        some = self._tensors[name, layer]
        arrays = [tensor.ours(self._read(tensor.name)) for tensor in some]
        return np.stack(arrays) if some[0].part.by_expert else arrays[0]

    def _find_scales(self, headers: dict[str, Any], blocks: set[quantized.Block]) -> None:
        """Pair each FP8 weight with its scales, and take all scales out of `headers`."""
        for name, (shape, dtype) in self._headers.items():
            if name.endswith(quantized.OF_INPUTS):
                del headers[name]
            if dtype not in quantized.TYPES or len(shape) != 2:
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
        if name in self._scaled:
            (scales, block), (shape, dtype) = self._scaled[name], self._headers[name]
            values = _bytes_of(self._paths[name], name).view(quantized.TYPES[dtype]).reshape(shape)
            return quantized.dequantize(values, self._read(scales), block)
        # Opened anew each time: the pages of a mapped file count as ours until it is closed.
        with _open(self._paths[name]) as file:
            return file.get_tensor(name)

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
        if not np.array_equal(self._read("lm_head.weight"), self("embedding", None)):
            raise UsageError(
                f"the config.json of {self._label} has tie_word_embeddings, but its lm_head.weight "
                "differs from its embedding. Set tie_word_embeddings to false."
            )


def _weight_files(files: ModelFiles) -> Iterator[Path]:
    if single := files.find_optional(SINGLE):
        yield single
        return
    index = files.find(INDEX)
    if index is None:
        files.find(SINGLE)  # Raises if it was the network that hid it.
        raise _no_weights(files)
    shards = read_json(index).get("weight_map")
    names = list(shards.values()) if isinstance(shards, dict) else []
    if not names or not all(isinstance(name, str) and Path(name).name == name for name in names):
        raise UsageError(f"the weight_map of {index} must name files beside it. Fetch it again.")
    for name in sorted(set(names)):
        path = files.find(name)
        if path is None:
            raise UsageError(
                f"{files.name} lacks the shard {name}, which its index names. Fetch it again."
            )
        yield path


def _no_weights(files: ModelFiles) -> UsageError:
    if pickled := next(filter(files.has, _PICKLES), None):
        return UsageError(
            f"{files.name} has its weights only as a pickle ({pickled}), which could run any code, "
            "and is never loaded. If you trust it, load it in `transformers` and call "
            "save_pretrained, which writes safetensors."
        )
    return UsageError(f"{files.name} has neither {SINGLE} nor {INDEX}. Fetch its weights.")


def _bytes_of(path: Path, name: str) -> np.ndarray:
    """A tensor's bytes, in a file that has been checked. `safetensors` gives NumPy no FP8."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start, stop = header[name]["data_offsets"]
        return np.fromfile(file, np.uint8, stop - start, offset=start)


def _open(path: Path) -> Any:
    try:
        return safetensors.safe_open(path, framework="numpy")
    except (safetensors.SafetensorError, OSError) as error:
        raise UsageError(
            f"{path} is cut short or damaged ({first_line(error)}). Fetch it again; in a git "
            "clone, run `git lfs pull`."
        ) from error
