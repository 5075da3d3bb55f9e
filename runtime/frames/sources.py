"""Frames from images, folders and video files, and choosing the reader for what a user names."""

import logging
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Union

import cv2
import numpy as np

from edgecal.runtime.common import defaults
from edgecal.runtime.common.files import PathLike
from edgecal.runtime.common.privacy import without_secrets
from edgecal.runtime.errors import EdgecalError, UnreadableImage
from edgecal.runtime.frames.capture import Address, Capture
from edgecal.runtime.frames.images import IMAGE_SUFFIXES, UNREADABLE_SUFFIXES, Frame

_SUFFIXES = ".3gp .avi .flv .h264 .h265 .m2ts .m4v .mkv .mov .mp4 .mpeg .mpg .mts .ts .webm .wmv"
VIDEO_SUFFIXES = frozenset(_SUFFIXES.split())
USUAL_RATE = 30.0
# Elements that give a GStreamer pipeline an end, after which opening it again would repeat it.
_FINITE_PIPELINE = re.compile(r"filesrc|file://|num-buffers\s*=\s*\d")
# A CSI camera gives raw sensor data, which only the Jetson's own element can develop.
_CSI_PIPELINE = (
    "nvarguscamerasrc sensor-id={sensor} ! video/x-raw(memory:NVMM),width=1920,height=1080,framerate=30/1 "
    "! nvvidconv ! video/x-raw,format=BGRx ! videoconvert ! video/x-raw,format=BGR "
    "! appsink drop=true max-buffers=1 sync=false"
)
_CAMERA_FOLDER = Path("/sys/class/video4linux")
log = logging.getLogger("edgecal")

OneSource = Union[PathLike, int, Iterable[Frame], "Source"]
AnySource = OneSource | Sequence[OneSource] | Mapping[str, OneSource]


@dataclass(frozen=True)
class SourceFrame:
    index: int
    """Its place in its source. A live source skips numbers where it dropped frames."""
    name: str
    frame: Frame
    source: str = ""
    timestamp: float = 0.0
    """Seconds: into a video, or since 1970 for when a frame arrived or an image file was last changed."""


class Source:
    """Frames in order."""

    live = False
    several = False
    """Whether the frames come from more than one source."""
    rate = USUAL_RATE
    on_unreadable: Callable[[SourceFrame, UnreadableImage], None] | None = None
    """If set, a stream reports a frame that cannot be decoded to this, and goes on."""

    def __init__(self, name: str, count: int | None) -> None:
        self.name, self.count = name, count

    def __iter__(self) -> Iterator[SourceFrame]:
        raise NotImplementedError

    @property
    def files(self) -> list[Path]:
        """The files that it reads."""
        return []

    @property
    def parts(self) -> "Sequence[Source]":
        """The single sources that its frames come from."""
        return [self]


class Frames(Source):
    """Anything iterable: arrays, paths or PIL images."""

    def __init__(self, frames: Iterable[Frame], name: str = "", names: Sequence[str] | None = None) -> None:
        super().__init__(name, len(frames) if isinstance(frames, Sequence) else None)
        self.frames, self.names = frames, names

    def __iter__(self) -> Iterator[SourceFrame]:
        for index, frame in enumerate(self.frames):
            name, timestamp = str(index), time.time()
            if isinstance(frame, str | os.PathLike):
                name = str(frame)
                timestamp = Path(frame).stat().st_mtime if os.path.isfile(frame) else timestamp  # noqa: PTH113
            elif self.count is None and isinstance(frame, np.ndarray):
                # A camera's generator may refill one buffer while an earlier frame is still in use.
                frame = frame.copy()
            yield SourceFrame(index, self.names[index] if self.names else name, frame, self.name, timestamp)

    @property
    def files(self) -> list[Path]:
        listed = self.frames if isinstance(self.frames, Sequence) else ()
        return [Path(frame) for frame in listed if isinstance(frame, str | os.PathLike)]


class Video(Source):
    """Every frame of something that has an end."""

    def __init__(self, capture: Capture, name: str, path: Path | None = None) -> None:
        super().__init__(name, capture.stated_frames)
        self._capture, self.path = capture, path
        self.rate = capture.rate or USUAL_RATE

    def __iter__(self) -> Iterator[SourceFrame]:
        index, seconds = 0, 0.0
        with self._capture as capture:
            while (pixels := capture.read()) is not None:
                seconds = capture.seconds or index / self.rate
                yield SourceFrame(index, f"{self.name}#{index}", pixels, self.name, seconds)
                index += 1
        if index == 0 or self._is_cut(index, seconds):
            stated = f" of the {self.count} that it states" if index < (self.count or 0) else ""
            raise EdgecalError(f"{self.name} is cut short or corrupt: it gave {index} frames{stated}.")

    def frame_at(self, index: int) -> SourceFrame | None:
        """One frame, by seeking; None where the video has none."""
        self._capture.seek(index)
        if (pixels := self._capture.read()) is None:
            return None
        return SourceFrame(index, f"{self.name}#{index}", pixels, self.name, self._capture.seconds)

    @property
    def files(self) -> list[Path]:
        return [self.path] if self.path else []

    def _is_cut(self, frames: int, seconds: float) -> bool:
        from edgecal.runtime.frames.containers import is_whole

        whole = is_whole(self.path) if self.path else None
        if whole is False:
            return True
        # A stated length is only an estimate, and at a varying rate the time says more than the count.
        reached = max(frames, seconds * self.rate + 1)
        return reached < 0.9 * (self.count or 0) - 5


