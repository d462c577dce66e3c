"""A model's safetensors files, as tensors under the names that `transformers` would give them.

Needs no JAX.
"""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401 (it teaches NumPy, and so safetensors, the name "bfloat16")
import numpy as np
import safetensors

from fp8train.errors import UsageError, first_line
from fp8train.hub import ADAPTER_CONFIG, INDEX, SINGLE, ModelFiles, read_json
from fp8train.models import quantized

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
WIDE_TYPES = ("F32", "BF16", "F16", "F64")

_PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json", "consolidated.00.pth")
_OF_THE_TRUNK = ("embed_tokens", "layers.", "norm.")  # as a model with no head saves them
_NESTED = re.compile(r"(model\.)?language_model\.(model\.)?")
_OF_MIXTRAL = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}


class TensorEntry(NamedTuple):
    """Where a tensor lies."""

    path: Path
    name: str  # in that file
    shape: tuple[int, ...]
    dtype: str

    def read(self) -> np.ndarray:
        if self.dtype in quantized.TYPES:  # `safetensors` gives NumPy no FP8.
            values = _bytes_of(self.path, self.name)
            return values.view(quantized.TYPES[self.dtype]).reshape(self.shape)
        # Opened anew each time: the pages of a mapped file count as ours until it is closed.
        with _open(self.path) as file:
            own = file.get_tensor(self.name)
        return own.astype(np.float32) if self.dtype == "F64" else own


