"""Reads a file on the Hub or in a store a block at a time, and explains the Hub's errors."""

import contextlib
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from fp8train.errors import Failure, UsageError, first_line
from fp8train.hub import Unavailable
from fp8train.stores.store import Store
from fp8train.stores.urls import in_store

RETRIES, LONGEST_WAIT = 6, 30  # The waits double from 1 s on, and add up to a minute.
_TRANSIENT = (408, 429, 500, 502, 503, 504)
_LONGEST_ASKED_WAIT = 600
# Not `ConnectionError`, which `datasets` also raises when it is offline or is refused.
_OF_THE_NETWORK = {"TransportError", "ConnectionResetError"}
# Blocks grow with their place, so a file's start is cheap, and its whole takes few requests.
_SMALLEST_BLOCK, _LARGEST_BLOCK = 2**20, 2**25


class RemoteFile(io.RawIOBase):
    """A seekable file over range requests. Workers share the blocks that lie in `folder`.

    With `HfFileSystem.open`, each worker would download all of a file that they share.
    """

    def __init__(self, label: str, url: str, size: int, folder: Path | None) -> None:
        self._label, self._url, self._size, self._folder = label, url, size, folder
        self._at, self._start, self._block = 0, -1, b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        if self._at >= self._size:
            return 0
        size = min(max(1 << self._at.bit_length() >> 1, _SMALLEST_BLOCK), _LARGEST_BLOCK)
        if (start := self._at // size * size) != self._start:
            self._start, self._block = start, self._shared(start, min(start + size, self._size))
        part = memoryview(self._block)[self._at - start :][: len(buffer)]
        buffer[: len(part)] = part
        self._at += len(part)
        return len(part)

    def _shared(self, start: int, stop: int) -> bytes:
        if self._folder is None:
            return self._fetch(start, stop)
        self._folder.mkdir(parents=True, exist_ok=True)
        path = self._folder / str(start)
        with filelock.FileLock(path.with_suffix(".lock")):
            if not path.exists() or path.stat().st_size != stop - start:
                path.write_bytes(self._fetch(start, stop))
            return path.read_bytes()

    def _fetch(self, start: int, stop: int) -> bytes:
        if not in_store(self._url):
            return self._fetch_from_hub(start, stop)
        if len(body := Store(self._url).read("", start, stop)) != stop - start:
            raise Failure(f"{self._label} changed while it was read. Run the command again.")
        return body

    def _fetch_from_hub(self, start: int, stop: int) -> bytes:
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff

        asked = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        with hub_errors(self._label):
            response = http_backoff(
                "GET",
                self._url,
                headers=build_hf_headers() | asked,
                timeout=30,
                max_retries=RETRIES,
                max_wait_time=LONGEST_WAIT,
            )
            hf_raise_for_status(response)
            body = response.content if response.status_code == 206 else response.content[start:stop]
            if len(body) != stop - start:
                raise ConnectionResetError("the answer was cut short")
        return body


@contextlib.contextmanager
def hub_errors(label: str) -> Iterator[None]:
    """Turn a client's error into `Unavailable` if a later try may work, or else `UsageError`."""
    try:
        yield
    except Failure:
        raise
    except Exception as error:  # The Hub's clients share no base class.
        if is_gated(error):
            raise UsageError(
                f"{label} is gated. Accept the data set's terms on its Hub page, then log in with "
                "`hf auth login`, or set HF_TOKEN."
            ) from error
        if cause := transient_cause(error):
            raise Unavailable(
                f"{label} could not be fetched: {cause}. What is done is kept, so run the "
                "command again when the Hub answers."
            ) from error
        raise UsageError(f"{label} did not load: {first_line(error)}.") from error


def is_gated(error: BaseException) -> bool:
    # `datasets` may drop the cause, and raise what it does for a name that is not found.
    return "GatedRepoError" in error_kinds(error) or "is a gated dataset" in str(error)


def transient_cause(error: BaseException) -> str | None:
    """Name the fault of the server or the network behind an error; None if there is none."""
    for cause in _causes(error):
        if _OF_THE_NETWORK & {kind.__name__ for kind in type(cause).__mro__}:
            return first_line(error)
        if response := getattr(cause, "response", None):
            return f"HTTP {response.status_code}" if response.status_code in _TRANSIENT else None
    return None


def asked_wait(error: BaseException) -> int:
    """Return the seconds that the server's answer behind an error asks us to wait, or 0."""
    for response in filter(None, (getattr(x, "response", None) for x in _causes(error))):
        limit = response.headers.get("RateLimit", "") if response.status_code == 429 else ""
        after = re.fullmatch(r"([0-9]+)", response.headers.get("Retry-After", ""))
        if said := after or re.search(r"\bt=([0-9]+)", limit):
            return min(int(said[1]), _LONGEST_ASKED_WAIT)
    return 0


def error_kinds(error: BaseException) -> set[str]:
    """Name the classes of an error and its causes, whichever HTTP library the client uses."""
    return {kind.__name__ for cause in _causes(error) for kind in type(cause).__mro__}


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__  # `datasets` hides some causes.
