"""Working ahead in a thread, so that decoding overlaps inference."""

from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")


def prefetch(items: Iterable[Item], depth: int = 2) -> Generator[Item, None, None]:
    """Yield `items` in order while a thread draws up to `depth` more. Errors arrive in their turn."""
    source = iter(items)
    with ThreadPoolExecutor(1) as worker:
        ahead = deque(worker.submit(next, source, None) for _ in range(depth))
        try:
            while (item := ahead.popleft().result()) is not None:
                ahead.append(worker.submit(next, source, None))
                yield item
        finally:
            for future in ahead:
                future.cancel()
