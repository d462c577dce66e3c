"""Turns text into token ids and back, as bytes or with a Hugging Face tokenizer."""

import array
import functools
import hashlib
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from fp8train.data.readers.piece import Piece
from fp8train.data.tokenizer_files import content_of, read_tokenizer
from fp8train.errors import UsageError, first_line, warn
from fp8train.hub import Unavailable

_USUAL_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")


class Tokenizer:
    """A `tokenizers` definition, with the settings of its tokenizer_config.json."""

    def __init__(self, definition: dict[str, Any], settings: dict[str, Any]) -> None:
        bare: dict[str, Any] = definition | {"truncation": None, "padding": None}
        self.definition, self.settings = bare, settings
        self._backend = _compile(bare)
        self.size = max(self._backend.get_vocab().values()) + 1
        added = bare.get("added_tokens") or []
        self.special = {token["content"]: token["id"] for token in added if token.get("special")}
        self.added = {token["id"] for token in added}
        model = bare["model"]
        self.unknown = self.special.get(model.get("unk_token"), model.get("unk_id"))
        self._anchor = self.ids("a")
        framed = self.ids("a", framed=True)
        # What it puts before a text, such as Llama's beginning-of-text token; and after one.
        self.start = framed[: framed.index(self._anchor[0])] if self._anchor else []
        ends = filter(None, (self.named("eos_token"), *_USUAL_END_TOKENS))
        self.end = [n for n in map(self._backend.token_to_id, ends) if n is not None][:1]
        digest = hashlib.sha256(json.dumps([bare, self.end], sort_keys=True).encode())
        self.fingerprint = digest.hexdigest()[:16]  # the same wherever the tokenizer is stored

    def rows_needed(self, model: Any) -> int:
        """Return the rows that an embedding needs. An imported one may lack added tokens."""
        rows = (model.vocab_size or 0) if getattr(model, "family", None) else 0
        lacking = range(rows, self.size) if rows else ()
        return rows if lacking and self.added.issuperset(lacking) else self.size

    def disagreement(self, other: "Tokenizer") -> str | None:
        """Say how a model of `other` would misread these tokens, if it would."""
        ours, theirs = (
            {n: x for x, n in own._backend.get_vocab().items()} for own in (self, other)
        )
        if (token := next((n for n in sorted(ours) if ours[n] != theirs.get(n)), None)) is None:
            return None
        there = f"is {theirs[token]!r}" if token in theirs else "is missing"
        return f"the token {token:,}, {ours[token]!r}, {there} there"

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the compiled tokenizers. A worker compiles its own."""
        return {key: x for key, x in vars(self).items() if key not in ("_backend", "_literal")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _backend=_compile(state["definition"]))

    def documents(self, pieces: Sequence[Piece], *, literal: bool = False) -> list[np.ndarray]:
        """Tokenize pieces. A document gets one end token, and one start token if any.

        With `literal`, a special token's text is ordinary text.
        """
        start, end = ("" if literal else self.spelling(x) for x in (self.start, self.end))
        texts, skips = [], []
        for piece in pieces:
            text = piece.text
            if end and piece.last and (bare := text.rstrip()).endswith(end):
                text = bare
            # A piece that goes on from another follows a dummy word, whose tokens are dropped:
            # many tokenizers treat the start of a text specially.
            anchored = not piece.first and text.startswith(" ")
            texts.append("a" + text if anchored else text)
            skips.append(len(self._anchor) * anchored)
        framed = []
        around = np.array(self.start, np.uint32), np.array(self.end, np.uint32)
        for piece, text, skip, ids in zip(
            pieces, texts, skips, self.batch(texts, literal=literal), strict=True
        ):
            opens = piece.first and not (start and text.startswith(start))
            closes = piece.last and not (end and text.endswith(end))
            parts = (*around[:1] * opens, ids[skip:], *around[1:] * closes)
            framed.append(np.concatenate(parts))
        return framed

    def ids(self, text: str, *, framed: bool = False) -> list[int]:
        """Tokenize a text. `framed` adds the special tokens around it, as in `transformers`."""
        return list(self._backend.encode(text, add_special_tokens=framed).ids)

    def batch(self, texts: list[str], *, literal: bool = False) -> list[np.ndarray]:
        """Tokenize several texts. With `literal`, only its `alias` gives a special token."""
        backend = self._literal if literal else self._backend
        encode = getattr(backend, "encode_batch_fast", backend.encode_batch)  # It has no offsets.
        return [_array(x) for x in encode(texts, add_special_tokens=False)]

    def alias(self, special: str) -> str:
        """Return a spelling of a special token that no data contains."""
        return f"\ufdd0{self.fingerprint}{self.special[special]}\ufdd1"

    @functools.cached_property
    def _literal(self) -> Any:
        """A copy with its special tokens renamed, in which text around them splits alike."""
        model, added = dict(self.definition["model"]), self.definition.get("added_tokens") or []
        names = {special: self.alias(special) for special in self.special}
        if isinstance(vocab := model["vocab"], dict):
            model["vocab"] = {names.get(token, token): index for token, index in vocab.items()}
        else:
            model["vocab"] = [[names.get(token, token), score] for token, score in vocab]
        if "merges" in model:
            pairs = (x.split(" ") if isinstance(x, str) else x for x in model["merges"])
            model["merges"] = [x for x in pairs if not names.keys() & {*x, "".join(x)}]
        if model.get("unk_token") in names:
            model["unk_token"] = names[model["unk_token"]]
        added = [x | {"content": names.get(x["content"], x["content"])} for x in added]
        changed = {"model": model, "added_tokens": added, "post_processor": None}
        return _compile(self.definition | changed)

    def decode(self, ids: Sequence[int], *, special: bool = False) -> str:
        """Turn ids into text, with special tokens if `special`. Ids beyond `size` give none."""
        known = [n for n in ids if n < self.size]
        return self._backend.decode(known, skip_special_tokens=not special)

    def spelling(self, ids: Sequence[int]) -> str:
        """Return the text of special tokens, such as `start` and `end`."""
        return "".join(map(self._backend.id_to_token, ids))

    def named(self, role: str) -> str | None:
        """Return the token that the settings name for a role, such as eos_token."""
        return content_of(self.settings.get(role))


class ByteTokenizer(Tokenizer):
    """The tokenizer whose tokens are UTF-8 bytes. The end token is 255, which UTF-8 never uses."""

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

    def batch(self, texts: list[str], *, literal: bool = False) -> list[np.ndarray]:
        end = (self.alias("<|end|>") if literal else "<|end|>").encode()
        return [np.frombuffer(text.encode().replace(end, b"\xff"), np.uint8) for text in texts]


def _compile(definition: dict[str, Any]) -> Any:
    import tokenizers

    loaded: Any = tokenizers.Tokenizer.from_str(json.dumps(definition))
    # From version 1.0 on, `tokenizers` encodes with a compiled copy.
    return loaded.compile() if hasattr(loaded, "compile") else loaded


def _array(encoding: Any) -> np.ndarray:
    if hasattr(encoding, "ids_dlpack"):  # From version 1.0 on, with no list in between.
        return np.from_dlpack(encoding.ids_dlpack)
    return np.frombuffer(array.array("I", encoding.ids), np.uint32)


def load_tokenizer(name: str, begun_with: str | None = None) -> Tokenizer:
    """Load "bytes", a tokenizer.json, or the tokenizer of a model's folder or Hub name.

    `begun_with` is the fingerprint that a run has. Earlier releases read fewer of the files.
    """
    if name == "bytes":
        return ByteTokenizer()
    try:
        tokenizer = Tokenizer(*read_tokenizer(name))
        if begun_with not in (None, tokenizer.fingerprint):
            earlier = Tokenizer(*read_tokenizer(name, completed=False))
            tokenizer = earlier if earlier.fingerprint == begun_with else tokenizer
    except Unavailable:
        raise
    except Exception as error:  # `tokenizers` raises a bare Exception.
        raise UsageError(
            f"the tokenizer {name} did not load: {first_line(error)}. data.tokenizer takes bytes, "
            "a tokenizer.json, or a folder or Hub model that has one."
        ) from error
    if not tokenizer.end:
        warn(f"the tokenizer {name} has no end token, so documents run into each other.")
    return tokenizer
