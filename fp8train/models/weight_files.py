"""A model's safetensors files, as tensors under the names that `transformers` would give them.

Needs no JAX.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401 (it teaches NumPy, and so safetensors, the name "bfloat16")
import numpy as np
import safetensors

from fp8train.errors import UsageError, first_line
from fp8train.hub import ModelFiles, read_json
from fp8train.models import quantized

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"

_PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json", "consolidated.00.pth")
_OF_THE_TRUNK = ("embed_tokens.", "layers.", "norm.")  # as a model with no head saves them
_FUSED = re.compile(r"(model\.layers\.[0-9]+\.mlp\.experts)\.(gate_up|down)_proj")
_OF_MIXTRAL = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}


class TensorEntry(NamedTuple):
    """Where a tensor lies."""

    path: Path
    name: str  # in that file
    shape: tuple[int, ...]
    dtype: str
    index: Any = None  # of its part, if the file has it fused with others

    def read(self) -> np.ndarray:
        if self.dtype in quantized.TYPES:  # `safetensors` gives NumPy no FP8.
            values = _bytes_of(self.path, self.name)
            return values.view(quantized.TYPES[self.dtype]).reshape(self.shape)
        # Opened anew each time: the pages of a mapped file count as ours until it is closed.
        with _open(self.path) as file:
            name, index = self.name, self.index
            own = file.get_slice(name)[index] if index else file.get_tensor(name)
        return (own.astype(np.float32) if self.dtype == "F64" else own).reshape(self.shape)


def entries(files: ModelFiles) -> dict[str, TensorEntry]:
    """Return every tensor of a model. Experts that are stored together come apart."""
    config = files.json("config.json")
    found: dict[str, TensorEntry] = {}
    for path in _weight_files(files, config.get("transformers_weights")):
        with _open(path) as file:
            for name in file.keys():  # noqa: SIM118 (it is no dict)
                header = file.get_slice(name)
                entry = TensorEntry(path, name, tuple(header.get_shape()), header.get_dtype())
                found |= _apart("model." * name.startswith(_OF_THE_TRUNK) + name, entry)
    if config.get("model_type") == "mixtral":
        return {_as_mixtrals(name): entry for name, entry in found.items()}
    return found


def has_own_head(files: ModelFiles) -> bool:
    """Return whether the files hold a head that is not their embedding."""
    found = entries(files)
    both = found.keys() >= {EMBEDDING, HEAD}
    return both and not np.array_equal(found[EMBEDDING].read(), found[HEAD].read())


def _apart(name: str, entry: TensorEntry) -> dict[str, TensorEntry]:
    fused = _FUSED.fullmatch(name)
    if not fused or len(entry.shape) != 3 or entry.dtype in quantized.TYPES:
        return {name: entry}
    parts, (experts, rows, columns) = fused[2].split("_"), entry.shape
    each = rows // len(parts)
    return {
        f"{fused[1]}.{expert}.{part}_proj.weight": entry._replace(
            shape=(each, columns), index=np.s_[expert : expert + 1, at * each : (at + 1) * each]
        )
        for expert in range(experts)
        for at, part in enumerate(parts)
    }


def _as_mixtrals(name: str) -> str:
    """Give a tensor Mixtral's name. `transformers` 5 can save it under other mixtures' names."""
    if ".mlp." not in name:
        return name
    parts = name.replace(".mlp.", ".block_sparse_moe.").split(".")
    return ".".join(_OF_MIXTRAL.get(part, part) for part in parts)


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
