"""Turns a file's bytes into text, with `xopen` and `chardet`."""

import codecs
import contextlib
import errno
import io
import re
from collections.abc import Iterator
from typing import Any

import chardet
import xopen

from fp8train.data.readers.data_file import Reading
from fp8train.errors import Failure, UsageError, first_line

CHUNK_BYTES = 2**20

_MARKED = ("utf-8-sig", "utf-16", "utf-32")  # A byte-order mark outranks `data.encoding`.
_CANDIDATES = (
    *("ascii", "utf-8", *_MARKED, "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"),
    *("cp1252", "mac-roman", "cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "koi8-r"),
    *("cp874", "cp932", "euc-jp", "gb18030", "big5", "cp949"),
)
_SURE, _TIE = 0.2, 0.005  # in `chardet`'s confidence
# Logs and manual pages have these, which `chardet` would take for signs of a binary file.
_OF_TERMINALS = bytes.maketrans(b"\x08\x1a\x1b\x1c\x1d\x1e\x1f", b" " * 7)


class BinaryFile(UsageError):
    """The error for a file that should be text, but is binary."""

    @classmethod
    def named(cls, name: str) -> "BinaryFile":
        return cls(
            f"{name} is binary, not text. Give text, JSON, JSON Lines, CSV, Parquet or Megatron's "
            ".bin beside its .idx, with data.format if the name does not tell. Unpack an archive, "
            "or export a document or a workbook, first."
        )


@contextlib.contextmanager
def open_bytes(reading: Reading) -> Iterator[tuple[Any, io.BufferedReader]]:
    """Open a file as two streams: decompressed, and as stored. Its content tells the codec."""
    try:
        with reading.open() as raw:
            yield xopen.xopen(raw, "rb", threads=0), raw
    except (Failure, MemoryError):
        raise
    except Exception as error:  # Each decompressor has errors of its own.
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise UsageError(
            f"cannot read {reading.file.name}: {first_line(error)}. Check that it is whole and "
            "readable."
        ) from error


def read_text(reading: Reading) -> Iterator[str]:
    """Yield a file's text in chunks, with no byte-order mark and with line feeds as endings."""
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    name, lines, start = reading.file.name, 0, True
    encoding, decoder = "ascii", None
    with open_bytes(reading) as (file, raw):
        chunk = file.read(CHUNK_BYTES)
        while chunk:
            reading.share = raw.tell() / reading.file.size
            following = file.read(CHUNK_BYTES)
            # Text is ASCII until a chunk says otherwise.
            if not decoder or (encoding == "ascii" and not chunk.isascii()):
                encoding = _encoding(reading, chunk + following[:4], start=start)
                decoder = codecs.getincrementaldecoder(encoding)()
            try:
                text = decoder.decode(chunk, not following)
            except UnicodeError as error:
                before = chunk[: getattr(error, "start", 0)].decode(encoding, "replace")
                line = lines + before.count("\n") + 1
                raise UsageError(
                    f"{name}, line {line}: these bytes are not valid {encoding}. Repair the line, "
                    "or name the file's encoding with data.encoding, such as cp1252, cp1251, "
                    "mac_roman, shift_jis or gbk."
                ) from error
            text = newlines.decode(text.lstrip("\ufeff") if start else text, not following)
            lines += text.count("\n")
            yield text
            chunk, start = following, False


def read_lines(reading: Reading) -> Iterator[str]:
    """Yield a file's lines, with their line feeds."""
    pending: list[str] = []
    for chunk in read_text(reading):
        *whole, rest = chunk.split("\n")
        for line in whole:
            yield "".join([*pending, line, "\n"])
            pending = []
        pending.append(rest)
    if last := "".join(pending):
        yield last


def _encoding(reading: Reading, chunk: bytes, *, start: bool) -> str:
    """Detect a file's encoding from its `start`, or from its first chunk that is not ASCII."""
    name = reading.file.name
    if not (0 in chunk or chunk.isascii()):  # Lines of ASCII would drown those that tell.
        first, *others = chunk.split(b"\n")
        chunk = b"\n".join([first, *(line for line in others if not line.isascii())])
    guesses = chardet.detect_all(
        chunk.translate(_OF_TERMINALS),
        ignore_threshold=True,
        compat_names=False,
        include_encodings=_CANDIDATES,
        max_bytes=len(chunk),
    )
    best, sure = guesses[0]["encoding"], guesses[0]["confidence"]
    if best in _MARKED:
        return best
    if best is None and start and not re.search("16|32$", reading.encoding or ""):
        raise BinaryFile.named(name)
    if reading.encoding or best is None or best.startswith(("ascii", "utf")):
        return reading.encoding or best or "utf-8"
    beyond = re.sub(r"[\x00-\x7f]+", "", chunk.decode(errors="replace"))
    if 2 * beyond.count("\ufffd") <= len(beyond):  # Damaged UTF-8 is refused, by line.
        return "utf-8"
    western = next((x["confidence"] for x in guesses if x["encoding"] == "cp1252"), -1)
    # Windows-1252 is by far the most common, so a near score is enough, above all in a short text.
    near = sure - western <= _TIE or western >= sure * (0.9 if sure >= _SURE else 0.3)
    if near or chunk.decode(best, "replace") == chunk.decode("cp1252", "replace"):
        best = "cp1252"
    elif sure < _SURE:
        raise UsageError(
            f"{name} is not UTF-8, and has too little text to tell what it is. Name its encoding, "
            f"such as data.encoding={best} or data.encoding=cp1252."
        )
    called = best.replace("cp125", "Windows-125")
    reading.notes.add(f"read # file(s) as {called}, not UTF-8 (data.encoding overrides this)", name)
    return best
