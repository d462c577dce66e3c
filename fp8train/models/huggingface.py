"""Reads a Hugging Face model's weights, or a PEFT adapter's over them, in our stored form."""

import collections
import functools
from dataclasses import replace
from typing import Any

import numpy as np

from fp8train.config.model import ModelConfig
from fp8train.errors import UsageError, warn
from fp8train.hub import ModelFiles
from fp8train.models.carried import Carried
from fp8train.models.hub_config import text_config
from fp8train.models.hub_tensors import HubTensor, tensors
from fp8train.models.peft_adapter import PeftAdapter
from fp8train.models.peft_files import PeftFiles
from fp8train.models.transformer import stored_parts
from fp8train.models.weight_files import EMBEDDING, HEAD, WIDE_TYPES, WeightFiles

_OTHER_HEADS = ("v_head.", "score.", "classifier.")  # No logit depends on them.


class Safetensors:
    """A model's weight files, checked against its config. Reads one tensor at a time.

    An adapter is merged in. Unless `merged`, its updates of the projections are left out.
    """

    def __init__(self, files: ModelFiles, model: ModelConfig, *, merged: bool = True) -> None:
        peft, files = PeftFiles(files) if files.base else None, files.base or files
        self._rows, self._merged = model.vocab_size or 0, merged
        self._files = weights = WeightFiles(files, peft.replaced if peft else None)
        if model.tie_embeddings and HEAD in weights.entries:
            weights.entries.setdefault(EMBEDDING, weights.entries[HEAD])
        if peft and peft.unties and not model.tie_embeddings:
            tied = WeightFiles(files).entries
            for name in {EMBEDDING, HEAD} - weights.entries.keys():
                weights.entries[name] = tied.get(EMBEDDING) or tied[HEAD]
        rows = (peft and peft.table_rows) or text_config(files.json("config.json")).get(
            "vocab_size"
        )
        if isinstance(rows, int) and 0 < rows < self._rows:  # It grows for its tokenizer.
            model = replace(model, vocab_size=rows)
        self._parts, self.carried = stored_parts(model), Carried.of(files, weights, model)
        self._read = functools.lru_cache(1)(weights.read)  # Several parts may lie in one tensor.
        self._tensors = collections.defaultdict[Any, list[HubTensor]](list)  # one for each expert
        stacked = any(name.endswith(".experts.down_proj") for name in weights.entries)
        unused = weights.entries.keys() - set(self.carried.names if self.carried else ())
        for tensor in sorted(
            tensors(model, stacked=stacked), key=lambda x: (x.expert or 0, x.name)
        ):
            self._check(tensor)
            unused.discard(tensor.name)
            for part in tensor.parts:
                self._tensors[part.name, tensor.layer].append(tensor)
        if model.tie_embeddings and HEAD in unused:
            self._check_tied()
        for name in sorted(unused - {HEAD}):
            self._check_unused(name)
        self.adapter = PeftAdapter(peft, model) if peft else None

    def __call__(self, name: str, layer: int | None) -> np.ndarray:
        """Read one of our stored arrays, or one layer of it, in the type that the file has.

        One that is quantized comes dequantized. Each row that a table gains is the others' mean.
        """
        some, part = self._tensors[name, layer], self._parts[name]
        arrays = [tensor.ours(self._read(tensor.name), part) for tensor in some]
        array = arrays[0] if some[0].expert is None else np.stack(arrays)
        if self.adapter and (self._merged or part.role != "matrix"):
            array = self.adapter.updated(array, part, layer)
        axis = part.axes.index("vocab") if "vocab" in part.axes else None
        if axis is not None and (more := self._rows - array.shape[axis]):
            mean = array.mean(axis, np.float64, keepdims=True).astype(array.dtype)
            array = np.concatenate([array, mean.repeat(more, axis)], axis)
        return self.adapter.with_rows(array, name) if self.adapter else array

    def input_scale(self, name: str, layer: int | None, dtype: str) -> np.ndarray:
        """Return `WeightFiles.input_scale` for a layer of one of our arrays, by any expert."""
        some, part = self._tensors[name, layer], self._parts[name]
        found = np.array([self._files.input_scale(tensor.name, dtype) for tensor in some], "f4")
        return np.resize(found, part.shape[: part.by_expert])  # One tensor may hold all experts.

    def _check(self, tensor: HubTensor) -> None:
        name, label = tensor.name, self._files.label
        if (entry := self._files.entries.get(name)) is None:
            raise UsageError(
                f"{label} lacks the tensor {name}, which its config.json implies. "
                "Fetch or save the model again."
            )
        if entry.dtype not in WIDE_TYPES and not self._files.is_quantized(name):
            raise UsageError(
                f"{name} of {label} is stored as {entry.dtype}, which is not implemented. "
                f"Use weights in {', '.join(WIDE_TYPES)}, or in FP8 or NVFP4 with a "
                "quantization_config."
            )
        if entry.shape != tensor.shape:
            raise UsageError(
                f"{name} of {label} has the shape {entry.shape}, but its config.json implies "
                f"{tensor.shape}. Use the config.json that came with these weights."
            )

    def _check_unused(self, name: str) -> None:
        # Early versions of `transformers` saved RoPE's frequencies, which the config implies.
        if name.endswith("rotary_emb.inv_freq") or 0 in self._files.entries[name].shape:
            return
        if not name.startswith(_OTHER_HEADS):
            raise UsageError(
                f"{self._files.label} has the tensor {name}, for which its config.json has no "
                "place. Use a model of a plain architecture; merge any adapter first."
            )
        warn(f"{name} of {self._files.label} is another head, and is not used.", once=True)

    def _check_tied(self) -> None:
        if not np.array_equal(self._files.read(HEAD), self._files.read(EMBEDDING)):
            raise UsageError(
                f"the config.json of {self._files.label} has tie_word_embeddings, but its "
                "lm_head.weight differs from its embedding. Download it, and give its folder."
            )
