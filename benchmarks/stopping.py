"""Counts the answers that stop: from a LoRA run on conversations, and from each of its exports."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

from benchmarks import reference
from fp8train.data.readers.piece import Piece
from fp8train.decoding.sampling import Sampling
from fp8train.inference.complete import Job
from fp8train.inference.export import export
from fp8train.inference.runner import Runner
from fp8train.inference.source import open_source

TEMPERATURE, MOST_TOKENS = 0.7, 32


def stops_here(run: str, prompts: list[str]) -> int:
    runner, pieces = Runner(open_source(run)), [Piece.asking(text, text) for text in prompts]
    job = Job(runner, pieces, MOST_TOKENS, Sampling(TEMPERATURE), chat=True, slots=len(prompts))
    job.run()
    return sum(completion.stopped for completion in job.completions)


def stops_in(folder: Path, prompts: list[str]) -> int:
    """It knows the template and the stop tokens only from the export's own files."""
    adapter = (folder / "adapter_config.json").exists()
    load: Any = peft.AutoPeftModelForCausalLM.from_pretrained if adapter else reference.model
    model, tokenizer = load(folder), reference.tokenizer(folder)
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "left"
    settings: Any = transformers.GenerationConfig.from_pretrained(folder)
    settings.update(do_sample=True, temperature=TEMPERATURE, top_k=0, max_new_tokens=MOST_TOKENS)
    settings.pad_token_id = tokenizer.pad_token_id
    chats = [[{"role": "user", "content": text}] for text in prompts]
    how = {"add_generation_prompt": True, "padding": True, "return_tensors": "pt"}
    inputs = tokenizer.apply_chat_template(chats, return_dict=True, **how)
    torch.manual_seed(0)
    answers = model.generate(**inputs, generation_config=settings)[:, inputs.input_ids.shape[1] :]
    return int(torch.isin(answers, torch.tensor(settings.eos_token_id)).any(1).sum())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("--prompt", default="Bed {}?", help="{} stands for a number")
    parser.add_argument("--answers", type=int, default=16)
    args = parser.parse_args()
    prompts = [args.prompt.format(number) for number in range(args.answers)]
    print(f"generate: {stops_here(args.run, prompts)} of {len(prompts)} stop")
    for name, dtype in {"merged": None, "merged, in fp8": "fp8", "adapter": None}.items():
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch, "model")
            export(open_source(args.run), str(folder), dtype, adapter=name == "adapter")
            print(f"{name}: {stops_in(folder, prompts)} of {len(prompts)} stop")


if __name__ == "__main__":
    main()
