"""Serves a model to EleutherAI's lm-evaluation-harness, which has the tasks and their metrics."""

import collections
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from fp8train.data import flags
from fp8train.data.rows import pack, padded_batches
from fp8train.decoding.engine import bucket
from fp8train.decoding.sampling import Sampling
from fp8train.decoding.scheduler import decode
from fp8train.errors import Failure, UsageError
from fp8train.inference.runner import Runner
from fp8train.inference.score import batch_shape
from fp8train.inference.text import Completion
from fp8train.models.loss import cross_entropy
from fp8train.tracking.console import progress

_SLOTS = 32


class HarnessModel(TemplateLM):
    """Answers the harness's requests as its own adapter for `transformers` does."""

    tokenizer_name = "fp8train"

    def __init__(self, runner: Runner, context: int, chat: bool) -> None:
        super().__init__()
        self._runner, self._context, self._text = runner, context, runner.source.text
        self._tokens, self._template = self._text.tokenizer, self._text.template() if chat else None

    @property
    def eot_token_id(self) -> int:
        return [*self._tokens.end, 0][0]

    @property
    def prefix_token_id(self) -> int:
        """The token before a text that has no context."""
        first = self._tokens.special.get(self._tokens.named("bos_token") or "")
        return self.eot_token_id if first is None else first

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        ids, start = self._tokens.ids(string), self._tokens.start
        return ids if add_special_tokens is False or ids[: len(start)] == start else start + ids

    def chat_template(self, chat_template: Any = False) -> str | None:
        return self._template.source if self._template else None

    def apply_chat_template(self, chat_history: Any, add_generation_prompt: bool = True) -> str:
        assert self._template
        text = self._template.render(chat_history, {}, prompt=add_generation_prompt)
        if add_generation_prompt:
            return text
        last = chat_history[-1]["content"].strip()  # The model goes on from there.
        return text[: text.rindex(last) + len(last)]

    def loglikelihood_rolling(self, requests: Any, disable_tqdm: bool = False) -> list[float]:
        windows = []
        for number, request in enumerate(requests):
            ids = self.tok_encode(request.args[0])
            own = get_rolling_token_windows(ids, self.prefix_token_id, self._context, 1)
            windows += [(number, *make_disjoint_window(window)) for window in own]
        totals = [0.0] * len(requests)
        for (number, *_), (total, _) in zip(
            windows, self._loglikelihood_tokens(windows), strict=True
        ):
            totals[number] += total
        return totals

    def _loglikelihood_tokens(self, requests: Any, **_: Any) -> list[tuple[float, bool]]:
        """Return each continuation's log-probability, and whether it is the greedy one."""
        documents = [self._document(context, rest) for _, context, rest in requests]
        length = bucket(max(map(len, documents), default=2) - 1)
        groups = pack(list(map(len, documents)), length + 1) if documents else []
        rows = (np.concatenate([documents[n] for n in group]) for group in groups)
        shape = batch_shape(self._runner, len(groups), length)
        sharding, waiting = self._runner.layout.sharding(("batch", None), shape), iter(groups)
        found: list[Any] = [None] * len(documents)
        with progress("texts scored", len(documents)) as advance:
            for batch, _lengths in padded_batches(rows, shape, flags.PADDING):
                terms = jax.device_get(self._terms(jax.device_put(batch, sharding)))
                if not np.isfinite(terms["loss"]).all():
                    raise Failure("the model's logits are not finite. Check its weights.")
                for nats, misses, group in zip(
                    terms["loss"], terms["missed"], waiting, strict=False
                ):
                    ends = np.cumsum([len(documents[n]) for n in group])
                    for n, end in zip(group, ends, strict=True):
                        own = slice(end - len(documents[n]), end - 1)
                        found[n] = -math.fsum(nats[own]), not misses[own].any()
                        advance()
        return found

    def generate_until(self, requests: Any, disable_tqdm: bool = False) -> list[str]:
        alike, completions = collections.defaultdict(list), []
        stops = self._text.stop_ids(self._template)
        for context, options in (request.args for request in requests):
            own = normalize_gen_kwargs(options)
            if (room := self._context - own["max_gen_toks"]) < 1:
                raise UsageError(
                    f"a task asks for {own['max_gen_toks']:,} new tokens, and the context is "
                    f"{self._context:,}. Raise --seq-len, if the model allows."
                )
            ids = self.tok_encode(context)[-room:] or [self.prefix_token_id]
            most = own["max_gen_toks"]
            completions.append(Completion(self._tokens, ids, most, stops, own["until"]))
            temperature = own.get("temperature") or 1.0 if own["do_sample"] else 0.0
            sampling = Sampling(temperature, own.get("top_k"), own.get("top_p") or 1.0)
            alike[sampling].append(completions[-1].request)
        with progress("texts generated", len(completions)) as advance:
            for sampling, some in alike.items():
                longest, done = max(len(x.prompt) + x.max_tokens for x in some), 0
                engine = self._runner.engine(
                    min(len(some), _SLOTS), longest, None, sampling=sampling
                )
                for _ in decode(*engine, some):
                    while done < len(some) and some[done].done:
                        done += 1
                        advance()
        return [completion.text for completion in completions]

    def _document(self, context: Sequence[int], rest: Sequence[int]) -> np.ndarray:
        """Join both, with only `rest` scored. What is too long loses its start."""
        entries = np.array([*context, *rest], np.int32)
        entries[: len(context)] |= flags.UNSCORED
        entries = entries[-self._context - 1 :]
        entries[0] |= flags.FIRST | flags.UNSCORED
        return entries

    @functools.cached_property
    def _terms(self) -> Any:
        def terms(logits: jax.Array, log_sums: jax.Array, targets: jax.Array) -> Any:
            return {
                "loss": cross_entropy(logits, targets, log_sums),
                "missed": logits.argmax(-1) != targets,
            }

        return self._runner.scorer(lambda prediction: prediction.terms(terms), by_token=True)
