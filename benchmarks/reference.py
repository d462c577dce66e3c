"""`transformers`, as the independent reference. It needs the `reference` extra."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


@functools.lru_cache(1)
def model(source: str | Path, dtype: str = "float32") -> Any:
    loaded, report = transformers.AutoModelForCausalLM.from_pretrained(
        source, dtype=getattr(torch, dtype), output_loading_info=True
    )
    if any(report.values()):
        raise ValueError(f"{source} did not load cleanly: {report}")
    return loaded.requires_grad_(False)


def tokenizer(source: str | Path) -> Any:
    return transformers.AutoTokenizer.from_pretrained(source)


def logits(source: str | Path, tokens: Sequence[int]) -> np.ndarray:
    return model(source)(torch.tensor([tokens])).logits[0].numpy()


def loss(source: str | Path, tokens: Sequence[int]) -> float:
    return float(model(source)(torch.tensor([tokens]), labels=torch.tensor([tokens])).loss)


def greedy(source: str | Path, prompt: Sequence[int], count: int) -> list[int]:
    """The new tokens, under the model's own generation settings."""
    ids = torch.tensor([prompt])
    options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": count, "do_sample": False}
    return model(source).generate(ids, **options)[0, len(prompt) :].tolist()
