"""One opening of a video, camera or stream, by OpenCV."""

import os
from dataclasses import dataclass, field

import cv2
import numpy as np

from edgecal.runtime.errors import EdgecalError

# How long opening, or one read, may block. A slow camera needs a few seconds for its first key frame.
SHORTEST_WAIT, LONGEST_WAIT = 2.0, 10.0
_HIGHEST_RATE = 1000
# Streams without an end state nonsense as their length.
_MOST_FRAMES = 10**8
_FFMPEG_QUIET = "-8"


@dataclass(frozen=True)
class Address:
    location: str | int = field(repr=False)
    """What OpenCV opens. It may hold a password."""
    name: str
    """What messages and results show."""
    api: int = cv2.CAP_ANY


class Capture:
    def __init__(self, address: Address, wait: float = LONGEST_WAIT) -> None:
        self.address = address
        self.wait = min(max(wait, SHORTEST_WAIT), LONGEST_WAIT)
        if address.api == cv2.CAP_GSTREAMER and not cv2.videoio_registry.hasBackend(cv2.CAP_GSTREAMER):
            raise EdgecalError(
                f"Opening {address.name} needs GStreamer, and this OpenCV was built without it. "
                "Uninstall pip's OpenCV, and use JetPack's or your distribution's."
            )
        self._video = self._open()
        if not self._video.isOpened():
            raise EdgecalError(f"Cannot open {address.name} as a video, camera or stream.")
        count, rate = self._video.get(cv2.CAP_PROP_FRAME_COUNT), self._video.get(cv2.CAP_PROP_FPS)
        self.stated_frames = int(count) if 1 <= count < _MOST_FRAMES else None
        self.rate = rate if 0 < rate <= _HIGHEST_RATE else None

    def read(self) -> np.ndarray | None:
        """The next frame, or None at the end or after a failure."""
        was_read, pixels = self._video.read()
        return pixels if was_read else None

    def seek(self, index: int) -> None:
        self._video.set(cv2.CAP_PROP_POS_FRAMES, index)

    @property
    def seconds(self) -> float:
        """The time of the last frame in its video."""
        return max(self._video.get(cv2.CAP_PROP_POS_MSEC), 0) / 1000

    def __enter__(self) -> "Capture":
        return self

    def __exit__(self, *_: object) -> None:
        self._video.release()

    def _open(self) -> cv2.VideoCapture:
        location, api = self.address.location, self.address.api
        if api == cv2.CAP_ANY:
            return cv2.VideoCapture(location, api)
        # The libraries' own messages would repeat the address, password and all.
        os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", _FFMPEG_QUIET)
        logs = getattr(cv2.utils, "logging", cv2)
        level = logs.setLogLevel(0)
        try:
            return cv2.VideoCapture(location, api, self._timeouts())
        finally:
            logs.setLogLevel(level)

    def _timeouts(self) -> list[int]:
        version = tuple(int(part) for part in cv2.__version__.split(".")[:2])
        # Before 4.7, the GStreamer reader refuses to open when it is given them.
        if self.address.api == cv2.CAP_GSTREAMER and version < (4, 7):
            return []
        milliseconds = round(1000 * self.wait)
        return [cv2.CAP_PROP_OPEN_TIMEOUT_MSEC, milliseconds, cv2.CAP_PROP_READ_TIMEOUT_MSEC, milliseconds]
