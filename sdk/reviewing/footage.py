"""A few hundred distinct frames that stand for footage of any length."""

import hashlib
import os
import re
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

import cv2
import numpy as np

from edgecal.exporters.options import GraphOptions
from edgecal.runtime.adaptation.statistics import frame_appearance
from edgecal.runtime.common.files import PathLike, read_bytes
from edgecal.runtime.common.outputs import Outputs
from edgecal.runtime.detector import Detector
from edgecal.runtime.errors import EdgecalError, UnreadableImage
from edgecal.runtime.formats.identity import class_mask, is_padding
from edgecal.runtime.formats.run import Run, RunInfo
from edgecal.runtime.frames.images import Frame, decode_image, load_picture
from edgecal.runtime.frames.sources import Frames, Source, SourceFrame, Video, open_source
from edgecal.runtime.inference.boxes import paired_iou
from edgecal.sdk.commands.collection import opened_model
from edgecal.sdk.datasets import open_frames
from edgecal.sdk.datasets.options import LabelOptions

Footage = PathLike | int | Iterable[Frame] | Source

# A box is a copy of another, such as a parked car, at this IoU in a frame that looks this much alike.
COPY_IOU, SAME_VIEW = 0.75, 0.92
# A frame is new if a box with this raw logit (a score of 0.2) has no copy in the frames most like it.
_NOTABLE_LOGIT, _LIKEST_FRAMES = -1.4, 8
_READS_PER_FRAME, _FRAMES_FOR_SHAPE = 4, 12
_LIVE_SECONDS_APART = 0.5
# A video of unknown length cannot be sought in, so it is read through at this step.
_FRAMES_APART = 10
_JPEG_QUALITY = 95


@contextmanager
def opened_scan(
    model: PathLike | Detector, footage: Footage, outputs: Outputs, backend: str | None, threads: int | None
) -> Iterator["Scan"]:
    """A data set's labels are read only for its list of images. No output may replace what is read."""
    if isinstance(footage, str | os.PathLike):
        source, data = open_frames(footage, LabelOptions(), need_labels=False)
        outputs.protect(data.files if data else ())
    else:
        source = open_source(footage)
    outputs.protect(source.files)
    frames = spread_frames(source)
    first, sizes = list(islice(frames, _FRAMES_FOR_SHAPE if source.files[1:] else 1)), []
    for item in first:
        with suppress(UnreadableImage):
            sizes.append(load_picture(item.frame, enough=1).size)
    with ExitStack() as stack:
        try:
            # A source model gets the input size that `calibrate` will give it for these frames.
            shapes = np.array(sizes) if sizes else None
            opening = opened_model(model, (), backend, threads, GraphOptions(), outputs, frame_sizes=shapes)
            detector = stack.enter_context(opening)
        except EdgecalError as error:
            if "--classes" not in str(error):
                raise
            # Here that option picks among the prompts, and cannot name them.
            raise EdgecalError(f"{error} Do that with 'edgecal export', and use its model here.") from error
        yield Scan(detector, source, chain(first, frames))


def named_classes(detector: Detector, classes: Iterable[str] | None) -> np.ndarray:
    """A mask over the detector's classes: all but its padding, or those named."""
    chosen = class_mask(detector.class_names, classes) & [
        not is_padding(name) for name in detector.class_names
    ]
    if not chosen.any():
        raise EdgecalError("The list of classes is empty. Name one at least, or leave the list out.")
    return chosen


def spread_frames(source: Source) -> Iterator[SourceFrame]:
    """The frames in an order whose every beginning is spread over all of the footage."""
    if source.live:
        return _paced(source)
    if isinstance(source, Video):
        if source.count is None:
            return (item for item in source if item.index % _FRAMES_APART == 0)
        return (item for index in _spread(source.count) if (item := source.frame_at(index)))
    if isinstance(source, Frames) and source.count is not None:
        listed = list(source)
        return (listed[index] for index in _spread(len(listed)))
    return iter(source)


