"""Holds a LoRA run to PEFT and `transformers`, in float32, by way of its exports.

It takes a run over a Hugging Face model, and a text. It needs the `reference` extra.
"""

import argparse
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
import peft
import torch
import transformers

from benchmarks import reference
from fp8train.data.readers.piece import Piece
from fp8train.inference.complete import Job
from fp8train.inference.export import export
from fp8train.inference.peft import PeftExport
from fp8train.inference.runner import Runner
from fp8train.inference.source import Source, open_source
from fp8train.models.stored import reader

Passes = tuple[np.ndarray, dict[str, np.ndarray]]
"""The logits, and each adapter matrix's gradient under PEFT's name."""


def ours(source: Source, tokens: Sequence[int]) -> Passes:
    runner, rows = Runner(source, "fp32"), jax.numpy.int32([tokens])
    skeleton, weights, _ = runner.whole_model(runner.blueprint)

    @jax.jit
    def passes(trained: dict[str, jax.Array], frozen: dict[str, jax.Array]) -> Any:
        def loss(trained: dict[str, jax.Array]) -> jax.Array:
            return skeleton.assemble(trained | frozen, {})(rows).mean(1)[0]

        model = skeleton.assemble(trained | frozen, {})
        return model.ends.logits(model.hidden(rows)[0][0]), skeleton.split(jax.grad(loss)(trained))

    trained = {name: weights.pop(name) for name in skeleton.parameters}
    logits, grads = jax.device_get(passes(trained, weights))
    named = PeftExport(source, source.model).tensors(reader(grads, runner.load()[0]))
    return logits, {name: x for name, x in named if ".lora_" in name}


def load_adapter(folder: Path) -> Any:
    """The base that the adapter's config names, with the adapter on it."""
    config = peft.PeftConfig.from_pretrained(str(folder))
    base = transformers.AutoModelForCausalLM.from_pretrained(
        config.base_model_name_or_path, revision=config.revision, dtype=torch.float32
    )
    return peft.PeftModel.from_pretrained(base, str(folder), is_trainable=True).eval()


def theirs(model: Any, tokens: Sequence[int]) -> Passes:
    found = model(torch.tensor([tokens]), labels=torch.tensor([tokens]))
    found.loss.backward()
    trained = ((name, x) for name, x in model.named_parameters() if x.requires_grad)
    grads = {name.replace(".default", ""): x.grad.numpy() for name, x in trained}
    return found.logits[0].detach().numpy(), grads


def agreement(run: Path, text: str, new_tokens: int, scratch: Path) -> dict[str, Any]:
    """The largest errors, and each side's greedy tokens."""
    source = open_source(str(run))
    export(source, str(scratch / "adapter"), None, adapter=True)
    export(source, str(scratch / "merged"), None)
    tokens = reference.tokenizer(scratch / "adapter")(text)["input_ids"]
    model = load_adapter(scratch / "adapter")
    (logits, grads), (wanted, slopes) = ours(source, tokens), theirs(model, tokens)
    if grads.keys() != slopes.keys():
        raise ValueError(f"only one side has {sorted(grads.keys() ^ slopes.keys())[0]}")
    errors = optax.tree.sub(grads, slopes)
    job = Job(Runner(source, "fp32"), [Piece.asking(text, "the text")], new_tokens)
    job.run()
    ids = torch.tensor([tokens])
    options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": new_tokens}
    with model.disable_adapter():
        unadapted = model(ids).logits[0].detach().numpy()
    return {
        "logits": float(np.abs(logits - wanted).max()),
        "adapter's effect on the logits": float(np.abs(unadapted - wanted).max()),
        "gradients": max(float(np.abs(x).max()) for x in errors.values()),
        "gradients, relative in the L2 norm": float(
            optax.tree.norm(errors) / optax.tree.norm(slopes)
        ),
        "the worst matrix's, over its largest element": max(
            float(np.abs(errors[name]).max() / np.abs(x).max()) for name, x in slopes.items()
        ),
        "ours": job.completions[0].request.tokens,
        "PEFT": model.generate(ids, do_sample=False, **options)[0, len(tokens) :].tolist(),
        "merged": reference.greedy(scratch / "merged", tokens, new_tokens),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("text")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name, value in agreement(args.run, args.text, 32, Path(scratch)).items():
            print(f"{name}: {value}")


if __name__ == "__main__":
    main()
