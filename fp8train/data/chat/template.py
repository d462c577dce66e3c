"""Chat templates: rendered in a sandbox, with the tokens of the answers marked."""

import datetime
import json
from collections.abc import Sequence
from typing import Any, ClassVar, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox
import numpy as np

from fp8train.data.readers.piece import Message
from fp8train.data.tokenizer import Tokenizer
from fp8train.errors import UsageError, first_line
from fp8train.hub import local_path

# It ends each answer with the token that ends a document, which a base model already knows. A new
# end-of-turn token would have an untrained embedding, and a short run would not learn to emit it.
_DEFAULT = (
    "{{ START }}{% for message in messages %}"
    "{{ message['role'] | capitalize }}{{ ':\\n' }}{{ message['content'] }}"
    "{% if message['role'] == 'assistant' %}{{ END }}{% endif %}{{ '\\n\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)
_STAND_IN = "\ue000answer\ue000"  # Private-use characters: no template treats them specially.
_MAX_REPEAT = 2**16

# Some templates write today's date. The real one would change a run's tokens overnight.
_DATE = datetime.datetime(2024, 7, 26)


class ChatTemplate:
    """A Jinja chat template, which turns conversations into text and tokens.

    `choice` is a Jinja file or "default"; None is the tokenizer's own, or else the default.
    """

    def __init__(self, tokenizer: Tokenizer, choice: str | None = None) -> None:
        self.tokenizer = tokenizer
        self.source, self.label = _choose(tokenizer, choice)
        self._tokens = {
            role: token for role in tokenizer.settings if role.endswith("_token")
            if (token := tokenizer.named(role))
        }  # fmt: skip
        try:
            self._template = _Sandbox().from_string(self.source)
            probe = self.render([Message("user", "Hi"), Message("assistant", _STAND_IN)])
        except (jinja2.TemplateError, ValueError, RecursionError) as error:
            raise UsageError(
                f"{self.label} does not work: {first_line(error)}. Repair it, or train with "
                "data.chat_template=default."
            ) from error
        after = probe.partition(_STAND_IN)[2]
        marks = [text for text in tokenizer.special if text in after]
        self._end = min(marks, key=lambda text: (after.index(text), -len(text)), default="")
        self.stop = [tokenizer.special[self._end]] if self._end else []

    def render(self, messages: Sequence[Message], *, prompt: bool = False) -> str:
        """Render the messages as text.

        `prompt` adds what opens the assistant's turn. Raises `ValueError`.
        """
        turns = [{"role": message.role, "content": message.content} for message in messages]
        try:
            return self._template.render(
                self._tokens, messages=turns, add_generation_prompt=prompt, tools=None
            )
        except Exception as error:  # A template is a program, and may fail in any way.
            raise ValueError(f"the chat template stopped: {first_line(error)}") from error

    def prompt(self, text: str) -> list[int]:
        """Return the tokens of a user's question, up to where the answer starts."""
        try:
            return self.tokenizer.ids(self.render([Message("user", text)], prompt=True))
        except ValueError as error:
            raise UsageError(f"{error}. Change the prompt.") from error

    def encode(self, messages: Sequence[Message]) -> tuple[list[int], np.ndarray]:
        """Return a conversation's tokens, and a mask of those scored: answers and end tokens."""
        text = self.render(messages)
        cuts = [
            cut
            for turn, message in enumerate(messages)
            if message.scored
            for cut in self._span(messages, turn, text)
        ]
        # `tokenizers` 1.0 gives no offsets. An answer starts where its prefix's tokens end.
        ids, *prefixes = self.tokenizer.batch([text, *(text[:cut] for cut in cuts)])
        places = [_shared(ids, prefix) for prefix in prefixes]
        scored = np.zeros(len(ids), bool)
        for start, stop in zip(places[::2], places[1::2], strict=True):
            scored[start:stop] = True
        return ids, scored

    def _span(self, messages: Sequence[Message], turn: int, text: str) -> tuple[int, int]:
        """Find where an answer starts and ends in `text`, by rendering another in its place.

        Rendering only the turns so far would not do: a template may treat the last one specially.
        """
        swapped = [*messages[:turn], Message("assistant", _STAND_IN), *messages[turn + 1 :]]
        before, found, after = self.render(swapped).partition(_STAND_IN)
        opening = self.render(messages[:turn], prompt=True)
        start = next((len(x) for x in (opening, before) if text.startswith(x)), None)
        if start is None or not (found and text.endswith(after) and self._end in after):
            raise ValueError(f"the chat template does not show where message {turn + 1} stands")
        return start, len(text) - len(after) + after.index(self._end) + len(self._end)


def _shared(a: list[int], b: list[int]) -> int:
    """Return the length of the common prefix of two lists of tokens."""
    size = min(len(a), len(b))
    return int(np.append(np.not_equal(a[:size], b[:size]), True).argmax())


def _choose(tokenizer: Tokenizer, choice: str | None) -> tuple[str, str]:
    """Return the chosen template's source, and its name for messages."""
    own = tokenizer.settings.get("chat_template")
    if isinstance(own, list):  # Several, by name.
        named = (x for x in own if isinstance(x, dict) and x.get("name") == "default")
        own = next(named, {}).get("template")
    if choice is None and own and isinstance(own, str):
        return own, "the model's chat template"
    if choice in (None, "default"):
        start, end = (json.dumps(tokenizer.spelling(x)) for x in (tokenizer.start, tokenizer.end))
        source = _DEFAULT.replace("END", end).replace("START", start, 1)
        return source, 'the default chat template ("User:", "Assistant:", then the end token)'
    try:
        return local_path(str(choice)).read_text("utf-8-sig"), f"the chat template {choice}"
    except (OSError, UnicodeError) as error:
        raise UsageError(
            f"data.chat_template={choice} did not load: {first_line(error)}. Give a Jinja file "
            "in UTF-8, or default."
        ) from error


class _Generation(jinja2.ext.Extension):
    """The `generation` block, which marks answers in `transformers`. Here it prints its body."""

    tags: ClassVar = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    """A Jinja environment like that of `transformers`, with no access to Python or to files."""

    intercepted_binops = frozenset({"*", "**"})

    def __init__(self) -> None:
        extensions = [_Generation, jinja2.ext.loopcontrols]
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        self.globals |= {"raise_exception": _refuse, "strftime_now": _DATE.strftime}
        self.filters["tojson"] = lambda x, **options: json.dumps(
            x, **{"ensure_ascii": False} | options
        )

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if any(isinstance(x, int) and x > _MAX_REPEAT for x in (left, right)):
            _refuse(f"it applies {operator} to a number above {_MAX_REPEAT:,}")
        return super().call_binop(context, operator, left, right)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
