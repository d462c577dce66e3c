"""Reads a file of prompts."""

import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fp8train.data.readers.data_file import DataFile, Reading
from fp8train.data.readers.decoding import read_text
from fp8train.data.readers.fields import clean, fold
from fp8train.data.readers.json_rows import json_batches
from fp8train.data.readers.locate import kind_of
from fp8train.data.readers.table_rows import table_batches
from fp8train.errors import UsageError


def read_prompts(path: Path) -> list[tuple[str, str]]:
    """Return each prompt in a file, with its name for error messages.

    The prompts are a text's lines, or the "prompt" of each row.
    """
    if not path.is_file():
        raise UsageError(f"cannot read {path}: it is not a file. Check the path.")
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
    reading = Reading(DataFile.local(path, kind), "prompt")
    if kind == "json":
        yield from itertools.chain.from_iterable(json_batches(reading))
    elif kind == "table":
        yield from itertools.chain.from_iterable(table_batches(reading))
    else:
        yield from enumerate("".join(read_text(reading)).split("\n"), 1)
    reading.notes.tell()
