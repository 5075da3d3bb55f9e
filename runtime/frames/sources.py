"""Frames from images, folders, video files, cameras and network streams."""

import os
import re
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import cv2
import numpy as np

from edgecal.runtime.common.files import PathLike
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.frames.images import IMAGE_SUFFIXES, Frame

VIDEO_SUFFIXES = frozenset({".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".ts", ".webm", ".wmv"})
_TIMEOUT_MS = 10_000
_USUAL_RATE = 30.0


@dataclass(frozen=True)
class SourceFrame:
    index: int
    """Its place in the source. A live source skips numbers where it dropped frames."""
    name: str
    frame: Frame


class Source:
    """Frames in order."""

    live = False
    rate = _USUAL_RATE

    def __init__(self, name: str, count: int | None) -> None:
        self.name, self.count = name, count

    def __iter__(self) -> Iterator[SourceFrame]:
        raise NotImplementedError


class Frames(Source):
    """Anything iterable: arrays, paths or PIL images."""

    def __init__(self, frames: Iterable[Frame], name: str = "", names: Sequence[str] | None = None) -> None:
        super().__init__(name, len(frames) if isinstance(frames, Sequence) else None)
        self.frames, self.names = frames, names

    def __iter__(self) -> Iterator[SourceFrame]:
        for index, frame in enumerate(self.frames):
            own_name = str(frame) if isinstance(frame, str | os.PathLike) else str(index)
            # A camera's generator may refill one buffer while an earlier frame is still in use.
            frame = frame.copy() if self.count is None and isinstance(frame, np.ndarray) else frame
            yield SourceFrame(index, self.names[index] if self.names else own_name, frame)


class Video(Source):
    """Every frame of a file."""

    def __init__(self, address: str | int, name: str, api: int = cv2.CAP_ANY) -> None:
        timeouts = [cv2.CAP_PROP_OPEN_TIMEOUT_MSEC, _TIMEOUT_MS, cv2.CAP_PROP_READ_TIMEOUT_MSEC, _TIMEOUT_MS]
        self._capture = cv2.VideoCapture(address, api, timeouts if api != cv2.CAP_ANY else [])
        if not self._capture.isOpened():
            raise EdgecalError(f"Cannot open {name} as a video, camera or stream.")
        super().__init__(
            name, None if self.live else max(int(self._capture.get(cv2.CAP_PROP_FRAME_COUNT)), 0) or None
        )
        rate = self._capture.get(cv2.CAP_PROP_FPS)
        self.rate = rate if 0 < rate <= 1000 else _USUAL_RATE

    def __iter__(self) -> Iterator[SourceFrame]:
        index = 0
        try:
            while (read := self._capture.read())[0]:
                yield SourceFrame(index, f"{self.name}#{index}", read[1])
                index += 1
        finally:
            self._capture.release()
        # Containers estimate their length, so only a clear shortfall counts.
        if index == 0 or index < 0.9 * (self.count or 0) - 5:
            raise EdgecalError(
                f"{self.name} gave {index} of {self.count or 'its'} frames: it is cut short or corrupt."
            )


class Live(Video):
    """Always the newest frame: a thread reads as fast as they come, and unread ones are dropped."""

    live = True

    def __iter__(self) -> Iterator[SourceFrame]:
        return newest_only(super().__iter__())


def newest_only(frames: Iterator[SourceFrame]) -> Iterator[SourceFrame]:
    changed = threading.Condition()
    waiting: list[SourceFrame] = []
    ending: list[BaseException | None] = []

    def read() -> None:
        outcome = None
        try:
            for frame in frames:
                with changed:
                    waiting[:] = [frame]
                    changed.notify()
                if ending:
                    break
        except Exception as error:
            outcome = error
        with changed:
            ending.append(outcome)
            changed.notify()

    reader = threading.Thread(target=read, daemon=True)
    reader.start()
    try:
        while True:
            with changed:
                changed.wait_for(lambda: waiting or ending)
                if not waiting:
                    break
                frame = waiting.pop()
            yield frame
        if ending[0]:
            raise ending[0]
    finally:
        ending.append(None)
        reader.join(_TIMEOUT_MS / 1000)


def list_images(folder: Path) -> list[Path]:
    """Every image under `folder`, less hidden files such as the `._` copies that macOS leaves."""
    found = []
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        found += [Path(parent, name) for name in files if not name.startswith(".")]
    return sorted(path for path in found if path.suffix.lower() in IMAGE_SUFFIXES)


def open_source(source: PathLike | int | Iterable[Frame] | Source) -> Source:
    """An image, a folder, a video, a camera's number or device, a URL, a GStreamer pipeline, or frames."""
    if isinstance(source, Source):
        return source
    if not isinstance(source, str | os.PathLike | int):
        return Frames([source] if isinstance(source, np.ndarray) and source.ndim < 4 else source)
    text, path = str(source), Path(str(source))
    if os.path.isdir(text):  # noqa: PTH112 (Path.is_dir raises on a pipeline too long to be a name)
        if not (paths := list_images(path)):
            raise EdgecalError(f"The folder {path} holds no images ({', '.join(sorted(IMAGE_SUFFIXES))}).")
        return Frames(paths, path.resolve().name, [str(image.relative_to(path)) for image in paths])
    if os.path.isfile(text):  # noqa: PTH113
        is_video = path.suffix.lower() in VIDEO_SUFFIXES
        return Video(str(path.resolve()), path.name) if is_video else Frames([path], path.name, [path.name])
    if text.isdecimal() or text.startswith("/dev/video"):
        return Live(int(text) if text.isdecimal() else text, f"camera {text}")
    if re.match(r"[a-z]+://", text):
        # A camera's password must reach neither messages nor results.
        return Live(
            text, f"{text.split(':')[0]}://{urlsplit(text).netloc.rpartition('@')[2]}", cv2.CAP_FFMPEG
        )
    if "!" in text and "appsink" in text:
        if not cv2.videoio_registry.hasBackend(cv2.CAP_GSTREAMER):
            raise EdgecalError(
                "This OpenCV was built without GStreamer. Use JetPack's or your distribution's."
            )
        return Live(text, "the GStreamer pipeline", cv2.CAP_GSTREAMER)
    raise EdgecalError(
        f"Cannot find {text}. Expected an image, folder, video, camera number, URL or pipeline."
    )
