"""Text to token ids: bytes, or a Hugging Face tokenizer."""

import hashlib
import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from fp8train.data.piece import Piece
from fp8train.errors import UsageError, first_line

log = logging.getLogger(__name__)

_USUAL_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")


class Tokenizer(Protocol):
    size: int
    fingerprint: str  # the same for the same tokenizer, wherever it is stored

    def encode(self, pieces: Sequence[Piece]) -> np.ndarray:
        """The pieces' tokens in one array, with an end token after each document."""


def load_tokenizer(name: str) -> Tokenizer:
    return ByteTokenizer() if name == "bytes" else HuggingFaceTokenizer(name)


class ByteTokenizer:
    """UTF-8 bytes. A document ends with 255, which UTF-8 never uses."""

    size = 256
    fingerprint = "bytes"

    def encode(self, pieces: Sequence[Piece]) -> np.ndarray:
        parts = (piece.text.encode() + b"\xff" * piece.last for piece in pieces)
        return np.frombuffer(b"".join(parts), np.uint8)


class HuggingFaceTokenizer:
    def __init__(self, name: str) -> None:
        import tokenizers

        try:
            definition = _fetch(name, "tokenizer.json").read_text("utf-8-sig")
            bare = json.loads(definition) | {"truncation": None, "padding": None}
            loaded: Any = tokenizers.Tokenizer.from_str(json.dumps(bare))
            # From version 1.0 on, `tokenizers` encodes with a compiled copy.
            self._backend = loaded.compile() if hasattr(loaded, "compile") else loaded
        except Exception as error:  # `tokenizers` raises a bare Exception.
            raise UsageError(
                f"data.tokenizer={name} did not load: {first_line(error)}. Use bytes, a "
                "tokenizer.json, or a folder or Hub model that has one."
            ) from error
        self.size = max(self._backend.get_vocab().values()) + 1
        self._anchor = self._ids("a", special=False)
        self._start = self._start_tokens()
        self._end = self._end_tokens(name)
        digest = hashlib.sha256(json.dumps([bare, self._end], sort_keys=True).encode())
        self.fingerprint = digest.hexdigest()[:16]

    def encode(self, pieces: Sequence[Piece]) -> np.ndarray:
        # A piece that goes on from another follows a dummy word, whose tokens are dropped:
        # many tokenizers treat the start of a text specially.
        anchored = [not piece.first and piece.text.startswith(" ") for piece in pieces]
        texts = ["a" * anchor + piece.text for piece, anchor in zip(pieces, anchored, strict=True)]
        encodings = self._backend.encode_batch(texts, add_special_tokens=False)
        ids: list[int] = []
        for piece, anchor, encoding in zip(pieces, anchored, encodings, strict=True):
            ids += self._start * piece.first
            ids += encoding.ids[len(self._anchor) * anchor :]
            ids += self._end * piece.last
        return np.array(ids, np.uint32)

    def _ids(self, text: str, *, special: bool) -> list[int]:
        return list(self._backend.encode(text, add_special_tokens=special).ids)

    def _start_tokens(self) -> list[int]:
        """What the tokenizer puts before a text, such as Llama's beginning-of-text token."""
        framed = self._ids("a", special=True)
        return framed[: framed.index(self._anchor[0])] if self._anchor else []

    def _end_tokens(self, name: str) -> list[int]:
        try:
            settings = json.loads(_fetch(name, "tokenizer_config.json").read_text("utf-8-sig"))
        except FileNotFoundError:
            settings = {}
        except Exception as error:
            raise UsageError(
                f"the tokenizer_config.json of data.tokenizer={name} did not load: "
                f"{first_line(error)}. Repair it, or check the network."
            ) from error
        declared = settings.get("eos_token")
        declared = declared.get("content") if isinstance(declared, dict) else declared
        for token in filter(None, (declared, *_USUAL_END_TOKENS)):
            if (found := self._backend.token_to_id(token)) is not None:
                return [found]
        log.warning(f"data.tokenizer={name} has no end token, so documents run into each other.")
        return []


def _fetch(name: str, filename: str) -> Path:
    """One of a tokenizer's files. A copy fetched earlier serves without the network."""
    local = Path(name).expanduser()
    if local.is_dir():
        return local / filename
    if local.is_file():
        return local if filename == "tokenizer.json" else local.with_name(filename)
    if name.endswith(".json") or name.startswith(("/", ".", "~")):
        raise FileNotFoundError("there is no such file or folder")

    import huggingface_hub

    cached = huggingface_hub.try_to_load_from_cache(name, filename)
    if cached is None:
        try:
            cached = huggingface_hub.hf_hub_download(name, filename)
        except huggingface_hub.errors.RemoteEntryNotFoundError:
            cached = None
    if not isinstance(cached, str):
        raise FileNotFoundError(f"the model has no {filename}")
    return Path(cached)
