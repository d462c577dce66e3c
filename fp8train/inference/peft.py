"""A LoRA run's adapters in PEFT's format."""

import logging
from collections.abc import Iterator
from typing import Any

import numpy as np

from fp8train.inference.source import Source
from fp8train.models.family import Family
from fp8train.models.huggingface import HubTensor
from fp8train.models.lora import DOWN, UP
from fp8train.models.stored import STACK, Read
from fp8train.models.token_rows import ROWS
from fp8train.models.transformer import stored_parts

log = logging.getLogger(__name__)

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_NAMES = {DOWN: "lora_A", UP: "lora_B"}


def tensors(source: Source, family: Family) -> Iterator[HubTensor]:
    """Each adapter's two matrices, in each layer, and any tokens' rows, as PEFT names them."""
    assert source.lora
    parts = stored_parts(source.model, source.lora)
    for name in _adapted(source):
        for layer in range(source.model.layers):
            for expert in range(parts[name].shape[0]) if parts[name].by_expert else [None]:
                module = f"base_model.model.{family.names[name].format(layer, expert)}"
                for ours, theirs in _NAMES.items():
                    yield HubTensor(parts[name + ours], layer, f"{module}.{theirs}.weight", expert)
    for table in _tables(source):
        name = f"base_model.model.{family.names[table]}.token_adapter.trainable_tokens_delta"
        yield HubTensor(parts[ROWS[table]], None, name)


def reader(source: Source, read: Read) -> Read:
    """`read`, for `tensors`. Despite their name, PEFT's tensors of tokens hold the whole rows."""
    assert source.lora
    tables, ids = {ROWS[table]: table for table in _tables(source)}, np.array(source.lora.tokens)

    def one(name: str, layer: int | None) -> Any:
        if name not in tables:
            return read(name, layer)
        table = read(tables[name], None)
        frozen = table[:, ids].T if tables[name] == "head" else table[ids]
        return frozen.astype(np.float32) + read(name, None)

    return one


def _tables(source: Source) -> list[str]:
    """The stored names of the tables that have trained rows."""
    if not (source.lora and source.lora.tokens):
        return []
    return ["embedding"] if source.model.tie_embeddings else list(ROWS)


def _adapted(source: Source) -> list[str]:
    """The stored names of the projections that have adapters."""
    assert source.lora
    mlp = "mlp.experts." if source.model.experts else "mlp."
    return [STACK + site.replace("mlp.", mlp) for site in source.lora.adapted]


def config_of(source: Source, family: Family) -> dict[str, Any]:
    """The adapter's config. A base from the Hub is named with the commit that was trained over."""
    assert source.lora and source.base
    own, name, revision = source.lora.identity()["lora"], source.base.record.get("pretrained"), None
    if not name:
        log.warning(
            f"the base, {source.base}, is no Hugging Face model, so the adapter names none. "
            "Without --adapter, the export holds both."
        )
    elif not name.startswith("/"):
        name, _, revision = name.partition("@")
    rows = {family.names[x].rpartition(".")[2]: own["tokens"] for x in _tables(source)}
    if rows:
        log.warning(
            f"the adapter holds the rows of {len(own['tokens']):,} tokens. Load it with "
            "AutoPeftModelForCausalLM, and give generate its GenerationConfig. To serve it, export "
            "it without --adapter."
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
        "target_modules": [family.names[name].rpartition(".")[2] for name in _adapted(source)],
        "inference_mode": True,
    }
