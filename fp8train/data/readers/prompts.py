"""Reads a file of prompts, as training reads rows."""

from pathlib import Path

from fp8train.data.chat.conversation import prompt_of
from fp8train.data.readers.batches import read_rows
from fp8train.data.readers.data_file import DataFile, Reading
from fp8train.data.readers.fields import clean, fold, is_blank
from fp8train.data.readers.locate import kind_of
from fp8train.data.readers.piece import Piece
from fp8train.errors import UsageError

_NO_PROMPT = 'it is not text. Give a string, or a row with a "prompt" or "messages".'


def read_prompts(path: Path) -> list[Piece]:
    """Return each prompt in a file: a text's lines, or what each row asks."""
    if not path.is_file():
        raise UsageError(f"cannot read {path}: it is not a file. Check the path.")
    kind = "lines" if kind_of(path) in ("text", "megatron") else kind_of(path)
    reading, prompts = Reading(DataFile.local(path, kind), prompts=True), []
    for line, row in read_rows(reading):
        where = f"the prompt in {path}, line {line}"
        named = {fold(name): x for name, x in row.items()} if isinstance(row, dict) else {}
        blank = any(is_blank(named[name]) for name in named.keys() & {"prompt", "text"})
        try:
            if isinstance(row, str):
                prompts += [Piece.asking(clean(row), where)] if row.strip() else []
            elif found := prompt_of(named, where):
                prompts.append(found)
            elif not blank:
                raise ValueError(_NO_PROMPT)
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{where}: {error}") from None
    reading.notes.tell()
    if not prompts:
        raise UsageError(f"{path} holds no prompt. Put one on each line.")
    return prompts
