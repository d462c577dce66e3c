"""`Carried`: what an export takes over, untrained, from the model that it began as."""

import json
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from fp8train.config.model import ModelConfig
from fp8train.errors import Failure, first_line
from fp8train.files import write_atomically
from fp8train.hub import SINGLE, ModelFiles
from fp8train.models.family import without
from fp8train.models.hub_config import family_of, text_config
from fp8train.models.hub_rope import with_rope
from fp8train.models.weight_files import EMBEDDING, HEAD, WeightFiles, is_nested

_NAMING = "fp8train_naming"  # in the config.json of a run's copy, which lacks the text model
_PROCESSOR = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
_LEGACY_TEMPLATE = "chat_template.json"  # the processor's
_STALE = ("auto_map", "quantization_config", "compression_config", "transformers_weights", _NAMING)
_NOT_OURS = ("num_nextn_predict_layers", "rope_scaling", "rope_parameters")  # or not wholly
_OF_TEXT = ("model.layers.", "model.embed_tokens", "model.norm.", "lm_head.")


class Naming(NamedTuple):
    """How a model's files name the tensors of its text model."""

    trunk: str = "model."
    head: str = "lm_head."
    stacked: bool = False  # whether a layer's experts lie together

    def __call__(self, plain: str) -> str:
        own = "lm_head." if plain.startswith("lm_head.") else "model."
        return (self.trunk if own == "model." else self.head) + plain.removeprefix(own)


class Carried:
    """Any towers for vision or audio, any layers for multi-token prediction, and their settings."""

    def __init__(self, files: ModelFiles, weights: WeightFiles, model: ModelConfig) -> None:
        self._files, self._weights, self._layers = files, weights, model.layers
        self._config = config = files.json("config.json")
        self.nested, family = text_config(config) is not config, family_of(text_config(config))[1]
        self.model_type = family.model_type

        def is_carried(name: str) -> bool:
            text = is_nested(weights.entries[name].name) or name.startswith(_OF_TEXT)
            return (self.nested and not text) or family.carries(model, name)

        self.names = list(filter(is_carried, weights.entries))
        self.naming = Naming(*config[_NAMING]) if _NAMING in config else self._naming()

    @classmethod
    def of(cls, files: ModelFiles, weights: WeightFiles, model: ModelConfig) -> "Carried | None":
        """Return what these files have beside the text model, or None if they have nothing."""
        found = cls(files, weights, model)
        return found if found.nested or found.names else None

    @classmethod
    def kept_in(cls, folder: Path, model: ModelConfig) -> "Carried | None":
        """Open the copy that `keep` has made, if there is one."""
        if not folder.is_dir():
            return None
        return cls(files := ModelFiles(str(folder)), WeightFiles(files), model)

    def keep(self, folder: Path) -> None:
        """Copy all of it to a new folder, so that it outlasts the original."""
        stored = (entry for name in self.names for entry in self._weights.stored(name))
        folder.mkdir()
        try:
            safetensors.numpy.save_file({x.name: x.read() for x in stored}, folder / SINGLE)
        except safetensors.SafetensorError as error:
            raise Failure(f"could not write {folder / SINGLE}: {first_line(error)}.") from error
        (folder / SINGLE).chmod(folder.stat().st_mode & 0o666)  # safetensors makes it private.
        own = {_NAMING: self.naming, "quantization_config": self._weights.quantization}
        write_atomically(folder / "config.json", json.dumps(without(self._config, *_STALE) | own))
        self.copy_processor(folder, template=True)

    def tensors(self, dtype: Any) -> Iterator[tuple[str, np.ndarray]]:
        """Yield each tensor as it is, but for one that is quantized, which comes in `dtype`."""
        for name in self.names:
            array, stored = self._weights.read(name), self._weights.entries[name].name
            yield stored, array.astype(dtype) if self._weights.is_quantized(name) else array

    def modules(self) -> list[str]:
        """Return the name of each tower, and of each layer that the text model does not use."""
        roots = (re.match(r"(?:model\.)?(layers\.([0-9]{1,9})|[^.]+)", name) for name in self.names)
        return sorted({x[1] for x in roots if x and int(x[2] or self._layers) >= self._layers})

    def around(self, own: dict[str, Any]) -> dict[str, Any]:
        """Return the original config.json, with `own` as that of its text model."""
        outer = without(self._config, *_STALE)
        text = without(outer["text_config"] if self.nested else outer, *_STALE)
        unset = [key for key, x in own.items() if key.endswith("_token_id") and x is None]
        text = with_rope(text, own) | without(own, *_NOT_OURS, *unset)
        if not self.nested:
            return text
        both = ("tie_word_embeddings", "dtype", "torch_dtype", "quantization_config")
        outer |= {key: text[key] for key in both if key in text}
        outer["architectures"] = [family_of(own)[1].towers[outer["model_type"]]]
        return outer | {"text_config": without(text, "architectures", "quantization_config")}

    def copy_processor(self, folder: Path, *, template: bool) -> None:
        """Copy the processor's files, and its chat `template` if that is wanted."""
        for name in (*_PROCESSOR, *[_LEGACY_TEMPLATE] * template) if self.nested else ():
            if path := self._files.find_optional(name):
                shutil.copyfile(path, folder / name)

    def _naming(self) -> Naming:
        entries = self._weights.entries
        if not (self.nested and EMBEDDING in entries):
            return Naming()
        trunk = entries[EMBEDDING].name.removesuffix(EMBEDDING.removeprefix("model."))
        head = entries[HEAD].name.removesuffix("weight") if HEAD in entries else "lm_head."
        return Naming(trunk, head, any(name.endswith(".experts.down_proj") for name in entries))
