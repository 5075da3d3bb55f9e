"""Turning what users call an image into BGR pixels."""

import io
import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING, Union

import cv2
import numpy as np

from edgecal.runtime.common.files import PathLike, read_bytes
from edgecal.runtime.errors import EdgecalError, UnreadableImage
from edgecal.runtime.frames.depth import to_eight_bits

if TYPE_CHECKING:
    import PIL.Image

Frame = Union[np.ndarray, PathLike, "PIL.Image.Image"]

_SUFFIXES = ".avif .bmp .jfif .jp2 .jpe .jpeg .jpg .mpo .pgm .png .ppm .tif .tiff .webp"
IMAGE_SUFFIXES = frozenset(_SUFFIXES.split())
# Pictures that cannot be decoded. They are named to the user, where any other file is passed over.
UNREADABLE_SUFFIXES = frozenset({".arw", ".cr2", ".dng", ".gif", ".heic", ".heif", ".jxl", ".nef"})
MAX_PIXELS = 150_000_000
# AVIF is last, since a Pillow that lacks it raises on reaching its name.
_FORMATS = ("JPEG", "PNG", "BMP", "PPM", "TIFF", "WEBP", "JPEG2000", "AVIF")
_EXIF_ORIENTATION = 0x0112
# How cv2.flip undoes each orientation, once those from 5 on are transposed.
_FLIPS = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}
TURNED_ORIENTATIONS = (5, 6, 7, 8)
_TIFF_BITS, _TIFF_STRIP_ROWS, _TIFF_TILE_ROWS = 258, 278, 323
_REDUCTIONS = (
    (8, cv2.IMREAD_REDUCED_COLOR_8),
    (4, cv2.IMREAD_REDUCED_COLOR_4),
    (2, cv2.IMREAD_REDUCED_COLOR_2),
)
# Reducing saves time only on a JPEG. From this size on it is worth the copy that it spares any image.
LARGE_PIXELS = 16_000_000
# The most memory that decoding takes, in bytes per pixel, for formats where the header cannot say more.
_DECODING_BYTES = {"BMP": 3, "WEBP": 7, "JPEG2000": 24, "AVIF": 16}


class ImageTooLarge(UnreadableImage):
    """The header announces more pixels than the limit, so nothing was decoded."""


@dataclass(frozen=True)
class Picture:
    pixels: np.ndarray
    """uint8 BGR, upright. Smaller than `size` if a large image was decoded reduced."""
    size: tuple[int, int]
    """The upright image's own width and height."""


@dataclass(frozen=True)
class Header:
    size: tuple[int, int]
    """Width and height after EXIF rotation."""
    orientation: int
    """EXIF's: 1 is upright, and from 5 on the stored pixels have width and height swapped."""
    format: str
    decoding_bytes: int
    """About how much memory a reduced decoding takes."""


def read_header(path: PathLike) -> Header:
    return _header(Path(path), str(path), MAX_PIXELS)


def header_of(file: IO[bytes], name: str, max_pixels: int = MAX_PIXELS) -> Header:
    if not file.read(1):
        raise UnreadableImage(f"The image {name} is empty. Replace or remove it.")
    file.seek(0)
    return _header(file, name, max_pixels)


def decode_image(data: bytes, name: str, enough: int | None = None, max_pixels: int = MAX_PIXELS) -> Picture:
    """Decode a file's bytes. A large image is decoded smaller while its long side stays at least `enough`."""
    header = header_of(io.BytesIO(data), name, max_pixels)
    width, height = header.size
    flag = cv2.IMREAD_COLOR
    if enough and (header.format == "JPEG" or width * height > LARGE_PIXELS):
        fitting = (flag for factor, flag in _REDUCTIONS if max(width, height) >= factor * enough)
        flag = next(fitting, flag) if min(width, height) >= _REDUCTIONS[0][0] else flag
    # Not every OpenCV is built with AVIF.
    pixels = _by_pillow(data) if header.format == "AVIF" else _by_opencv(data, flag, header)
    if pixels is None:
        raise UnreadableImage(f"The image {name} is corrupt or cut short. Replace or remove it.")
    size = (pixels.shape[1], pixels.shape[0]) if flag == cv2.IMREAD_COLOR else header.size
    return Picture(_as_bgr(pixels, f"the image {name}"), size)


