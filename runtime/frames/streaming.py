"""Detection over a source of frames, with decoding overlapped."""

from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass

import numpy as np

from edgecal.runtime.common.files import PathLike
from edgecal.runtime.detections import Detections
from edgecal.runtime.formats.identity import as_names
from edgecal.runtime.frames.images import Frame, Picture, load_picture
from edgecal.runtime.frames.letterbox import Letterboxed
from edgecal.runtime.frames.prefetch import prefetch
from edgecal.runtime.frames.sources import Source, open_source


@dataclass(frozen=True)
class StreamResult:
    index: int
    """The frame's place in the source. A live source skips the numbers of frames that it dropped."""
    name: str
    size: tuple[int, int]
    """Width and height."""
    detections: Detections
    _frame: Frame

    @property
    def frame(self) -> np.ndarray:
        """The whole frame as BGR. An image file is decoded again for this, at its full size."""
        return load_picture(self._frame).pixels


def stream(
    source: PathLike | int | Iterable[Frame] | Source,
    prepare: Callable[[Frame], Letterboxed | Picture],
    detect: Callable[..., Detections],
    threshold: float | str | None,
    classes: Iterable[str] | None,
    one_label: bool,
) -> Generator[StreamResult, None, None]:
    opened, wanted = open_source(source), as_names(classes)
    prepared = ((item, prepare(item.frame)) for item in opened)
    # A frame that was fetched ahead from a live source would be stale by its turn.
    for item, ready in prepared if opened.live else prefetch(prepared):
        found = detect(ready, threshold, classes=wanted, one_label=one_label)
        yield StreamResult(item.index, item.name, ready.size, found, item.frame)
