"""Completes a list of prompts with a model."""

import time
from collections.abc import Callable, Sequence

from fp8train.data.readers.fields import as_text
from fp8train.data.readers.piece import Piece
from fp8train.decoding.sampling import Sampling
from fp8train.decoding.scheduler import compile_for, decode
from fp8train.errors import warn
from fp8train.inference.runner import Runner
from fp8train.inference.text import Completion, prompt_ids

SLOTS = 8  # unless the caller says


class Job:
    """Some prompts and their completions. Making one checks them, loads the model and compiles."""

    def __init__(
        self,
        runner: Runner,
        prompts: Sequence[Piece],
        max_tokens: int,
        sampling: Sampling = Sampling(),  # noqa: B008 (it is frozen)
        seed: int = 0,
        chat: bool = False,
        stop: Sequence[str] = (),  # texts, or special tokens
        ignore_eos: bool = False,
        cache: str | None = None,
        slots: int | None = None,
    ) -> None:
        source, tokenizer = runner.source, runner.source.text.tokenizer
        template = source.text.template() if chat else None
        if template and not tokenizer.settings.get("chat_template"):
            warn(f"this model has no chat template, so --chat uses {template.label}.")
        if source.chatted and not template:
            warn("this run learned conversations. --chat asks it as it was trained.")
        encoded = [prompt_ids(prompt, tokenizer, template, source.model) for prompt in prompts]

        ends = () if ignore_eos else source.text.stop_ids(template)
        self.completions = [Completion(tokenizer, ids, max_tokens, ends, stop) for ids in encoded]
        slots, longest = min(slots or SLOTS, len(prompts)), max(map(len, encoded)) + max_tokens
        self.engine, self._weights = runner.engine(
            slots, longest, cache, sampling=sampling, seed=seed
        )
        self.prompts = [as_text(prompt.messages[-1].content) for prompt in prompts]
        self._context = source.model.longest
        self._requests = [completion.request for completion in self.completions]
        compile_for(self.engine, self._weights, self._requests)

    def run(self, on_step: Callable[["Job"], object] = lambda job: None) -> None:
        """Fill in `completions`, and `speed`: new tokens a second, the prompts' time included."""
        began = time.perf_counter()
        for _ in decode(self.engine, self._weights, self._requests):
            on_step(self)
        self.speed = sum(len(r.tokens) for r in self._requests) / (time.perf_counter() - began)
        if any(len(r.prompt) + len(r.tokens) - 1 > self._context for r in self._requests):
            warn(
                f"the text outgrew the model's context, so each later token saw only the last "
                f"{self._context:,}."
            )
