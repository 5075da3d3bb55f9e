"""Fitting a frame into the network's input, and taking boxes back out."""

from dataclasses import dataclass

import cv2
import numpy as np

from edgecal.runtime.formats.identity import Identity, Preprocessing


@dataclass(frozen=True)
class Placement:
    """Where a frame lies in the letterbox."""

    frame_width: int
    frame_height: int
    left: int
    top: int
    width: int
    height: int

    @classmethod
    def of(cls, frame_width: int, frame_height: int, identity: Identity) -> "Placement":
        full_height, full_width = identity.input_size
        if identity.preprocessing.placement == "stretch":
            return cls(frame_width, frame_height, 0, 0, full_width, full_height)
        scale = min(full_width / frame_width, full_height / frame_height)
        width, height = max(round(frame_width * scale), 1), max(round(frame_height * scale), 1)
        centred = identity.preprocessing.placement == "centre"
        left, top = ((full_width - width) // 2, (full_height - height) // 2) if centred else (0, 0)
        return cls(frame_width, frame_height, left, top, width, height)

    @property
    def content(self) -> np.ndarray:
        return np.array([self.left, self.top, self.left + self.width, self.top + self.height], np.float32)

    @property
    def long_side(self) -> float:
        """What divides the root of a box's area in the input's pixels to give its size within the frame."""
        area_ratio = (self.width * self.height) / (self.frame_width * self.frame_height)
        return max(self.frame_width, self.frame_height) * area_ratio**0.5

    def to_frame(self, xyxy: np.ndarray) -> np.ndarray:
        origin = np.array([self.left, self.top] * 2, np.float32)
        limit = np.array([self.frame_width, self.frame_height] * 2, np.float32)
        scale = limit / np.array([self.width, self.height] * 2, np.float32)
        return np.minimum((xyxy - origin) * scale, limit)


@dataclass(frozen=True)
class Letterboxed:
    """A frame that is ready for the graph."""

    image: np.ndarray
    """uint8 (1, height, width, 3), BGR."""
    placement: Placement

    @property
    def size(self) -> tuple[int, int]:
        """The frame's own width and height."""
        return self.placement.frame_width, self.placement.frame_height


def letterbox(
    pixels: np.ndarray, identity: Identity, frame_size: tuple[int, int] | None = None
) -> Letterboxed:
    """`frame_size` is the frame's own width and height, if `pixels` were decoded smaller."""
    width, height = frame_size or (pixels.shape[1], pixels.shape[0])
    at = Placement.of(width, height, identity)
    image = np.full((1, *identity.input_size, 3), identity.preprocessing.padding, np.uint8)
    if pixels.shape[:2] != (at.height, at.width):
        pixels = _resized(pixels, (at.width, at.height), identity.preprocessing)
    image[0, at.top : at.top + at.height, at.left : at.left + at.width] = pixels
    return Letterboxed(image, at)


def _resized(pixels: np.ndarray, size: tuple[int, int], preprocessing: Preprocessing) -> np.ndarray:
    if preprocessing.interpolation == "linear":
        return cv2.resize(pixels, size, interpolation=cv2.INTER_LINEAR)
    from PIL import Image

    return np.asarray(Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC))


def as_float_input(image: np.ndarray, identity: Identity) -> np.ndarray:
    """Letterboxed frames as the source network takes them: float32 (batch, 3, height, width)."""
    ordered = image[..., ::-1] if identity.preprocessing.channels == "rgb" else image
    planes = np.ascontiguousarray(ordered.transpose(0, 3, 1, 2), np.float32)
    return planes / np.float32(identity.preprocessing.divisor)
