"""Frames with ONNX Runtime's detections on them, against which an engine is verified.

They have a file of their own because they may be a user's images, and models get passed around.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import ClassVar

import cv2
import numpy as np

from edgecal.runtime.common import kinds
from edgecal.runtime.common.files import PathLike, read_arrays, read_bytes
from edgecal.runtime.common.outputs import as_output
from edgecal.runtime.detector import Detector
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.frames.images import Frame, load_picture
from edgecal.runtime.frames.letterbox import Placement
from edgecal.runtime.frames.patterns import pattern_frames

VERSION = 1
# The columns of `detection_rows`.
BOX, CONFIDENCE, RAW_CONFIDENCE, CLASS = slice(0, 4), 4, 5, 6
_MOST_FRAMES = 32


def reference_path(model: PathLike) -> Path:
    return Path(model).with_suffix(".verify.npz")


@dataclass(frozen=True)
class Reference:
    FRAMES: ClassVar[int] = 8

    model_sha256: str
    frames: list[np.ndarray]
    rows: list[np.ndarray]
    """Per frame, as `detection_rows` gives them."""

    @classmethod
    def record(cls, model: PathLike, images: Sequence[Frame]) -> "Reference":
        """On `images`, or on made-up patterns if there are none."""
        with Detector(model, backend="ort-cpu", monitor=False) as detector:
            spec, frames = detector.spec, []
            for image in images or pattern_frames(*spec.identity.input_size, cls.FRAMES):
                pixels = load_picture(image, spec.identity.decode_size).pixels
                height, width = (
                    (spec.frame_size or spec.identity.input_size) if spec.frozen else pixels.shape[:2]
                )
                at = Placement.of(width, height, spec.identity)
                frames.append(cv2.resize(pixels, (at.width, at.height)))
            return cls(_digest(model), frames, [detection_rows(detector, frame) for frame in frames])

    def save(self, path: PathLike) -> None:
        arrays = {f"frame.{i}": x for i, x in enumerate(self.frames)} | {
            f"rows.{i}": x for i, x in enumerate(self.rows)
        }
        with as_output(path, kinds.REFERENCE).open() as file:
            np.savez_compressed(file, version=VERSION, model=self.model_sha256, **arrays)  # type: ignore[arg-type]

    @classmethod
    def of(cls, model: PathLike) -> "Reference":
        """The one beside `model`."""
        path, digest = reference_path(model), _digest(model)
        if not path.is_file():
            raise EdgecalError(
                f"Cannot find {path}. Copy it along with the model, or name frames with --images."
            )
        arrays = read_arrays(path, "reference file")
        remedy = "Export again, or name frames with --images."
        if str(arrays.get("model")) != digest:
            raise EdgecalError(f"{path} was made for another model. {remedy}")
        if str(arrays.get("version")) != str(VERSION):
            raise EdgecalError(f"{path} has a format that this release cannot read. Upgrade edgecal.")
        count = sum(name.startswith("frame.") for name in arrays)
        frames, rows = (
            [arrays.get(f"{x}.{i}", np.empty(0)) for i in range(count)] for x in ("frame", "rows")
        )
        frames_fit = all(x.shape[2:] == (3,) and x.dtype == np.uint8 for x in frames)
        if not (
            count and frames_fit and all(x.shape[1:] == (CLASS + 1,) and x.dtype.kind == "f" for x in rows)
        ):
            raise EdgecalError(f"{path} is damaged: each frame must have its detections. {remedy}")
        return cls(str(arrays["model"]), frames, rows)


def reference_for(model: PathLike, images: PathLike | None) -> Reference:
    """The model's reference file, or ONNX Runtime's detections in the first of `images`."""
    if images is None:
        return Reference.of(model)
    from edgecal.runtime.frames.sources import open_source

    return Reference.record(model, [item.frame for item in islice(open_source(images), _MOST_FRAMES)])


def detection_rows(detector: Detector, frame: np.ndarray) -> np.ndarray:
    """All that the model gives, as rows of box, confidence, raw confidence and class."""
    found = detector(frame, None if detector.spec.frozen else 0.0)
    return np.column_stack([found.xyxy, found.confidence, found.raw_confidence, found.class_id])


def _digest(model: PathLike) -> str:
    return hashlib.sha256(read_bytes(model, "model")).hexdigest()
