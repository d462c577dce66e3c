"""Tells a template's special tokens from the same text inside a message."""

import bisect
import functools
import re
from collections.abc import Sequence

import numpy as np

from fp8train.data.tokenizer import Tokenizer

ESCAPE = "\ud802"  # Half a surrogate pair: no text that has been read holds one.
# A template may print an object by its `repr`, or as JSON in ASCII.
_ESCAPED = re.compile(r"\ud802|\\ud802")
_SPLIT = f"\\{ESCAPE}ud802"  # stands for those six characters where a message has them itself
_SHORT = 64  # characters


class SpecialText:
    """Escapes special tokens' text in messages, and tokenizes what a template makes of them."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        longest_first = sorted(tokenizer.special, key=len, reverse=True)
        any_of = "|".join(map(re.escape, longest_first)) or "(?!)"
        self.pattern = re.compile(f"(?:{any_of})(?!{ESCAPE})")  # of those that are not escaped
        self._is_special = np.zeros(tokenizer.size, bool)
        self._is_special[list(set(tokenizer.special.values()) - {tokenizer.unknown})] = True
        self._short_ids = functools.lru_cache(256)(self.ids)

    def escape(self, text: str) -> str:
        return self.pattern.sub(lambda match: ESCAPE.join(match[0]) + ESCAPE, protected(text))

    def ids(self, text: str) -> np.ndarray:
        """Tokenize a rendered text. What is escaped in it is ordinary text."""
        if literal := ESCAPE in text or "\\ud802" in text:
            aliased = self.pattern.sub(lambda match: self._tokenizer.alias(match[0]), text)
            text = _ESCAPED.sub("", aliased)
        return self._tokenizer.batch([text], literal=literal)[0]

    def places(self, text: str, ids: np.ndarray, cuts: Sequence[int]) -> list[int]:
        """Count, for each cut of `text`, the `ids` that lie wholly before it.

        `tokenizers` 1.0 gives no offsets. But a special token starts anew, so only the text from
        the last one up to a cut is tokenized again.
        """
        special, unknown = self._tokenizer.special, self._tokenizer.unknown
        starts = [x.start() for x in self.pattern.finditer(text) if special[x[0]] != unknown]
        indices = np.flatnonzero(self._is_special[ids]).tolist()
        if len(starts) != len(indices):  # The tokenizer matches one only as a whole word.
            starts, indices = [], []
        starts, indices, places = [0, *starts], [0, *indices], []
        for cut in cuts:
            last = max(bisect.bisect_left(starts, cut) - 1, 0)
            lead, first = text[starts[last] : cut], indices[last]
            own = (self._short_ids if len(lead) <= _SHORT else self.ids)(lead).tolist()
            whole = ids[first : first + len(own)].tolist()
            pairs = enumerate(zip(own, whole, strict=False))
            places.append(first + next((n for n, (a, b) in pairs if a != b), len(whole)))
        return places


def protected(text: str) -> str:
    """Guard a message's text, so that nothing in it is taken for a printed `ESCAPE`."""
    return text.replace("\\ud802", _SPLIT)


def has_escaped_token(text: str) -> bool:
    """Whether a rendered text holds a special token's text that is to be read as text."""
    return ESCAPE in text and ESCAPE in text.replace(_SPLIT, "")
