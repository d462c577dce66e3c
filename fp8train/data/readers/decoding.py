"""Turns a file's bytes into text, with `xopen` and `charset_normalizer`."""

import codecs
import contextlib
import errno
import io
import re
from collections.abc import Iterator
from typing import Any

import charset_normalizer
import xopen

from fp8train.data.readers.data_file import Reading
from fp8train.errors import Failure, UsageError, first_line

CHUNK_BYTES = 2**20

_CONTROL = re.compile(r"[\x00-\x07\x0e-\x19\x1c-\x1f]")
_NOT_UTF8 = re.compile(r"[\x00-\x7f]*+[\udc80-\udcff]")  # from its first byte beyond ASCII
_CHAOS = 0.95  # The library's own 0.2 refuses lines of Portuguese. Cyrillic has 1 and more.
_WIDE = [f"utf_{bits}{order}" for bits in (16, 32) for order in ("", "_le", "_be")]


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
    """Open a file's decompressed bytes, and its stored ones. Its content gives the format."""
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
            if not decoder and (reading.encoding or not chunk.isascii() or (start and 0 in chunk)):
                encoding = _encoding(reading, chunk, following)
                decoder = codecs.getincrementaldecoder(encoding)()
            try:
                text = decoder.decode(chunk, not following) if decoder else chunk.decode(encoding)
            except UnicodeError as error:
                before = chunk[: getattr(error, "start", 0)].decode(encoding, "replace")
                if start and _is_binary(chunk.decode(encoding, "replace")):
                    raise BinaryFile.named(name) from error
                line = lines + before.count("\n") + 1
                raise UsageError(
                    f"{name}, line {line}: these bytes are not valid {encoding}. Repair the line, "
                    "or name the file's encoding with data.encoding, such as cp1252, cp1251, "
                    "mac_roman, shift_jis or gbk."
                ) from error
            if start and _is_binary(text):
                raise BinaryFile.named(name)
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


def check_encoding(name: str) -> None:
    """Refuse a `data.encoding` that is not known, or that gives no text, such as "zip"."""
    try:
        b"x".decode(name, "ignore")
    except LookupError:
        raise UsageError(
            f"data.encoding={name} is not known. Use a name such as utf-8, cp1251 or shift_jis."
        ) from None


def _encoding(reading: Reading, chunk: bytes, following: bytes) -> str:
    """The encoding of a file, given its first chunk that is not plain ASCII.

    The library chooses among those that the chunk leaves open. Left free, it takes some valid UTF-8
    for Windows-1252, and some Windows-1252 for UTF-16.
    """
    marked = charset_normalizer.utils.identify_sig_or_bom(chunk)[0]
    if marked in ("utf_8", "utf_16", "utf_32"):
        return marked
    if reading.encoding:
        return reading.encoding
    if chunk[:4096].count(0) * 4 > len(chunk[:4096]):  # the high bytes of Latin letters
        sample, candidates = chunk[:4096], _WIDE
    elif _NOT_UTF8.match((chunk + following[:3]).decode(errors="surrogateescape")):
        sample = b"\n".join(line for line in chunk.splitlines() if not line.isascii())
        candidates = ["cp1252"]
    else:
        return "utf-8"
    sample = sample.replace(b"|", b" ")  # It takes a table's bars for signs of a wrong encoding.
    found = charset_normalizer.from_bytes(sample, cp_isolation=candidates, threshold=_CHAOS).best()
    if found and found.encoding == "cp1252":
        phrase = "read # file(s) as Windows-1252, not UTF-8 (data.encoding overrides this)"
        reading.notes.add(phrase, reading.file.name)
    return found.encoding if found else "utf-8"


def _is_binary(head: str) -> bool:
    sample = head[:8192]
    return sample.startswith("%PDF-") or len(_CONTROL.findall(sample)) > 0.02 * len(sample)
