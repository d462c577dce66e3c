"""A LoRA run's adapters in PEFT's format."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from fp8train.errors import UsageError, warn
from fp8train.inference.source import Source
from fp8train.models.family import Family
from fp8train.models.huggingface import HubTensor
from fp8train.models.lora import DOWN, UP, Lora
from fp8train.models.stored import Read
from fp8train.models.token_rows import ROWS
from fp8train.models.transformer import stored_parts

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_NAMES = {DOWN: "lora_A", UP: "lora_B"}


class PeftExport:
    """A run's adapters, and any tokens' trained rows, as PEFT names and describes them."""

    def __init__(self, source: Source) -> None:
        if not (isinstance(source.tuning, Lora) and source.base):
            raise UsageError("--adapter needs a run that was trained with lora.rank. Drop it.")
        self._lora, self._base = source.tuning.settings, source.base
        self._parts = stored_parts(source.model, source.tuning)
        self._adapted = [name for name in self._parts if name + DOWN in self._parts]
        self._tables = {rows: table for table, rows in ROWS.items() if rows in self._parts}

    def tensors(self, family: Family) -> Iterator[HubTensor]:
        """Yield each adapter's two matrices, in each layer, and then any tokens' rows."""
        for name in self._adapted:
            part = self._parts[name]
            experts = range(part.shape[0]) if part.by_expert else [None]
            for layer, expert, end in itertools.product(part.indices, experts, _NAMES):
                module = f"base_model.model.{family.names[name].format(layer, expert)}"
                theirs = f"{module}.{_NAMES[end]}.weight"
                yield HubTensor(self._parts[name + end], layer, theirs, expert)
        for rows, table in self._tables.items():
            name = f"base_model.model.{family.names[table]}.token_adapter.trainable_tokens_delta"
            yield HubTensor(self._parts[rows], None, name)

    def reader(self, read: Read) -> Read:
        """Adapt `read` to `tensors`. Despite their name, PEFT's deltas hold the whole rows."""

        def one(name: str, layer: int | None) -> Any:
            if name not in self._tables:
                return read(name, layer)
            table, ids = read(self._tables[name], None), np.array(self._lora.tokens)
            frozen = table[:, ids].T if self._tables[name] == "head" else table[ids]
            return frozen.astype(np.float32) + read(name, None)

        return one

    def config(self, family: Family) -> dict[str, Any]:
        """Return the adapter's config. A base from the Hub is named with its commit."""
        own = self._lora.identity()["lora"]
        name, revision = self._base.record.get("pretrained"), None
        if not name:
            warn(
                f"the base, {self._base}, is no Hugging Face model, so the adapter names none. "
                "Without --adapter, the export holds both."
            )
        elif not name.startswith("/"):
            name, _, revision = name.partition("@")
        rows = {family.names[x].rpartition(".")[2]: own["tokens"] for x in self._tables.values()}
        if rows:
            warn(
                f"the adapter holds the rows of {len(own['tokens']):,} tokens. Load it with "
                "AutoPeftModelForCausalLM, and give generate its GenerationConfig. To serve it, "
                "export it without --adapter."
            )
        return ({"trainable_token_indices": rows} if rows else {}) | {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": name,
            "revision": revision or None,
            "r": own["rank"],
            "lora_alpha": int(own["alpha"]) if own["alpha"] % 1 == 0 else own["alpha"],
            "lora_dropout": 0.0,
            "bias": "none",
            "target_modules": [family.names[x].rpartition(".")[2] for x in self._adapted],
            "inference_mode": True,
        }
