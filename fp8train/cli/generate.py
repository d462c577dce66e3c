"""Continue prompts, or with --chat answer them, with a run or a Hugging Face model."""

import argparse
import contextlib
import json
import re
import sys
from collections.abc import Sequence
from typing import Annotated, Any

from fp8train.cli.arguments import SourceParser
from fp8train.config.parse import Count, CountOrZero, NonNegative, Range
from fp8train.data.readers.fields import as_text, clean
from fp8train.data.readers.piece import Message, Piece
from fp8train.data.readers.prompts import read_prompts
from fp8train.errors import UsageError
from fp8train.hub import local_path
from fp8train.tracking.console import say

_Mass = Annotated[float, Range(lambda x: 0 < x <= 1, "above 0, and at most 1")]
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def run(arguments: list[str]) -> int:
    args = _parser().read(arguments)
    prompts = _prompts(args)
    if (args.top_k or args.top_p is not None) and args.temperature == 0:
        raise UsageError("--top-k and --top-p shape a draw, and --temperature 0 draws nothing.")
    if "" in args.stop:
        raise UsageError("--stop is empty, so it would end every text at once. Give some text.")

    from fp8train.inference.complete import Job, Options
    from fp8train.inference.runner import Runner
    from fp8train.inference.sampling import Sampling
    from fp8train.inference.source import open_source

    draws = args.top_k or args.top_p
    temperature = float(bool(draws)) if args.temperature is None else args.temperature
    sampling = Sampling(temperature, args.top_k, args.top_p or 1.0)
    shared = ("seed", "chat", "stop", "ignore_eos", "cache", "slots")
    options = Options(args.max_tokens, sampling, **{key: getattr(args, key) for key in shared})
    runner = Runner(open_source(args.source, args.step, args.base), args.precision, args.mesh)
    if sys.stderr.isatty():
        print("loading and compiling...", file=sys.stderr)
    job = Job(runner, prompts, options)

    texts = [as_text(prompt.messages[-1].content) for prompt in prompts]
    if not args.json:
        speed = job.run(_Stream(texts, job.completions, args.chat).advance)
        print(f"{speed:,.1f} tokens/s", file=sys.stderr)
        return 0
    speed = job.run()
    completions = [
        {"prompt": prompt, "text": x.text, "tokens": x.request.tokens, "stopped": x.stopped}
        for prompt, x in zip(texts, job.completions, strict=True)
    ]
    figures = {"tokens_per_second": speed, "cache_bytes": job.engine.cache_bytes}
    say(json.dumps({"completions": completions, **figures}, indent=2))
    return 0


def _parser() -> SourceParser:
    parser = SourceParser("generate", __doc__)
    add = parser.add_argument
    add("--prompt", metavar="TEXT", action="append", default=[], help="repeat it for several")
    add("--prompts", metavar="FILE", help="a prompt on each line; or rows, as for training")
    add("--system", metavar="TEXT", help="a system message for each prompt that has none")
    add("--chat", action="store_true", help="ask each prompt through the chat template")
    parser.add_number("--max-tokens", Count, 128, "new tokens for each prompt, at most")
    parser.add_number("--temperature", NonNegative, None, "0, greedy; or 1 with --top-k or --top-p")
    parser.add_number("--top-k", Count, None, "draw from only so many of the likeliest tokens")
    parser.add_number("--top-p", _Mass, None, "draw from the likeliest tokens that hold this mass")
    parser.add_number("--seed", CountOrZero, 0, "of the draws")
    add(
        "--stop", metavar="TEXT", action="append", default=[], help="also end at this text or token"
    )
    add("--ignore-eos", action="store_true", help="do not end at the model's own stop tokens")
    add("--cache", choices=["bf16", "fp8"], help="by default bf16; under --precision fp32, float32")
    parser.add_number("--slots", Count, None, "prompts decoded together; by default up to 8")
    parser.add_running()
    return parser


def _prompts(args: argparse.Namespace) -> list[Piece]:
    prompts = [Piece.asking(clean(text), f"prompt {n}") for n, text in enumerate(args.prompt, 1)]
    if args.prompts is not None:
        prompts += read_prompts(local_path(args.prompts))
    if not prompts:
        raise UsageError("there is no prompt. Pass --prompt TEXT, or --prompts FILE.")
    system = (Message("system", clean(args.system)),) if args.system else ()
    return [
        x if x.messages[0].role == "system" else x._replace(messages=system + x.messages)
        for x in prompts
    ]


class _Stream:
    """Prints the completions in order, each as it grows. Later ones wait their turn."""

    def __init__(self, prompts: list[str], completions: Sequence[Any], chat: bool) -> None:
        heads = [f"> {p}\n" * (len(prompts) > 1) if chat else p for p in prompts]
        self._left = list(zip(heads, completions, strict=True))[::-1]
        self._shown = 0

    def advance(self) -> None:
        while self._left:
            head, completion = self._left[-1]
            text = head + completion.text
            self._write(text[self._shown :])
            self._shown = max(len(text), self._shown)
            if not completion.request.done:
                return
            self._left.pop()
            self._write("\n\n" if self._left else "\n")
            self._shown = 0

    def _write(self, text: str) -> None:
        if sys.stdout.isatty():  # A model's text must not steer the terminal.
            text = _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)
        with contextlib.suppress(BrokenPipeError):
            print(text, end="", flush=True)
