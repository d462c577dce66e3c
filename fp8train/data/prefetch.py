"""Keeps the reading of batches off the step's critical path."""

from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from fp8train.data.dataset import Position

Item = TypeVar("Item")


def prefetch(
    fetch: Callable[[Position], tuple[Item, Position]], start: Position
) -> Generator[tuple[Item, Position]]:
    """Yield each item with the position after it, while a thread already fetches the next."""
    with ThreadPoolExecutor(1, "prefetch") as thread:
        upcoming = thread.submit(fetch, start)
        while True:
            item, position = upcoming.result()
            upcoming = thread.submit(fetch, position)
            yield item, position