def _spread(count: int) -> Iterator[int]:
    """Every index once, by steps of the golden ratio: no rhythm in the footage can keep in time with it."""
    step = round(count * (5**0.5 - 1) / 2)
    while np.gcd(step, count) > 1:
        step += 1
    return ((count // 2 + number * step) % count for number in range(count))


def _paced(source: Source) -> Iterator[SourceFrame]:
    due = 0.0
    for item in source:
        if time.monotonic() >= due:
            due = time.monotonic() + _LIVE_SECONDS_APART
            yield item


@dataclass(frozen=True)
class Still:
    """A frame as a picture file's bytes. The detector sees these bytes, now and in any later `collect`."""

    name: str
    content: bytes
    suffix: str

    @classmethod
    def of(cls, item: SourceFrame) -> "Still":
        if isinstance(item.frame, str | Path):
            return cls(item.name, read_bytes(item.frame, "image"), Path(item.frame).suffix.lower())
        return cls(item.name, as_jpeg(load_picture(item.frame).pixels), ".jpg")

    @property
    def file_name(self) -> str:
        """Safe on any file system, and different for any other picture."""
        readable = re.sub(r"[^A-Za-z0-9]+", "-", self.name.removesuffix(self.suffix))[-40:]
        return f"{readable}-{hashlib.sha256(self.content).hexdigest()[:12]}".lstrip("-") + self.suffix

    def observe(self, detector: Detector) -> Run:
        """A run of this one frame."""
        identity = detector.spec.identity
        ready = detector.prepare(decode_image(self.content, self.name, identity.decode_size))
        seen, (_, thumbnail) = detector.observe(ready), frame_appearance(ready)
        return Run(
            info=RunInfo(class_names=detector.class_names, identity=identity),
            image_names=np.array([self.name]),
            image_sizes=np.array([[ready.placement.frame_width, ready.placement.frame_height]], np.int32),
            survivors=seen.survivors,
            thumbnails=thumbnail[None].astype(np.float16),
        )


def as_jpeg(pixels: np.ndarray, quality: int = _JPEG_QUALITY) -> bytes:
    done, encoded = cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, quality])
    if not done:
        raise EdgecalError(f"Cannot store a frame of shape {pixels.shape} as a JPEG. Shrink the footage.")
    return encoded.tobytes()


class Scan:
    """Reads footage for frames that show something which the frames so far do not."""

    def __init__(self, detector: Detector, source: Source, frames: Iterator[SourceFrame]) -> None:
        self.detector, self.source, self._frames = detector, source, frames
        self._kept: list[Run] = []
        self._looks: list[np.ndarray] = []
        self._repeats, self._unreadable = 0, list[str]()

    @property
    def notes(self) -> list[str]:
        notes = [f"Frames passed over as repeats of others: {self._repeats}."] if self._repeats else []
        if self._unreadable:
            notes.append(f"Frames that could not be read: {len(self._unreadable)}. {self._unreadable[0]}")
        return notes

    def remember(self, still: Still) -> Run:
        """Count a frame from an earlier scan as kept."""
        return self._keep(still.observe(self.detector))

    def new_frames(self, wanted: int, stopping: threading.Event | None = None) -> Iterator[tuple[Still, Run]]:
        """Gives up once it has read several times as many as are `wanted` in all."""
        known = set() if self.source.live else {str(frame.image_names[0]) for frame in self._kept}
        for item in islice(self._frames, _READS_PER_FRAME * wanted):
            if stopping is not None and stopping.is_set():
                return
            if item.name in known:
                continue
            try:
                still = Still.of(item)
                observed = still.observe(self.detector)
            except UnreadableImage as error:
                self._unreadable.append(str(error))
                continue
            if self._is_repeat(observed):
                self._repeats += 1
            else:
                yield still, self._keep(observed)
        if not self._kept:
            raise EdgecalError(
                f"{self.source.name} gave no frame that can be read. {''.join(self._unreadable[:1])}"
            )

    def _keep(self, frame: Run) -> Run:
        assert frame.thumbnails is not None
        self._kept.append(frame)
        self._looks.append(frame.thumbnails[0].astype(np.float32))
        return frame

    def _is_repeat(self, frame: Run) -> bool:
        """The look alone would not tell, since every frame of a fixed camera has it."""
        if not self._kept:
            return False
        assert frame.thumbnails is not None
        likeness = np.array(self._looks) @ frame.thumbnails[0].astype(np.float32)
        likest = [index for index in np.argsort(-likeness)[:_LIKEST_FRAMES] if likeness[index] > SAME_VIEW]
        return any(_holds_copies(self._kept[index], frame) for index in likest)


def _holds_copies(kept: Run, frame: Run) -> bool:
    old, new = kept.survivors, frame.survivors
    notable = new.logit > _NOTABLE_LOGIT
    iou = paired_iou(new.xyxy[notable, None], old.xyxy) * (new.class_id[notable, None] == old.class_id)
    return bool((iou.max(axis=1, initial=0) >= COPY_IOU).all())
