"""The ways that tools write down where an object is, and the upright box that each comes to."""

import math
from collections.abc import Sequence

import numpy as np

from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.frames.images import TURNED_ORIENTATIONS, Header

Corners = tuple[float, float, float, float]
CORNER_FORMATS = ("xyxy", "yxyx")
# Labelling tools let boxes stick out of the frame a little.
LARGEST_SHARE = 1.5


def to_corners(numbers: np.ndarray, box_format: str) -> np.ndarray:
    """(n, 4) numbers in one of BOX_FORMATS, as x1, y1, x2, y2."""
    first, second = numbers[:, :2], numbers[:, 2:]
    if box_format == "xywh":
        return np.hstack([first, first + second])
    if box_format == "cxcywh":
        return np.hstack([first - second / 2, first + second / 2])
    return numbers[:, [1, 0, 3, 2]] if box_format == "yxyx" else numbers.copy()


def from_corners(xyxy: np.ndarray, box_format: str) -> np.ndarray:
    """The numbers that `to_corners` was given."""
    first, second = xyxy[:, :2], xyxy[:, 2:]
    if box_format == "xywh":
        return np.hstack([first, second - first])
    if box_format == "cxcywh":
        return np.hstack([(first + second) / 2, second - first])
    return to_corners(xyxy, box_format)


def in_order(xyxy: np.ndarray) -> np.ndarray:
    """With the smaller coordinates first, however the box was dragged."""
    return np.hstack([np.minimum(xyxy[:, :2], xyxy[:, 2:]), np.maximum(xyxy[:, :2], xyxy[:, 2:])])


def are_shares(numbers: np.ndarray) -> bool:
    """Whether boxes can only be shares of the image's size: as pixels, all would lie in its first one."""
    return bool(numbers.size and numbers.max() <= LARGEST_SHARE and (numbers % 1).any())


def around(flat_points: Sequence[float]) -> Corners:
    """The box around x, y, x, y and so on."""
    xs, ys = flat_points[0::2], flat_points[1::2]
    return min(xs), min(ys), max(xs), max(ys)


def turned_rectangle(corners: Corners, degrees: float, pivot: tuple[float, float]) -> Corners:
    """The box around a rectangle that is turned clockwise about `pivot`."""
    if not degrees:
        return corners
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    points = []
    for x in (corners[0] - pivot[0], corners[2] - pivot[0]):
        for y in (corners[1] - pivot[1], corners[3] - pivot[1]):
            points += [pivot[0] + x * cos - y * sin, pivot[1] + x * sin + y * cos]
    return around(points)


def turned_ellipse(x: float, y: float, radius_x: float, radius_y: float, degrees: float = 0) -> Corners:
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    across, down = math.hypot(radius_x * cos, radius_y * sin), math.hypot(radius_x * sin, radius_y * cos)
    return x - across, y - down, x + across, y + down


def upright(xyxy: np.ndarray, stated: np.ndarray, header: Header, image: object) -> np.ndarray:
    """Boxes that were drawn on a resized copy, or by a tool that ignores EXIF rotation."""
    corners, size = xyxy.reshape(-1, 2, 2) / stated, np.array(header.size)
    if not _same_shape(stated, size):
        is_turned = header.orientation in TURNED_ORIENTATIONS and _same_shape(stated[::-1], size)
        # A box past the stated frame shows that only the size is unturned, not the boxes.
        if not is_turned or (corners > 1.02).any():
            raise EdgecalError(
                f"The labels give {image} a size of {stated[0]}x{stated[1]}, "
                f"but upright it is {size[0]}x{size[1]}, "
                "so its boxes cannot be placed. Correct the size, or use the images that were labelled."
            )
        corners = corners[..., ::-1]
        mirrored = [header.orientation in (6, 7), header.orientation in (7, 8)]
        corners = np.sort(np.where(mirrored, 1 - corners, corners), axis=1)
    return (corners * size).reshape(-1, 4)


def _same_shape(first: np.ndarray, second: np.ndarray) -> bool:
    return bool(abs(np.log(first[0] / first[1] * second[1] / second[0])) < 0.01)
