"""Chooses a run's chat template, and renders conversations with it."""

import json
import pickle
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2

from fp8train.data.chat.sandbox import CHARACTERS, Exceeded, Sandbox, allowed, bounded
from fp8train.data.chat.special_text import SpecialText
from fp8train.data.tokenizer import Tokenizer
from fp8train.errors import UsageError, first_line
from fp8train.hub import local_path

# It ends each answer with the token that ends a document, which a base model already knows. A new
# end-of-turn token would have an untrained embedding, and a short run would not learn to emit it.
_DEFAULT = (
    "{{ START }}{% if tools %}{{ 'Tools:\\n' }}"
    "{% for tool in tools %}{{ tool | tojson }}{{ '\\n' }}{% endfor %}{{ '\\n' }}{% endif %}"
    "{% for message in messages %}{{ message['role'] | capitalize }}{{ ':\\n' }}"
    "{% if message['reasoning_content'] %}"
    "{{ '<think>\\n' }}{{ message['reasoning_content'] }}{{ '\\n</think>\\n' }}{% endif %}"
    "{% if message['content'] is string %}{{ message['content'] }}"
    "{% elif message['content'] %}{{ message['content'] | tojson }}{% endif %}"
    "{% for call in message['tool_calls'] or [] %}{% set own = call['function'] or call %}"
    "{% if message['content'] or not loop.first %}{{ '\\n' }}{% endif %}"
    "{{ '<tool_call>{\"name\": ' }}{{ own['name'] | tojson }}{{ ', \"arguments\": ' }}"
    "{{ own['arguments'] if own['arguments'] is string else (own['arguments'] or {}) | tojson }}"
    "{{ '}</tool_call>' }}{% endfor %}"
    "{% if message['role'] == 'assistant' %}{{ END }}{% endif %}{{ '\\n\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)
DEFAULT_LABEL = 'the default chat template ("User:", "Assistant:", then the end token)'

# Stand-ins, in private-use characters: no template treats them specially.
QUESTION = {"role": "user", "content": "\ue000question\ue000"}
ANSWER: dict[str, Any] = {"role": "assistant", "content": "\ue000answer\ue000"}

Turns = Sequence[Mapping[str, Any]]
"""Messages as a template gets them."""


class ChatTemplate:
    """A Jinja chat template, with its tokenizer.

    `choice` is a Jinja file or "default"; None is the tokenizer's own, or else the default. Of a
    tokenizer with several, `name` picks one.
    """

    def __init__(
        self, tokenizer: Tokenizer, choice: str | None = None, name: str = "default"
    ) -> None:
        self.tokenizer, self.special = tokenizer, SpecialText(tokenizer)
        self._arguments = (tokenizer, choice, name)
        self.source, self.label = _choose(tokenizer, choice, name)
        roles = (role for role in tokenizer.settings if role.endswith("_token"))
        self._defaults: dict[str, Any] = {x: token for x in roles if (token := tokenizer.named(x))}
        self._defaults |= {"tools": [] if name == "tool_use" else None, "documents": None}
        try:
            with bounded(len(self.source)):
                self._template = Sandbox().from_string(self.source)
            after = self.render([QUESTION, ANSWER]).partition(ANSWER["content"])[2]
        except (jinja2.TemplateError, ValueError, RecursionError, SyntaxError, Exceeded) as error:
            raise self.refusal(error) from error
        self.end = found[0] if (found := self.special.pattern.search(after)) else ""
        self.stop = [tokenizer.special[self.end]] if self.end else []

    def __reduce__(self) -> tuple[Any, ...]:
        return ChatTemplate, self._arguments

    def refusal(self, error: Exception) -> UsageError:
        """Return the error for a template that fails on the simplest conversation."""
        return UsageError(
            f"{self.label} does not work: {first_line(error)}. Repair it, or train with "
            "data.chat_template=default."
        )

    def for_tools(self) -> "ChatTemplate":
        """Return the template for conversations with tools. A few models have a separate one."""
        tokenizer, choice, _ = self._arguments
        own = choice is None and "tool_use" in own_templates(tokenizer)
        return ChatTemplate(tokenizer, None, "tool_use") if own else self

    def render(
        self, turns: Turns, variables: Mapping[str, Any] | None = None, *, prompt: bool = False
    ) -> str:
        """Render messages as text. `prompt` adds what opens the assistant's turn.

        Raises `ValueError` or `Exceeded`.
        """
        given = {**self._defaults, **(variables or {})}
        size = len(pickle.dumps((turns, given)))
        try:
            with bounded(size):
                text = self._template.render(given, messages=turns, add_generation_prompt=prompt)
        except Exceeded:
            raise
        except Exception as error:  # A template is a program, and may fail in any way.
            raise ValueError(f"the chat template stopped: {first_line(error)}") from error
        if len(text) > (most := allowed(CHARACTERS, size)):
            raise Exceeded(f"the chat template writes over {most:,.0f} characters")
        return text


def own_templates(tokenizer: Tokenizer) -> dict[str, str]:
    """Return the tokenizer's chat templates, by name."""
    own = tokenizer.settings.get("chat_template")
    listed = own if isinstance(own, list) else [{"name": "default", "template": own}]
    named = ((x.get("name"), x.get("template")) for x in listed if isinstance(x, dict))
    return {str(name): source for name, source in named if source and isinstance(source, str)}


def with_tokens(source: str, tokenizer: Tokenizer) -> str:
    """Put the tokenizer's start and end tokens in place of START and END."""
    start, end = (json.dumps(tokenizer.spelling(x)) for x in (tokenizer.start, tokenizer.end))
    return source.replace("END", end).replace("START", start, 1)


def _choose(tokenizer: Tokenizer, choice: str | None, name: str) -> tuple[str, str]:
    """Return the chosen template's source, and its name for messages."""
    if choice is None and (own := own_templates(tokenizer).get(name)):
        return own, "the model's chat template"
    if choice in (None, "default"):
        return with_tokens(_DEFAULT, tokenizer), DEFAULT_LABEL
    try:
        return local_path(str(choice)).read_text("utf-8-sig"), f"the chat template {choice}"
    except (OSError, UnicodeError) as error:
        raise UsageError(
            f"data.chat_template={choice} did not load: {first_line(error)}. Give a Jinja file "
            "in UTF-8, or default."
        ) from error
