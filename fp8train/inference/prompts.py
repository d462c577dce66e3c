"""Reads prompts in each form that a caller may give them. Needs no JAX."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from fp8train.data.chat.conversation import prompt_of
from fp8train.data.readers.fields import clean, fold
from fp8train.data.readers.piece import Message, Piece
from fp8train.data.readers.prompts import read_prompts
from fp8train.errors import UsageError


def as_prompts(given: Any, system: str | None) -> list[Piece]:
    """Read one prompt or several, and put the `system` message before each that has none."""
    is_one = isinstance(given, str | Mapping) or not isinstance(given, Iterable)
    numbered = enumerate([given] if is_one else given, 1)
    prompts = [piece for n, prompt in numbered for piece in _read(prompt, f"prompt {n}")]
    if not prompts:
        raise UsageError("there is no prompt. Pass --prompt TEXT, or --prompts FILE.")
    first = (Message("system", clean(system)),) if system else ()
    return [
        x if x.messages[0].role == "system" else x._replace(messages=first + x.messages)
        for x in prompts
    ]


def _read(prompt: Any, where: str) -> list[Piece]:
    if isinstance(prompt, str):
        return [Piece.asking(clean(prompt), where)]
    if isinstance(prompt, Path):
        return read_prompts(prompt)
    row = prompt if isinstance(prompt, Mapping) else {"messages": prompt}
    try:
        if piece := prompt_of({fold(name): x for name, x in row.items()}, where):
            return [piece]
    except ValueError as error:
        raise UsageError(f"{where}: {error}") from None
    raise UsageError(f'{where} asks nothing. Give text, messages, or a row with a "prompt".')
