"""Lists, reads, writes and deletes the objects under one URL. The clients do the retrying."""

import base64
import contextlib
import hashlib
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from fp8train.errors import Failure
from fp8train.stores.clients import client_for
from fp8train.stores.faults import StoreDown, explained

T = TypeVar("T")
U = TypeVar("U")

THREADS = 8
_REQUEST_SECONDS = 600


class Absent(Failure):
    """The object that was to be read is not in the store."""


class Listed(NamedTuple):
    """What a listing says of an object."""

    size: int
    version: str  # changes with its content


class Store:
    """The objects under `url`, each named by the rest of its path. Failures are `StoreFault`s."""

    def __init__(self, url: str) -> None:
        self.url = url if url.endswith(":///") else url.rstrip("/")
        self._scheme, _, self._root = self.url.partition("://")
        with self._trying("open"):
            self._system = client_for(url)

    def list(self, folder: str = "", seconds: float = _REQUEST_SECONDS) -> dict[str, Listed]:
        """List all that lies in `folder`, at any depth. A URL that is one object has it as ""."""
        top = f"{self._root}/{folder}".removesuffix("/")
        with self._trying("list"):
            found = self._system.find(top, detail=True, **self._limit(seconds))
        return {
            name[len(self._root) :].lstrip("/"): Listed(int(x["size"]), _version(x))
            for name, x in found.items()
            if f"{name}/".startswith(f"{top}/") and x["type"] != "directory" and name[-1] != "/"
        }

    def read(self, name: str, start: int | None = None, stop: int | None = None) -> bytes:
        """Return an object, or a range of its bytes. Raises `Absent`."""
        with self._trying("read"):
            try:
                return self._system.cat_file(self._at(name), start=start, end=stop, **self._limit())
            except FileNotFoundError:
                raise Absent(f"{self.url}/{name}".removesuffix("/") + " is gone.") from None

    def write(self, name: str, content: bytes) -> None:
        """Write an object in one request, and have it checked against its MD5."""
        options = self._limit()  # The client for GCS is set to compare the store's own.
        if self._scheme == "s3":
            options["ContentMD5"] = base64.b64encode(bytes.fromhex(md5(content))).decode()
        try:
            with self._trying("write to"):
                self._system.pipe_file(self._at(name), content, **options)
            if self._scheme == "file" and self.read(name) != content:
                raise StoreDown(f"{self.url} does not give back what is written there.")
        except StoreDown:
            if self._scheme != "s3":  # They are checked only once they are there.
                self.delete(name)
            raise

    def delete(self, name: str) -> None:
        with self._trying("delete from"), contextlib.suppress(FileNotFoundError):
            self._system.rm_file(self._at(name), **self._limit())

    def _at(self, name: str) -> str:
        return f"{self._root}/{name}" if name else self._root

    def _limit(self, seconds: float = _REQUEST_SECONDS) -> dict[str, Any]:
        return {"timeout": seconds} if self._system.async_impl else {}

    @contextlib.contextmanager
    def _trying(self, doing: str) -> Iterator[None]:
        try:
            yield
        except (Failure, MemoryError):
            raise
        except Exception as error:  # The clients' errors share no base class.
            raise explained(error, self.url, doing) from None


def md5(content: bytes) -> str:
    """Return the checksum that both S3 and GCS can verify."""
    return hashlib.md5(content, usedforsecurity=False).hexdigest()


def in_parallel(work: Callable[[T], U], items: Sequence[T]) -> list[U]:
    """Return `work` of each item, done on several threads. The first error ends it.

    An executor's threads would hold up the program's exit for as long as a request hangs.
    """
    pending, results = queue.SimpleQueue[int](), dict[int, U]()
    errors: list[BaseException] = []

    def serve() -> None:
        try:
            while not errors:
                number = pending.get_nowait()
                results[number] = work(items[number])
        except queue.Empty:
            pass
        except BaseException as error:
            errors.append(error)

    for number in range(len(items)):
        pending.put(number)
    threads = [threading.Thread(target=serve, name="store", daemon=True) for _ in items[:THREADS]]
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    except KeyboardInterrupt as interrupt:
        errors.insert(0, interrupt)
    if errors:
        raise errors[0]
    return [results[number] for number in range(len(items))]


def _version(details: dict[str, Any]) -> str:
    return str(details.get("ETag") or details.get("generation") or details.get("mtime"))
