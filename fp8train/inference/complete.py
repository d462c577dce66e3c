"""Completes prompts with a source."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fp8train.data.readers.piece import Piece
from fp8train.inference.runner import Runner
from fp8train.inference.sampling import Sampling
from fp8train.inference.scheduler import compile_for, decode
from fp8train.inference.text import Completion, prompt_ids

log = logging.getLogger(__name__)

SLOTS = 8  # unless the caller says


@dataclass(frozen=True)
class Options:
    max_tokens: int
    sampling: Sampling = Sampling()  # noqa: RUF009 (it is frozen)
    seed: int = 0
    chat: bool = False
    stop: Sequence[str] = ()  # texts, or special tokens
    ignore_eos: bool = False
    cache: str | None = None
    slots: int | None = None


class Job:
    """Checks the prompts, then loads the model and compiles."""

    def __init__(self, runner: Runner, prompts: Sequence[Piece], options: Options) -> None:
        source, tokenizer = runner.source, runner.source.text.tokenizer
        context = source.model.longest
        template = source.text.template() if options.chat else None
        if template and not tokenizer.settings.get("chat_template"):
            log.warning(f"this model has no chat template, so --chat uses {template.label}.")
        if source.chatted and not template:
            log.warning("this run learned conversations. --chat asks it as it was trained.")
        encoded = [prompt_ids(prompt, tokenizer, template, source.model) for prompt in prompts]

        stop_ids = set(() if options.ignore_eos else source.text.stop_ids(template))
        stop_ids |= {tokenizer.special[x] for x in options.stop if x in tokenizer.special}
        stop_texts = [x for x in options.stop if x not in tokenizer.special]
        self.completions = [
            Completion(tokenizer, ids, options.max_tokens, stop_ids, stop_texts) for ids in encoded
        ]
        self.engine, self._weights = runner.engine(
            min(options.slots or SLOTS, len(prompts)),
            max(map(len, encoded)) + options.max_tokens,
            options.cache,
            sampling=options.sampling,
            seed=options.seed,
        )
        self._context = context
        self._requests = [completion.request for completion in self.completions]
        compile_for(self.engine, self._weights, self._requests)

    def run(self, after_step: Callable[[], None] = lambda: None) -> float:
        """Fill in `completions`. Returns the new tokens a second, the prompts' time included."""
        began = time.perf_counter()
        for _ in decode(self.engine, self._weights, self._requests):
            after_step()
        seconds = time.perf_counter() - began
        if any(len(r.prompt) + len(r.tokens) - 1 > self._context for r in self._requests):
            log.warning(
                f"the text outgrew the model's context, so each later token saw only the last "
                f"{self._context:,}."
            )
        return sum(len(request.tokens) for request in self._requests) / seconds
