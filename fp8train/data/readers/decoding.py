"""Turns a file's bytes into text, whatever its compression, encoding and line endings."""

import bz2
import codecs
import contextlib
import gzip
import io
import logging
import lzma
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fp8train.errors import UsageError, first_line

log = logging.getLogger(__name__)

CHUNK_BYTES = 2**20
COMPRESSION_SUFFIXES = (".gz", ".gzip", ".bz2", ".xz", ".zst")

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
]
_CONTROL = re.compile(r"[\x00-\x07\x0e-\x19\x1c-\x1f]")
# What other encodings look like when read as Windows-1252: long runs of accented letters, or a
# capital or a symbol in the middle of a word.
_NOT_WESTERN = re.compile(
    r"[\xc0-\xff][^\x00-\x7f]{2}[\xc0-\xff]|[a-z][\xc0-\xd6\xd8-\xde\u0160\u017d\u0178]"
    r"|[A-Za-z][\xa1-\xa8\xac\xaf\xb1\xb3\xb6\xb8\xb9\xbc-\xbf\u02c6\u02dc\u0192\u201a\u2020\u2021\u2030][a-z]"
)


class BinaryFile(UsageError):
    """The error for a file that should be text, but is binary."""

    def __init__(self, path: Path) -> None:
        super().__init__(
            f"{path} is binary, not text. Give text, JSON, JSON Lines, CSV or Parquet; "
            "unpack an archive, or export a document or a workbook, first."
        )


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    """Open a file for its decompressed bytes. Its first bytes, not its name, give the format."""
    try:
        with path.open("rb") as raw:
            magic = raw.peek(10)[:10]
            if magic.startswith(b"\x1f\x8b"):
                yield gzip.GzipFile(fileobj=raw)
            elif magic.startswith(b"BZh") and magic[4:] == b"1AY&SY":
                yield bz2.BZ2File(raw)
            elif magic.startswith(b"\xfd7zXZ\x00"):
                yield lzma.LZMAFile(raw)  # noqa: SIM115 (it closes with `raw`)
            elif magic.startswith(b"\x28\xb5\x2f\xfd"):
                import pyarrow

                yield pyarrow.CompressedInputStream(raw, "zstd")
            else:
                yield raw
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise UsageError(
            f"cannot read {path}: {first_line(error)}. Check that it is whole and readable."
        ) from error


def read_text(path: Path, encoding: str | None) -> Iterator[str]:
    """Yield a file's text in chunks, with no byte-order mark and with line feeds as endings."""
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    lines = 0
    with open_bytes(path) as file:
        chunk = file.read(CHUNK_BYTES)
        encoding = _announced_encoding(chunk) or encoding
        decoder = _decoder(encoding) if encoding else None
        start = True
        while chunk:
            following = file.read(CHUNK_BYTES)
            if start and not encoding and _is_binary(chunk.decode("latin-1")):
                raise BinaryFile(path)
            if decoder is None and not chunk.isascii():  # Until now, all candidates agreed.
                encoding = _guess_encoding(path, chunk, final=not following)
                decoder = _decoder(encoding)
            try:
                text = decoder.decode(chunk, not following) if decoder else chunk.decode("ascii")
            except UnicodeError as error:
                before = chunk[: getattr(error, "start", 0)].decode(str(encoding), "replace")
                line = lines + before.count("\n") + 1
                raise UsageError(
                    f"{path}, line {line}: these bytes are not valid {encoding}. "
                    "Repair the line, or name the file's encoding with data.encoding."
                ) from error
            if start and _is_binary(text):
                raise BinaryFile(path)
            text = newlines.decode(text.lstrip("\ufeff") if start else text, not following)
            lines += text.count("\n")
            yield text
            chunk, start = following, False


def _decoder(encoding: str) -> codecs.IncrementalDecoder:
    try:
        b"x".decode(encoding, "ignore")  # Also rejects codecs that give no text, such as "zip".
    except LookupError:
        raise UsageError(
            f"data.encoding={encoding} is not known. Use a name such as utf-8, cp1251 or shift_jis."
        ) from None
    return codecs.getincrementaldecoder(encoding)()


def _announced_encoding(head: bytes) -> str | None:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    # UTF-16 with no mark: Latin text has a zero in every other byte.
    even, odd = head[:4096:2], head[1:4096:2]
    for high, low, encoding in ((odd, even, "utf-16-le"), (even, odd, "utf-16-be")):
        if high.count(0) > 0.6 * len(high) and low.count(0) < 0.02 * len(low):
            return encoding
    return None


def _is_binary(head: str) -> bool:
    sample = head[:8192]
    return sample.startswith("%PDF-") or len(_CONTROL.findall(sample)) > 0.02 * len(sample)


def _guess_encoding(path: Path, chunk: bytes, *, final: bool) -> str:
    text = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(chunk, final)
    invalid = len(re.findall(r"[\udc80-\udcff]", text))
    if invalid == 0 or len(re.findall(r"[^\x00-\x7f\udc80-\udcff]", text)) >= invalid:
        return "utf-8"  # If it is damaged, decoding names the line.
    western = chunk.decode("cp1252", "replace")
    if "\ufffd" in western or len(_NOT_WESTERN.findall(western)) > 0.02 * invalid:
        raise UsageError(
            f"{path} is not UTF-8, and its encoding cannot be told from its bytes. Save it as "
            "UTF-8, or pass data.encoding, such as cp1252, cp1251, mac_roman, shift_jis or gbk."
        )
    log.warning(f"{path} is not UTF-8; reading it as Windows-1252. data.encoding overrides this.")
    return "cp1252"
