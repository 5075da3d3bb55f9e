"""Turning what users call an image into BGR pixels."""

import io
import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Union

import cv2
import numpy as np

from edgecal.runtime.common.files import PathLike, read_bytes
from edgecal.runtime.errors import EdgecalError

if TYPE_CHECKING:
    import PIL.Image

Frame = Union[np.ndarray, PathLike, "PIL.Image.Image"]

IMAGE_SUFFIXES = frozenset({".bmp", ".jpeg", ".jpg", ".png", ".ppm", ".pgm", ".tif", ".tiff", ".webp"})
MAX_PIXELS = 150_000_000
_FORMATS = ("JPEG", "PNG", "BMP", "PPM", "TIFF", "WEBP")
_EXIF_ORIENTATION = 0x0112
_REDUCTIONS = (
    (8, cv2.IMREAD_REDUCED_COLOR_8),
    (4, cv2.IMREAD_REDUCED_COLOR_4),
    (2, cv2.IMREAD_REDUCED_COLOR_2),
)


class ImageTooLarge(EdgecalError):
    """The header announces more pixels than the limit, so nothing was decoded."""


@dataclass(frozen=True)
class Picture:
    pixels: np.ndarray
    """uint8 BGR, upright. Smaller than `size` if a large JPEG was decoded reduced."""
    size: tuple[int, int]
    """The upright image's own width and height."""


@dataclass(frozen=True)
class Header:
    size: tuple[int, int]
    """Width and height after EXIF rotation."""
    orientation: int
    """EXIF's: 1 is upright, and from 5 on the stored pixels have width and height swapped."""
    is_jpeg: bool


def read_header(path: PathLike) -> Header:
    return _header(Path(path), str(path), MAX_PIXELS)


def decode_image(data: bytes, name: str, enough: int | None = None, max_pixels: int = MAX_PIXELS) -> Picture:
    """Decode a file's bytes. A JPEG is decoded smaller while its long side stays at least `enough`."""
    header = _header(io.BytesIO(data), name, max_pixels)
    size, is_jpeg = header.size, header.is_jpeg
    fitting = (flag for factor, flag in _REDUCTIONS if is_jpeg and enough and max(size) >= factor * enough)
    flag = next(fitting, cv2.IMREAD_COLOR)
    try:
        pixels = cv2.imdecode(np.frombuffer(data, np.uint8), flag)
    except cv2.error:
        pixels = None
    if pixels is None:
        raise EdgecalError(f"The image {name} is corrupt or cut short. Replace or remove it.")
    return Picture(pixels, (pixels.shape[1], pixels.shape[0]) if flag == cv2.IMREAD_COLOR else size)


def load_picture(frame: Frame, enough: int | None = None) -> Picture:
    if isinstance(frame, str | os.PathLike):
        return decode_image(read_bytes(frame, "image"), str(frame), enough)
    pixels = _checked(frame if isinstance(frame, np.ndarray) else _from_pil(frame))
    return Picture(pixels, (pixels.shape[1], pixels.shape[0]))


def _header(file: Path | io.BytesIO, name: str, max_pixels: int) -> Header:
    from PIL import Image, UnidentifiedImageError

    too_large = ImageTooLarge(f"The image {name} has more than {max_pixels:,} pixels. Shrink it.")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with Image.open(file, formats=_FORMATS) as image:
                width, height = image.size
                if width * height > max_pixels:
                    raise too_large
                # The base class reads only the header; PNG's own method would decode the pixels.
                orientation = Image.Image.getexif(image).get(_EXIF_ORIENTATION, 1)
                size = (height, width) if orientation in (5, 6, 7, 8) else (width, height)
                return Header(size, orientation, image.format in ("JPEG", "MPO"))
    except Image.DecompressionBombError as error:
        raise too_large from error
    except (UnidentifiedImageError, ValueError, SyntaxError) as error:
        raise EdgecalError(f"The image {name} is corrupt, or not one of {', '.join(_FORMATS)}.") from error
    except OSError as error:
        raise EdgecalError(f"Cannot read the image {name}: {error.strerror or error}.") from error


def _from_pil(frame: object) -> np.ndarray:
    from PIL import Image, ImageOps

    if not isinstance(frame, Image.Image):
        raise EdgecalError(f"Expected a BGR array, a path or a PIL image; got {type(frame).__name__}.")
    upright = ImageOps.exif_transpose(frame)
    if upright.mode.startswith("I"):
        return np.asarray(upright).astype(np.uint16)
    return cv2.cvtColor(np.asarray(upright.convert("RGB")), cv2.COLOR_RGB2BGR)


def _checked(pixels: np.ndarray) -> np.ndarray:
    channels = pixels.shape[2] if pixels.ndim == 3 else 1
    fits = pixels.ndim in (2, 3) and channels in (1, 3, 4) and pixels.size > 0
    if not fits or pixels.dtype not in (np.uint8, np.uint16):
        raise EdgecalError(
            f"Expected a uint8 frame of shape (height, width, 3) in BGR order; "
            f"got {pixels.dtype} of shape {pixels.shape}."
        )
    if pixels.dtype == np.uint16:
        pixels = (pixels >> 8).astype(np.uint8)
    if channels == 3:
        return pixels
    return cv2.cvtColor(pixels, cv2.COLOR_GRAY2BGR if channels == 1 else cv2.COLOR_BGRA2BGR)
