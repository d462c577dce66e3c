"""Reads a file of prompts."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fp8train.data.readers.decoding import read_text
from fp8train.data.readers.fields import clean, fold
from fp8train.data.readers.json_rows import json_rows
from fp8train.data.readers.locate import kind_of
from fp8train.data.readers.table_rows import table_rows
from fp8train.errors import UsageError


def read_prompts(path: Path) -> list[tuple[str, str]]:
    """Return each prompt in a file, with its name for error messages.

    The prompts are a text's lines, or the "prompt" of each row.
    """
    prompts = []
    for line, row in _rows(path):
        where = f"the prompt in {path}, line {line},"
        fields = {fold(k): v for k, v in row.items()} if isinstance(row, Mapping) else {}
        prompt = fields.get("prompt", fields.get("text")) if fields else row
        if not isinstance(prompt, str):
            raise UsageError(f'{where} is not text. Give a string, or a row with a "prompt".')
        if prompt.strip():
            prompts.append((clean(prompt), where))
    if not prompts:
        raise UsageError(f"{path} holds no prompt. Put one on each line.")
    return prompts


def _rows(path: Path) -> Iterator[tuple[int, Any]]:
    kind = kind_of(path)
    if kind == "json":
        return json_rows(path, read_text(path, None), "prompt")
    if kind == "table":
        return table_rows(path, lambda: read_text(path, None), "prompt")
    return enumerate("".join(read_text(path, None)).split("\n"), 1)
