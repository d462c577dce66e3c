"""Reads a file on the Hub a block at a time, and outlasts a passing fault of the network."""

import io
import logging
import re
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import filelock

from fp8train.errors import Failure, UsageError, first_line

log = logging.getLogger(__name__)

T = TypeVar("T")

WAITS: Sequence[float] = (1, 2, 4, 8, 15, 30)  # in seconds, between one try and the next
_LONGEST_WAIT = 600
_PASSING = (408, 429, 500, 502, 503, 504)
# By name, since each major version of `huggingface_hub` has another HTTP library.
_OF_THE_NETWORK = {"TransportError", "ConnectionResetError"}
# Blocks grow with their place, so a file's start is cheap, and its whole takes few requests.
_SMALLEST_BLOCK, _LARGEST_BLOCK = 2**20, 2**25


class RemoteFile(io.RawIOBase):
    """A seekable file over range requests. Workers share the blocks that lie in `folder`."""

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
        import huggingface_hub as hub
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

        def once() -> bytes:
            asked = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
            response = hub.get_session().get(
                self._url, headers=build_hf_headers() | asked, timeout=30
            )
            hf_raise_for_status(response)
            body = response.content if response.status_code == 206 else response.content[start:stop]
            if len(body) != stop - start:
                raise ConnectionResetError("the answer was cut short")
            return body

        return patiently(once, self._label)


def patiently(action: Callable[[], T], label: str) -> T:
    """Run `action`, and again after each passing fault. A lasting one is a `Failure`."""
    waits = iter(WAITS)
    while True:
        try:
            return action()
        except Failure:
            raise
        except Exception as error:  # The Hub's clients share no base class.
            refuse_if_gated(error, label)
            if (asked := asked_wait(error)) is None:
                raise UsageError(f"{label} did not load: {first_line(error)}.") from error
            cause = f"HTTP {own.status_code}" if (own := _response(error)) else first_line(error)
            if (wait := next(waits, None)) is None:
                raise Failure(
                    f"{label} could not be fetched: {cause}. What is done is kept, so run the "
                    "command again when the Hub answers."
                ) from error
            log.warning(f"{label}: {cause}. Trying again in {max(wait, asked):g} s.")
            time.sleep(max(wait, asked))


def asked_wait(error: BaseException) -> float | None:
    """For a fault that may pass, the seconds that the server asks us to wait. Otherwise None."""
    if response := _response(error):
        if response.status_code not in _PASSING:
            return None
        headers = response.headers
        said = re.match(r"([0-9]+)$", headers.get("Retry-After", "")) or re.search(
            r"\bt=([0-9]+)", headers.get("RateLimit", "") * (response.status_code == 429)
        )
        return min(int(said[1]), _LONGEST_WAIT) if said else 0
    return 0 if kinds_of(error) & _OF_THE_NETWORK else None


def refuse_if_gated(error: BaseException, label: str) -> None:
    # `datasets` drops the cause, and raises what it does for a name that is not found.
    if "GatedRepoError" in kinds_of(error) or "is a gated dataset" in str(error):
        raise UsageError(
            f"{label} is gated. Accept the data set's terms on its Hub page, then log in with "
            "`hf auth login`, or set HF_TOKEN."
        ) from error


def kinds_of(error: BaseException) -> set[str]:
    """The names of the classes of an error, and of those that caused it."""
    return {kind.__name__ for cause in _causes(error) for kind in type(cause).__mro__}


def _response(error: BaseException) -> Any:
    """The server's answer that led to `error`, unless the network failed since."""
    for cause in _causes(error):
        if _OF_THE_NETWORK & {kind.__name__ for kind in type(cause).__mro__}:
            break
        if response := getattr(cause, "response", None):
            return response
    return None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__  # `datasets` hides some causes.
