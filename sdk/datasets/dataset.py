"""A data set in memory, whatever its format on disk."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.run import Labels

Id = int | str


@dataclass(frozen=True)
class Dataset:
    name: str
    class_names: tuple[str, ...]
    class_ids: tuple[Id, ...]
    """Each class's id in the labels file."""
    image_ids: tuple[Id, ...]
    image_names: tuple[str, ...]
    image_sizes: np.ndarray
    """int32 (images, 2): width and height, or zeros where the labels give none."""
    labels: Labels
    """With `class_id` indexing this data set's own class names."""
    image_paths: tuple[Path, ...] = ()
    """Empty when only the labels were asked for."""
    notes: tuple[str, ...] = field(default=())
    label_files: tuple[Path, ...] = ()
    """Every file that was read, other than the images."""

    @property
    def files(self) -> tuple[Path, ...]:
        """What no output may replace."""
        return self.label_files + self.image_paths

    def digest(self) -> str:
        """The same wherever the data set is stored."""
        text = repr((self.class_names, self.image_names)).encode(errors="replace")
        boxes = (self.labels.image, self.labels.class_id, self.labels.xyxy, self.labels.crowd)
        return hashlib.sha256(text + b"".join(column.tobytes() for column in boxes)).hexdigest()


def make_labels(
    rows: list[tuple[int, int, float, float, float, float, bool]], classes: int, what: str
) -> Labels:
    """From rows of image, class, x1, y1, x2, y2 and whether the box is to be ignored."""
    table = np.array(rows, np.float64).reshape(-1, 7)
    xyxy = table[:, 2:6]
    broken = ~np.isfinite(xyxy).all(axis=1) | (xyxy[:, 2:] < xyxy[:, :2]).any(axis=1)
    if broken.any():
        raise EdgecalError(
            f"{what} has a box with a negative or missing size: corners {xyxy[broken][0].tolist()}."
        )
    image, class_id = table[:, :2].T.astype(np.int32)
    return Labels(image, class_id, xyxy.copy(), table[:, 6] > 0, np.ones(classes, bool))


def id_key(value: Id | float) -> Id:
    """Tools disagree on whether an id is 7, 7.0 or "7"."""
    if isinstance(value, str):
        return int(value) if value.isascii() and value.isdecimal() and len(value) < 19 else value
    return int(value) if float(value).is_integer() else str(value)
