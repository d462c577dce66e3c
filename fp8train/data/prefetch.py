"""Keeps the reading of batches off the step's critical path."""

from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Place = TypeVar("Place")


def prefetch(
    fetch: Callable[[Place], tuple[Item, Place]], start: Place
) -> Generator[tuple[Item, Place], None, None]:
    """Yield each item with the position after it, while a thread already fetches the next."""
    with ThreadPoolExecutor(1, "prefetch") as thread:
        upcoming = thread.submit(fetch, start)
        while True:
            item, position = upcoming.result()
            upcoming = thread.submit(fetch, position)
            yield item, position
