"""Independent pieces of NumPy work, side by side."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from threadpoolctl import threadpool_limits

Item = TypeVar("Item")
Result = TypeVar("Result")
# Each piece in progress holds copies of the rows, so large jobs take turns.
_ROWS_AT_ONCE = 4_000_000


def side_by_side(work: Callable[[Item], Result], items: Sequence[Item], rows: int) -> list[Result]:
    """`work` on each item, in order. `rows` is how many detections one piece handles."""
    workers = min(len(items), os.cpu_count() or 1, _ROWS_AT_ONCE // max(rows, 1))
    if workers < 2:
        return [work(item) for item in items]
    # The matrices are too narrow for BLAS's own threads to gain as much.
    with threadpool_limits(1), ThreadPoolExecutor(workers) as pool:
        return list(pool.map(work, items))