def list_images(folder: Path, suffixes: frozenset[str] = IMAGE_SUFFIXES) -> list[Path]:
    """Every image under `folder`, less hidden files such as the `._` copies that macOS leaves."""
    found = []
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        found += [Path(parent, name) for name in files if not name.startswith(".")]
    return sorted(path for path in found if path.suffix.lower() in suffixes)


def open_source(source: AnySource, reconnect: float = defaults.RECONNECT_SECONDS) -> Source:
    """An image, a folder, a video, a camera, a URL, a GStreamer pipeline or frames, or several of those.

    A live source may be away for `reconnect` seconds before that is an error.
    """
    if not reconnect >= 0:
        raise EdgecalError(f"The time to reconnect must be 0 seconds or more; got {reconnect}.")
    if isinstance(source, Source):
        return source
    if isinstance(source, str | os.PathLike | int):
        return _open_named(str(source), reconnect)
    if isinstance(source, np.ndarray):
        return Frames([source] if source.ndim < 4 else source)
    if isinstance(source, Mapping) or (isinstance(source, Sequence) and not all(map(_is_frame, source))):
        from edgecal.runtime.frames.live import Several

        if isinstance(source, Mapping):
            return Several([open_source(one, reconnect) for one in source.values()], list(source))
        return Several([open_source(one, reconnect) for one in source])
    return Frames(source)  # type: ignore[arg-type]


def _is_frame(item: object) -> bool:
    if isinstance(item, str | os.PathLike):
        is_other_file = os.path.isfile(item) and Path(item).suffix.lower() not in VIDEO_SUFFIXES  # noqa: PTH113
        return is_other_file or (Path(item).suffix.lower() in IMAGE_SUFFIXES and "://" not in str(item))
    return isinstance(item, np.ndarray) or not isinstance(item, int | Source | Iterable)


def _open_named(text: str, reconnect: float) -> Source:
    path = Path(text)
    if os.path.isdir(text):  # noqa: PTH112 (Path.is_dir raises on a pipeline too long to be a name)
        return _open_folder(path)
    if os.path.isfile(text):  # noqa: PTH113
        if path.suffix.lower() not in VIDEO_SUFFIXES:
            return Frames([path], path.name, [path.name])
        return Video(Capture(Address(str(path.resolve()), path.name)), path.name, path)
    from edgecal.runtime.frames.live import Live

    address = _address_of(text.strip())
    capture = Capture(address, reconnect)
    has_length = address.api == cv2.CAP_FFMPEG and capture.stated_frames
    if has_length or (address.api == cv2.CAP_GSTREAMER and _FINITE_PIPELINE.search(text)):
        return Video(capture, address.name)
    return Live(capture, reconnect)


def _open_folder(folder: Path) -> Frames:
    pictures = list_images(folder, IMAGE_SUFFIXES | UNREADABLE_SUFFIXES)
    paths = [path for path in pictures if path.suffix.lower() in IMAGE_SUFFIXES]
    if others := [path for path in pictures if path.suffix.lower() in UNREADABLE_SUFFIXES]:
        log.warning(
            "Left out %d pictures of a kind that cannot be read, such as %r. Convert them to JPEG or PNG.",
            len(others),
            others[0].name,
        )
    if not paths:
        raise EdgecalError(f"The folder {folder} holds no images ({', '.join(sorted(IMAGE_SUFFIXES))}).")
    return Frames(paths, folder.resolve().name, [str(image.relative_to(folder)) for image in paths])


def _refuse_csi_camera(device: str) -> None:
    name = f"video{device}" if device.isdecimal() else Path(os.path.realpath(device)).name
    label = _CAMERA_FOLDER / name / "name"
    if label.is_file() and label.read_bytes().startswith(b"vi-output"):
        raise EdgecalError(
            f"Camera {device} is a Jetson's CSI camera, which gives only raw sensor data under that name. "
            f"Name it as csi://{name.removeprefix('video')}."
        )


def _address_of(text: str) -> Address:
    if text.isdecimal() or text.startswith(("/dev/video", "/dev/v4l/")):
        _refuse_csi_camera(text)
        return Address(int(text) if text.isdecimal() else text, f"camera {text}")
    if sensor := re.fullmatch(r"csi:(?://)?(\d+)", text, re.IGNORECASE):
        return Address(_CSI_PIPELINE.format(sensor=sensor[1]), f"CSI camera {sensor[1]}", cv2.CAP_GSTREAMER)
    if scheme := re.match(r"[a-z][a-z0-9+]*://", text, re.IGNORECASE):
        # FFmpeg knows its protocols in lower case only.
        return Address(scheme[0].lower() + text[scheme.end() :], without_secrets(text), cv2.CAP_FFMPEG)
    if "!" in text and "appsink" in text:
        return Address(text, "the GStreamer pipeline", cv2.CAP_GSTREAMER)
    if re.search(r":.*@|://|passw|pwd|user-pw", text, re.IGNORECASE):
        text = "that source (not shown, in case it holds a password)"
    raise EdgecalError(
        f"Cannot find {text}. "
        "Expected an image, a folder, a video, a camera's number, a URL such as rtsp://camera/stream, "
        "or a GStreamer pipeline that ends in appsink."
    )
