"""Detection over a source of frames, with decoding overlapped."""

from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from edgecal.runtime.detections import Detections
from edgecal.runtime.errors import UnreadableImage
from edgecal.runtime.frames.images import Frame, load_picture
from edgecal.runtime.frames.prefetch import prefetch
from edgecal.runtime.frames.sources import Source, SourceFrame

Ready = TypeVar("Ready")


@dataclass(frozen=True)
class StreamResult:
    """One frame of a stream, with its detections."""

    index: int
    """The frame's place in its source. A live source skips the numbers of frames that it dropped."""
    name: str
    source: str
    """The name of the folder, video or camera that the frame came from."""
    timestamp: float
    """Seconds: into a video, or since 1970 for when a frame arrived or an image file was last changed."""
    size: tuple[int, int]
    """Width and height."""
    detections: Detections
    _frame: Frame

    @classmethod
    def of(cls, item: SourceFrame, size: tuple[int, int], detections: Detections) -> "StreamResult":
        return cls(item.index, item.name, item.source, item.timestamp, size, detections, item.frame)

    @property
    def frame(self) -> np.ndarray:
        """The whole frame as BGR. An image file is decoded again for this, at its full size."""
        return load_picture(self._frame).pixels


def prepared_frames(
    source: Source, prepare: Callable[[Frame], Ready]
) -> Generator[tuple[SourceFrame, Ready], None, None]:
    """Each frame with what `prepare` makes of it, worked out ahead where that pays."""

    def prepared() -> Generator[tuple[SourceFrame, Ready], None, None]:
        for item in source:
            try:
                ready = prepare(item.frame)
            except UnreadableImage as error:
                if source.on_unreadable is None:
                    raise
                source.on_unreadable(item, error)
            else:
                yield item, ready

    with closing(prepared()) as items:
        # A frame that was fetched ahead from a live source would be stale by its turn.
        yield from items if source.live else prefetch(items)
