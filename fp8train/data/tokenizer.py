"""Text to token ids and back: bytes, or a Hugging Face tokenizer."""

import hashlib
import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fp8train.data.readers.piece import Piece
from fp8train.errors import UsageError, first_line
from fp8train.hub import ModelFiles, local_path, read_json

log = logging.getLogger(__name__)

DEFINITION, SETTINGS = "tokenizer.json", "tokenizer_config.json"
TEMPLATE = "chat_template.jinja"
_USUAL_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")


class Tokenizer:
    """A `tokenizers` definition, with the settings of its tokenizer_config.json."""

    def __init__(self, definition: dict[str, Any], settings: dict[str, Any]) -> None:
        import tokenizers

        self.definition = bare = definition | {"truncation": None, "padding": None}
        self.settings = settings
        loaded: Any = tokenizers.Tokenizer.from_str(json.dumps(bare))
        # From version 1.0 on, `tokenizers` encodes with a compiled copy.
        self._backend = loaded.compile() if hasattr(loaded, "compile") else loaded
        self.size = max(self._backend.get_vocab().values()) + 1
        added = bare.get("added_tokens") or []
        self.special = {token["content"]: token["id"] for token in added if token.get("special")}
        self._anchor = self.ids("a")
        framed = self.ids("a", framed=True)
        # What it puts before a text, such as Llama's beginning-of-text token; and after one.
        self.start = framed[: framed.index(self._anchor[0])] if self._anchor else []
        ends = filter(None, (self.named("eos_token"), *_USUAL_END_TOKENS))
        self.end = [n for n in map(self._backend.token_to_id, ends) if n is not None][:1]
        digest = hashlib.sha256(json.dumps([bare, self.end], sort_keys=True).encode())
        self.fingerprint = digest.hexdigest()[:16]  # the same wherever the tokenizer is stored

    def encode(self, pieces: Sequence[Piece]) -> np.ndarray:
        """The pieces' tokens in one array, with an end token after each document."""
        return np.array([token for ids in self.each(pieces) for token in ids], np.uint32)

    def each(self, pieces: Sequence[Piece]) -> list[list[int]]:
        # A piece that goes on from another follows a dummy word, whose tokens are dropped:
        # many tokenizers treat the start of a text specially.
        anchored = [not piece.first and piece.text.startswith(" ") for piece in pieces]
        texts = ["a" * anchor + piece.text for piece, anchor in zip(pieces, anchored, strict=True)]
        return [
            self.start * piece.first + ids[len(self._anchor) * anchor :] + self.end * piece.last
            for piece, anchor, ids in zip(pieces, anchored, self.batch(texts), strict=True)
        ]

    def ids(self, text: str, *, framed: bool = False) -> list[int]:
        """`framed` adds what the tokenizer puts around a text, as `transformers` does."""
        return list(self._backend.encode(text, add_special_tokens=framed).ids)

    def batch(self, texts: list[str]) -> list[list[int]]:
        return [list(x.ids) for x in self._backend.encode_batch(texts, add_special_tokens=False)]

    def decode(self, ids: Sequence[int]) -> str:
        """With no special tokens. An embedding may have spare rows, whose ids have no text."""
        return self._backend.decode([n for n in ids if n < self.size], skip_special_tokens=True)

    def spelling(self, ids: Sequence[int]) -> str:
        """Of special tokens, such as `start` and `end`."""
        return "".join(map(self._backend.id_to_token, ids))

    def named(self, role: str) -> str | None:
        """The token that the settings name for a role, such as "eos_token"."""
        token = self.settings.get(role)
        token = token.get("content") if isinstance(token, dict) else token
        return token if isinstance(token, str) else None


class ByteTokenizer(Tokenizer):
    """UTF-8 bytes. A document ends with 255, which UTF-8 never uses."""

    def __init__(self) -> None:
        # Byte-level BPE with no merges. It spells a printable byte as itself, and the rest as
        # the characters from U+0100 on.
        printable = {*range(0x21, 0x7F), *range(0xA1, 0x100)} - {0xAD}
        spare = iter(range(0x100, 0x200))
        names = [chr(byte if byte in printable else next(spare)) for byte in range(255)]
        end = {"id": 255, "content": "<|end|>", "special": True}
        end |= dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        vocab = {name: byte for byte, name in enumerate([*names, end["content"]])}
        coder: dict[str, Any] = {"type": "ByteLevel"}
        coder |= dict.fromkeys(("add_prefix_space", "trim_offsets", "use_regex"), False)
        definition = {
            "version": "1.0",
            "added_tokens": [end],
            "pre_tokenizer": coder,
            "decoder": coder,
            "model": {"type": "BPE", "vocab": vocab, "merges": []},
        }
        super().__init__(definition, {"eos_token": end["content"]})
        self.fingerprint = "bytes"

    def encode(self, pieces: Sequence[Piece]) -> np.ndarray:
        parts = (piece.text.encode() + b"\xff" * piece.last for piece in pieces)
        return np.frombuffer(b"".join(parts), np.uint8)

    def each(self, pieces: Sequence[Piece]) -> list[list[int]]:
        return [self.encode([piece]).tolist() for piece in pieces]


def load_tokenizer(name: str) -> Tokenizer:
    """`name` is "bytes", a tokenizer.json, or a folder or Hub model that has one."""
    if name == "bytes":
        return ByteTokenizer()
    try:
        definition, settings = _read_files(name)
        tokenizer = Tokenizer(definition, settings)
    except Exception as error:  # `tokenizers` raises a bare Exception.
        raise UsageError(
            f"the tokenizer {name} did not load: {first_line(error)}. data.tokenizer takes bytes, "
            "a tokenizer.json, or a folder or Hub model that has one."
        ) from error
    if not tokenizer.end:
        log.warning(f"the tokenizer {name} has no end token, so documents run into each other.")
    return tokenizer


def _read_files(name: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The definition and the settings. These take in the chat template, if it has a file."""
    local = local_path(name)
    if name.endswith(".json") and not local.exists():
        raise FileNotFoundError("there is no such file")
    files = ModelFiles(str(local.parent) if local.is_file() else name)
    definition: Path | None = local if local.is_file() else files.find(DEFINITION)
    if definition is None:
        raise FileNotFoundError(f"it has no {DEFINITION}")
    settings = read_json(path) if (path := files.find(SETTINGS)) else {}
    if path := files.find_optional(TEMPLATE):
        settings["chat_template"] = path.read_text("utf-8-sig")
    return read_json(definition), settings
