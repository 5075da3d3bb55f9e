"""Working ahead in a thread, so that decoding overlaps inference."""

import time
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
_DEPTH = 2
# Where inference fills every core, a third thread costs more than a draw this short would.
_SHARE_WORTH_A_THREAD = 0.05
_ITEMS_TIMED = 8


def prefetch(items: Iterable[Item]) -> Generator[Item, None, None]:
    """Yield `items` in order, from a thread that stays ahead once that pays. Errors arrive in their turn."""
    source, shares = iter(items), deque[float](maxlen=_ITEMS_TIMED)
    while len(shares) < _ITEMS_TIMED or sorted(shares)[_ITEMS_TIMED // 2] < _SHARE_WORTH_A_THREAD:
        start = time.perf_counter()
        if (item := next(source, None)) is None:
            return
        drawn = time.perf_counter()
        yield item
        shares.append((drawn - start) / max(time.perf_counter() - start, 1e-9))
    with ThreadPoolExecutor(1) as worker:
        ahead = deque(worker.submit(next, source, None) for _ in range(_DEPTH))
        try:
            while (item := ahead.popleft().result()) is not None:
                ahead.append(worker.submit(next, source, None))
                yield item
        finally:
            for future in ahead:
                future.cancel()
