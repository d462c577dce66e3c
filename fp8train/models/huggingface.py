"""Weights in safetensors files, under Hugging Face's names, to our stored form and back."""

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
from fp8train.models import stored as portable

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"

_NAMES = {
    "embedding": "model.embed_tokens",
    "layers.attention_norm": "model.layers.{}.input_layernorm",
    "layers.attention.q": "model.layers.{}.self_attn.q_proj",
    "layers.attention.k": "model.layers.{}.self_attn.k_proj",
    "layers.attention.v": "model.layers.{}.self_attn.v_proj",
    "layers.attention.out": "model.layers.{}.self_attn.o_proj",
    "layers.attention.q_norm": "model.layers.{}.self_attn.q_norm",
    "layers.attention.k_norm": "model.layers.{}.self_attn.k_norm",
    "layers.mlp_norm": "model.layers.{}.post_attention_layernorm",
    "layers.mlp.gate": "model.layers.{}.mlp.gate_proj",
    "layers.mlp.up": "model.layers.{}.mlp.up_proj",
    "layers.mlp.down": "model.layers.{}.mlp.down_proj",
    "final_norm": "model.norm",
    "head": "lm_head",
}
_TYPES = ("F32", "BF16", "F16")
_PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json", "consolidated.00.pth")


class HubTensor(NamedTuple):
    """One of their tensors: one of our arrays, or one layer of it."""

    name: str
    layer: int | None
    shape: tuple[int, ...]  # ours, with no layer axis

    @property
    def their_name(self) -> str:
        module, _, kind = self.name.rpartition(".")
        module, kind = (self.name, "weight") if self.name in _NAMES else (module, kind)
        return f"{_NAMES[module].format(self.layer)}.{kind}"

    @property
    def is_projection(self) -> bool:
        """Ours are inputs by outputs, with an axis for heads. Theirs are outputs by inputs."""
        return self.name in _NAMES and self.name != "embedding"

    @property
    def their_shape(self) -> tuple[int, ...]:
        if not self.is_projection:
            return self.shape if self.name == "embedding" else (math.prod(self.shape),)
        inputs = 2 if self.name == "layers.attention.out" else 1
        return math.prod(self.shape[inputs:]), math.prod(self.shape[:inputs])

    def ours(self, array: np.ndarray) -> np.ndarray:
        return (array.T if self.is_projection else array).reshape(self.shape)

    def theirs(self, array: np.ndarray) -> np.ndarray:
        if self.is_projection:
            return np.ascontiguousarray(array.reshape(self.their_shape[::-1]).T)
        return np.ascontiguousarray(array.reshape(self.their_shape))


def tensors(model: ModelConfig) -> Iterator[HubTensor]:
    for name, shape in portable.shapes(model).items():
        layers = range(model.layers) if name.startswith("layers.") else [None]
        yield from (HubTensor(name, layer, shape) for layer in layers)


class Safetensors:
    """A model's weight files, checked against its config. Reads one tensor at a time."""

    def __init__(self, files: ModelFiles, model: ModelConfig) -> None:
        self._label, self._shapes = files.name, portable.shapes(model)
        self._paths: dict[str, Path] = {}
        headers: dict[str, Any] = {}
        for path in _weight_files(files):
            with _open(path) as file:
                for name in file.keys():  # noqa: SIM118 (it is no dict)
                    entry = file.get_slice(name)
                    headers[name] = (tuple(entry.get_shape()), entry.get_dtype())
                    self._paths[name] = path
        for tensor in tensors(model):
            self._check(tensor, headers.pop(tensor.their_name, None))
        if model.tie_embeddings and headers.pop("lm_head.weight", None):
            self._check_tied()
        # Early versions of `transformers` saved RoPE's frequencies, which the config implies.
        if extra := sorted(name for name in headers if not name.endswith("rotary_emb.inv_freq")):
            raise UsageError(
                f"{self._label} has the tensor {extra[0]}, for which its config.json has no "
                "place. Use a model of a plain architecture; merge any adapter first."
            )

    def __call__(self, name: str, layer: int | None) -> np.ndarray:
        """A `portable.Read`. The array has the type that the file has."""
        tensor = HubTensor(name, layer, self._shapes[name])
        return tensor.ours(self._read(tensor.their_name))

    def _read(self, name: str) -> np.ndarray:
        # Opened anew each time: the pages of a mapped file count as ours until it is closed.
        with _open(self._paths[name]) as file:
            return file.get_tensor(name)

    def _check(self, tensor: HubTensor, header: tuple[tuple[int, ...], str] | None) -> None:
        name = tensor.their_name
        if header is None:
            raise UsageError(
                f"{self._label} lacks the tensor {name}, which its config.json implies. "
                "Fetch or save the model again."
            )
        if header[1] not in _TYPES:
            raise UsageError(
                f"{name} of {self._label} is stored as {header[1]}, which is not implemented. "
                f"Use weights in {', '.join(_TYPES)}."
            )
        if header[0] != tensor.their_shape:
            raise UsageError(
                f"{name} of {self._label} has the shape {header[0]}, but its config.json implies "
                f"{tensor.their_shape}. Use the config.json that came with these weights."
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


def _open(path: Path) -> Any:
    try:
        return safetensors.safe_open(path, framework="numpy")
    except (safetensors.SafetensorError, OSError) as error:
        raise UsageError(
            f"{path} is cut short or damaged ({first_line(error)}). Fetch it again; in a git "
            "clone, run `git lfs pull`."
        ) from error
