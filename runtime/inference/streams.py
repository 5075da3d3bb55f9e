"""Detection over an open source, in batches, with the next frames prepared meanwhile."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from typing import TypeVar

from edgecal.runtime.detections import Detections
from edgecal.runtime.frames.images import Frame, Picture
from edgecal.runtime.frames.letterbox import Letterboxed
from edgecal.runtime.frames.sources import Source
from edgecal.runtime.frames.streaming import StreamResult, prepared_frames

Item = TypeVar("Item")
Ready = TypeVar("Ready", Letterboxed, Picture)


def stream_results(
    source: Source,
    prepare: Callable[[Frame], Ready],
    detect: Callable[[list[Ready], list[str | None]], list[Detections]],
    batch: int = 1,
) -> Generator[StreamResult, None, None]:
    """`detect` takes up to `batch` frames with the names of their sources, if there are several."""
    # One camera's frame would grow stale while it waited for the next ones.
    size = 1 if source.live and not source.several else batch
    with closing(prepared_frames(source, prepare)) as prepared:
        for group in _in_groups(prepared, size):
            names = [item.source if source.several else None for item, _ in group]
            found = detect([ready for _, ready in group], names)
            for (item, ready), detections in zip(group, found, strict=True):
                yield StreamResult.of(item, ready.size, detections)


def _in_groups(items: Iterator[Item], size: int) -> Iterator[list[Item]]:
    """An error comes after the items that were ahead of it."""
    while True:
        group: list[Item] = []
        try:
            while len(group) < size:
                group.append(next(items))
        except Exception as end:
            if group:
                yield group
            if isinstance(end, StopIteration):
                return
            raise
        yield group