def load_picture(frame: Frame, enough: int | None = None) -> Picture:
    if isinstance(frame, str | os.PathLike):
        try:
            data = read_bytes(frame, "image")
        except EdgecalError as error:
            raise UnreadableImage(str(error)) from error
        return decode_image(data, str(frame), enough)
    pixels = _as_bgr(frame if isinstance(frame, np.ndarray) else _from_pil(frame), "the frame")
    return Picture(pixels, (pixels.shape[1], pixels.shape[0]))


def _by_opencv(data: bytes, flag: int, header: Header) -> np.ndarray | None:
    # Which formats OpenCV turns upright depends on its version. A TIFF it always does, whatever the flag.
    flag |= cv2.IMREAD_ANYDEPTH | cv2.IMREAD_IGNORE_ORIENTATION
    try:
        pixels = cv2.imdecode(np.frombuffer(data, np.uint8), flag)
    except cv2.error:
        return None
    if pixels is None or header.format == "TIFF":
        return pixels
    if header.orientation in TURNED_ORIENTATIONS:
        pixels = cv2.transpose(pixels)
    if header.orientation in _FLIPS:
        cv2.flip(pixels, _FLIPS[header.orientation], dst=pixels)
    return pixels


def _by_pillow(data: bytes) -> np.ndarray | None:
    from PIL import Image

    try:
        with Image.open(io.BytesIO(data)) as image:
            return _from_pil(image)
    except (OSError, ValueError, SyntaxError, RuntimeError):
        return None


def _header(file: Path | IO[bytes], name: str, max_pixels: int) -> Header:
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
                size = (height, width) if orientation in TURNED_ORIENTATIONS else (width, height)
                kind = "JPEG" if image.format == "MPO" else str(image.format)
                return Header(size, orientation, kind, width * height * _bytes_per_pixel(image, kind))
    except Image.DecompressionBombError as error:
        raise too_large from error
    except (UnidentifiedImageError, ValueError, SyntaxError, KeyError, RuntimeError) as error:
        raise UnreadableImage(
            f"The image {name} is corrupt, or not one of {', '.join(_FORMATS)} (which needs Pillow 11.3)."
        ) from error
    except OSError as error:
        raise UnreadableImage(f"Cannot read the image {name}: {error.strerror or error}.") from error


def _bytes_per_pixel(image: "PIL.Image.Image", kind: str) -> int:
    if kind == "JPEG":
        # A progressive file is held whole, as two-byte coefficients, however small it is decoded.
        return 2 * len(image.getbands()) if image.info.get("progressive") else 1
    if kind == "TIFF":
        # One strip or tile is held beside the result, with four channels, and it may be the whole image.
        tags = getattr(image, "tag_v2", {})
        depth = max(max(tags.get(_TIFF_BITS) or [8]) // 8, 1)
        rows = tags.get(_TIFF_TILE_ROWS) or tags.get(_TIFF_STRIP_ROWS) or image.height
        return depth * (3 if rows < image.height / 16 else 8)
    is_deep = image.mode.startswith("I") or kind == "PPM" or ";16" in str(getattr(image, "tile", ""))
    return _DECODING_BYTES.get(kind, 6 if is_deep else 3)


def _from_pil(frame: object) -> np.ndarray:
    from PIL import Image, ImageOps

    if not isinstance(frame, Image.Image):
        raise EdgecalError(f"Expected a BGR array, a path or a PIL image; got {type(frame).__name__}.")
    upright = ImageOps.exif_transpose(frame)
    if upright.mode.startswith(("I", "F")):
        return to_eight_bits(np.asarray(upright), f"the PIL image of mode {upright.mode!r}")
    return cv2.cvtColor(np.asarray(upright.convert("RGB")), cv2.COLOR_RGB2BGR)


def _as_bgr(pixels: np.ndarray, what: str) -> np.ndarray:
    channels = pixels.shape[2] if pixels.ndim == 3 else 1
    fits = pixels.ndim in (2, 3) and channels in (1, 3, 4) and pixels.size > 0
    if not fits or pixels.dtype.name not in ("uint8", "uint16", "int32"):
        raise UnreadableImage(
            "Expected a uint8 frame of shape (height, width, 3) in BGR order; "
            f"{what} is {pixels.dtype} of shape {pixels.shape}."
        )
    if pixels.dtype != np.uint8:
        # An opaque alpha channel would make any frame look as if it used all 16 bits.
        pixels = to_eight_bits(pixels[..., :3] if channels == 4 else pixels, what)
        channels = min(channels, 3)
    if channels == 3:
        return pixels
    return cv2.cvtColor(pixels, cv2.COLOR_GRAY2BGR if channels == 1 else cv2.COLOR_BGRA2BGR)
