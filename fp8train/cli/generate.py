"""Continue prompts, or with --chat answer them, with a run or a Hugging Face model."""

import re
import sys
from typing import Any

from fp8train.cli.arguments import ModelCommand
from fp8train.hub import local_path
from fp8train.tracking.console import say

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def run(arguments: list[str]) -> int:
    parser = ModelCommand("generate", __doc__)
    parser.add("--prompt", "TEXT", "repeat it for several", action="append", default=[])
    parser.add("--prompts", "FILE", "a prompt on each line; or rows, as for training")
    parser.add("--system", "TEXT", "a system message for each prompt that has none")
    parser.add("--chat", None, "ask each prompt through the chat template")
    parser.add("--max-tokens", "N", "new tokens for each prompt, at most (default: 128)")
    parser.add("--temperature", "X", "0, greedy; or 1 with --top-k or --top-p")
    parser.add("--top-k", "N", "draw from only so many of the likeliest tokens")
    parser.add("--top-p", "X", "draw from the likeliest tokens that hold this mass")
    parser.add("--seed", "N", "of the draws (default: 0)")
    parser.add("--stop", "TEXT", "also end at this text or token", action="append")
    parser.add("--ignore-eos", None, "do not end at the model's own stop tokens")
    parser.add("--cache", "TYPE", "bf16, the default, or fp8; under --precision fp32, float32")
    parser.add("--slots", "N", "prompts decoded together; by default up to 8")
    model, options = parser.read_model(arguments)
    prompts = options.pop("prompt")
    if "prompts" in options:
        prompts.append(local_path(options.pop("prompts")))
    if sys.stderr.isatty():
        print("loading and compiling...", file=sys.stderr)
    stream = _Stream(options["chat"], quiet=parser.as_json)
    model.generate(prompts, **options, on_step=stream.advance)

    job = stream.job
    completions = [
        {"prompt": prompt, "text": x.text, "tokens": x.request.tokens, "stopped": x.stopped}
        for prompt, x in zip(job.prompts, job.completions, strict=True)
    ]
    figures = {"tokens_per_second": job.speed, "cache_bytes": job.engine.cache_bytes}
    speed = f"{job.speed:,.1f} tokens/s"
    parser.show({"completions": completions, **figures}, lambda _: print(speed, file=sys.stderr))
    return 0


class _Stream:
    """Prints the completions in order, each as it grows. Later ones wait their turn."""

    def __init__(self, chat: bool, quiet: bool) -> None:
        self._chat, self._quiet = chat, quiet
        self._index = self._shown = 0  # the completion whose turn it is, and its characters so far

    def advance(self, job: Any) -> None:
        self.job, count = job, len(job.prompts)
        while self._index < count and not self._quiet:
            prompt, completion = job.prompts[self._index], job.completions[self._index]
            text = (f"> {prompt}\n" * (count > 1) if self._chat else prompt) + completion.text
            new, self._shown = text[self._shown :], max(len(text), self._shown)
            if sys.stdout.isatty():  # A model's text must not steer the terminal.
                new = _CONTROL.sub(lambda match: repr(match[0])[1:-1], new)
            say(new, end="")
            if not completion.request.done:
                return
            self._index, self._shown = self._index + 1, 0
            say("\n" * (self._index < count))