class WeightFiles:
    """A model's tensors under their `plain_name`s. A quantized one is read with its scales."""

    def __init__(
        self, files: ModelFiles, replaced: Mapping[str, TensorEntry] | None = None
    ) -> None:
        self.label, self.entries = files.name, entries(files)
        self._scaled: dict[str, tuple[TensorEntry, quantized.BlockShape]] = {}
        self._packed: dict[str, tuple[TensorEntry, TensorEntry]] = {}  # in MXFP4
        self._in_nvfp4: dict[str, tuple[TensorEntry, ...]] = {}  # as `from_nvfp4` takes them
        self._input_scales: dict[str, TensorEntry] = {}
        in_fp8 = any(entry.dtype in quantized.TYPES for entry in self.entries.values())
        self.quantization = quantized.declared(files, in_fp8=in_fp8)
        self.entries |= replaced or {}
        if self.quantization:
            blocks = quantized.block_sizes(self.quantization)
            self._find_nvfp4()  # first, since its scales would pass for weights in FP8
            self._find_scales(blocks)
            self._find_packed()

    def is_quantized(self, name: str) -> bool:
        return name in self._scaled or name in self._packed or name in self._in_nvfp4

    def input_scale(self, name: str, dtype: str) -> float:
        """Return the global scale of a weight's input in "nvfp4", or 1 if the weight is in "fp8".

        It is 0 for a weight that is not in that format.
        """
        if dtype == "fp8" or name not in self._in_nvfp4:
            return float(dtype == "fp8" and name in self._scaled)
        if name not in self._input_scales:
            raise UsageError(
                f"{name} of {self.label} has no input_global_scale, which its config.json implies. "
                "Fetch or quantize the model again."
            )
        return self._input_scales[name].read().item()

    def read(self, name: str) -> np.ndarray:
        """Read a tensor in the file's type. MXFP4 comes in bfloat16, other formats in float32."""
        if name in self._in_nvfp4:
            return quantized.from_nvfp4(*(entry.read() for entry in self._in_nvfp4[name]))
        if name in self._packed:
            return quantized.from_mxfp4(*(entry.read() for entry in self._packed[name]))
        values = self.entries[name].read()
        if name not in self._scaled:
            return values
        scales, block = self._scaled[name][0].read(), self._scaled[name][1]
        if values.ndim == 2:
            return quantized.dequantize(values, scales, block)
        return np.stack(
            [quantized.dequantize(*own, block) for own in zip(values, scales, strict=True)]
        )

    def stored(self, name: str) -> list[TensorEntry]:
        """Return the entries from which a tensor is read."""
        scales = [self._scaled[name][0]] if name in self._scaled else []
        packed = self._packed.get(name) or self._in_nvfp4.get(name)
        return list(packed or [self.entries[name], *scales])

    def _find_nvfp4(self) -> None:
        """Join the bytes and the scales of each NVFP4 weight, as one tensor."""
        for name in [name for name in self.entries if name.endswith(quantized.PACKED)]:
            module, packed = name.removesuffix(quantized.PACKED), self.entries.pop(name)
            ends = (quantized.BLOCK_SCALES, quantized.WEIGHT_GLOBAL, quantized.INPUT_GLOBAL)
            scales, overall, of_input = (self.entries.pop(module + end, None) for end in ends)
            rows, blocks = scales.shape if scales and len(scales.shape) == 2 else (0, 0)
            shape = (rows, blocks * quantized.NVFP4_BLOCK)
            fits = packed.dtype == "U8" and packed.shape == (rows, shape[1] // 2)
            if not (fits and overall and scales and scales.dtype == "F8_E4M3"):
                raise UsageError(
                    f"{module} of {self.label} is not in NVFP4's form: a weight_packed of bytes, "
                    "a weight_scale in E4M3 for each 8 of them, and a weight_global_scale. Fetch "
                    "it again."
                )
            for entry in filter(None, (overall, of_input)):
                value = entry.read() if entry.dtype in WIDE_TYPES else np.zeros(0)
                if value.size != 1 or not 0 < value.item() < np.inf:
                    raise UsageError(
                        f"{entry.name} of {self.label} must be one finite number above 0. Fetch or "
                        "quantize the model again."
                    )
            weight, stored = f"{module}.weight", packed.name.removesuffix("_packed")
            self.entries[weight] = TensorEntry(packed.path, stored, shape, "F32")
            self._in_nvfp4[weight] = packed, scales, overall
            self._input_scales |= {weight: of_input} if of_input else {}

    def _find_scales(self, blocks: set[quantized.BlockShape]) -> None:
        """Pair each FP8 weight with its scales, and take all scales out of `entries`."""
        for name, (_, _, shape, dtype) in list(self.entries.items()):
            if name.endswith(quantized.UNUSED):
                del self.entries[name]
            if dtype not in quantized.TYPES or len(shape) not in (2, 3) or name not in self.entries:
                continue
            own = next((name + end for end in quantized.SCALES if name + end in self.entries), "")
            scales, lead = self.entries.pop(own, None), len(shape) - 2
            fits = scales and scales.dtype in WIDE_TYPES and scales.shape[:lead] == shape[:lead]
            block = (
                scales and fits and quantized.block_for(shape[lead:], scales.shape[lead:], blocks)
            )
            if not (scales and block):
                found = (
                    f"{own} is {scales.dtype} of the shape {scales.shape}"
                    if scales
                    else "it has no scale"
                )
                raise UsageError(
                    f"{name} of {self.label} is in FP8, of the shape {shape}, but {found}. It "
                    "needs one for the tensor, each row or each block, as its config.json says."
                )
            self._scaled[name] = scales, block

    def _find_packed(self) -> None:
        """Pair the blocks of each MXFP4 weight with their scales, as one tensor."""
        for name in [x.removesuffix("_blocks") for x in self.entries if x.endswith("_blocks")]:
            blocks, scales = (
                self.entries.pop(f"{name}_blocks"),
                self.entries.pop(f"{name}_scales", None),
            )
            shapes = scales and len(scales.shape) == 3 and blocks.shape == (*scales.shape, 16)
            if not (scales and shapes and blocks.dtype == scales.dtype == "U8"):
                raise UsageError(
                    f"{name} of {self.label} is not in MXFP4's form: bytes in blocks of 16, and a "
                    "byte of scale for each. Fetch it again."
                )
            experts, outputs, count = scales.shape
            self.entries[name] = blocks._replace(shape=(experts, 32 * count, outputs), dtype="BF16")
            self._packed[name] = blocks, scales


def entries(files: ModelFiles) -> dict[str, TensorEntry]:
    """Return every tensor of a model, under its `plain_name`."""
    config = files.json("config.json")
    paths = _weight_files(files, config.get("transformers_weights"))
    return {plain_name(x.name, config): x for path in paths for x in entries_in(path)}


def entries_in(path: Path) -> list[TensorEntry]:
    with _open(path) as file:
        headers = ((name, file.get_slice(name)) for name in file.keys())  # noqa: SIM118 (no dict)
        return [TensorEntry(path, name, tuple(x.get_shape()), x.get_dtype()) for name, x in headers]


def plain_name(name: str, config: Mapping[str, Any]) -> str:
    """Return the name that a tensor has in a text model that nothing nests.

    >>> plain_name("model.language_model.norm.weight", {}), plain_name("model.visual.w", {})
    ('model.norm.weight', 'model.visual.w')
    """
    if nested := _NESTED.match(name):
        name = name[nested.end() :]
    if name.startswith(_OF_THE_TRUNK) or (nested and not name.startswith("lm_head.")):
        name = f"model.{name}"
    if config.get("model_type") != "mixtral" or ".mlp." not in name:
        return name
    # `transformers` 5 can save a Mixtral under other mixtures' names.
    name = name.replace(".mlp.", ".block_sparse_moe.")
    return re.sub(r"(?<=[0-9]\.)\w+_proj", lambda x: _OF_MIXTRAL.get(x[0], x[0]), name)


def is_nested(name: str) -> bool:
    """Return whether a file's name for a tensor is one within a nested text model."""
    return bool(_NESTED.match(name))


def has_own_head(files: ModelFiles) -> bool:
    """Return whether the files hold a head that is not their embedding."""
    found = entries(files)
    both = found.keys() >= {EMBEDDING, HEAD}
    return both and not np.array_equal(found[EMBEDDING].read(), found[HEAD].read())


def _weight_files(files: ModelFiles, named: Any) -> Iterator[Path]:
    """Yield the weight files. `named` is any file or index that the config asks for."""
    own = isinstance(named, str) and Path(named).name == named and files.find(named)
    single = own or files.find_optional(SINGLE)
    if single and single.suffix != ".json":
        yield single
        return
    index = single or files.find(INDEX)
    if index is None:
        files.find(SINGLE)  # Raises if it was HF_HUB_OFFLINE that hid it.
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
    if files.has(ADAPTER_CONFIG):
        return UsageError(
            f"{files.name} is an adapter with a config.json. Download it, and give its folder."
        )
    return UsageError(f"{files.name} has neither {SINGLE} nor {INDEX}. Fetch its weights.")


def _bytes_of(path: Path, name: str) -> np.ndarray:
    """Return a tensor's bytes, in a file that has been checked."""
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
