"""The text side of a request: tokenizes its prompt, decodes its output, and finds its stop."""

from collections.abc import Collection, Sequence

from fp8train.config.model import ModelConfig
from fp8train.data.chat.encoder import ChatEncoder
from fp8train.data.chat.template import ChatTemplate
from fp8train.data.readers.piece import Piece
from fp8train.data.tokenizer import Tokenizer
from fp8train.decoding.scheduler import Request
from fp8train.errors import UsageError

_LEAD_TOKENS = 8


def prompt_ids(
    prompt: Piece, tokenizer: Tokenizer, template: ChatTemplate | None, model: ModelConfig
) -> list[int]:
    """Tokenize a prompt, and check that it suits the model. An empty one starts a document."""
    if template:
        ids = ChatEncoder(template).prompt(prompt)
    elif len(prompt.messages) > 1 or prompt.variables:
        raise UsageError(f"{prompt.where} is a conversation, or has a system message. Pass --chat.")
    else:
        ids = tokenizer.start + tokenizer.ids(str(prompt.messages[0].content))
    if not (ids := ids or tokenizer.end):
        raise UsageError(f"{prompt.where} has no tokens. Give some text.")
    if len(ids) > model.longest:
        raise UsageError(
            f"{prompt.where} is {len(ids):,} tokens long, and the model's context is "
            f"{model.longest:,}. Shorten it."
        )
    if model.vocab_size and max(ids) >= model.vocab_size:
        raise UsageError(
            f"{prompt.where} has the token {tokenizer.spelling([max(ids)])}, for which the model's "
            "embedding has no row. Remove it."
        )
    return ids


class Completion:
    """A `Request` whose tokens are read as text, and which ends at a stop token or a stop text."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: list[int],
        max_tokens: int,
        stop_ids: Collection[int],
        stops: Sequence[str] = (),  # further ones: texts, or special tokens by their spelling
    ) -> None:
        self._tokenizer, special = tokenizer, tokenizer.special
        self._stop_ids = {*stop_ids, *(special[x] for x in stops if x in special)}
        self._stop_texts = [x for x in stops if x and x not in special]
        self.request = Request(prompt, max_tokens, lambda tokens: self.stopped)
        # A token's text may depend on what precedes it: many tokenizers drop a leading space.
        self._lead = [] if prompt[-1] in special.values() else prompt[-_LEAD_TOKENS:]
        self._skipped = len(tokenizer.decode(self._lead))

    @property
    def stopped(self) -> bool:
        """Whether it reached a stop token or a stop text."""
        tokens = self.request.tokens
        if tokens and tokens[-1] in self._stop_ids:
            return True
        return bool(self._stop_texts) and any(map(self._decoded().__contains__, self._stop_texts))

    @property
    def text(self) -> str:
        """The text so far, without a stop token or text. It only grows, so it can be streamed."""
        text = self._decoded()
        if not self.request.done:  # A character, or a stop text, may be under way.
            held = max(map(len, self._stop_texts), default=0)
            text = text.rstrip("\ufffd")
            return text[: max(len(text) - held, 0)]
        return text[: min((text.index(s) for s in self._stop_texts if s in text), default=None)]

    def _decoded(self) -> str:
        tokens = [token for token in self.request.tokens if token not in self._stop_ids]
        return self._tokenizer.decode(self._lead + tokens)[self._skipped :]
