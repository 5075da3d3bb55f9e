"""A data set in memory, whatever its format on disk."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.run import Labels
from edgecal.sdk.datasets.options import LabelOptions

Id = int | str
_MOST_NAMED = 4


class NoLabels(EdgecalError):
    """The files describe none of the images at hand, so they may have strayed into a plain folder."""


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
    split: str = ""
    """The split that was chosen, if the files hold or name more than that one."""
    has_ids: bool = False
    """Whether the files give the images ids, as COCO's do. Otherwise the ids are made from their names."""
    read_with: LabelOptions = field(default_factory=LabelOptions)
    find_image: Callable[[str], Path | None] = field(default=lambda name: None, repr=False, compare=False)
    """By its name, even if only the labels were asked for."""

    @property
    def files(self) -> tuple[Path, ...]:
        """What no output may replace."""
        return self.label_files + self.image_paths

    def digest(self) -> str:
        """The same wherever the data set is stored."""
        text = repr((self.class_names, self.image_names)).encode(errors="replace")
        columns = [self.labels.image, self.labels.class_id, self.labels.xyxy, self.labels.crowd]
        if (answers := self.labels.answers) is not None:
            columns += [answers.image, answers.class_id, answers.box, answers.answer]
        return hashlib.sha256(text + b"".join(column.tobytes() for column in columns)).hexdigest()


def id_key(value: Id | float) -> Id:
    """Tools disagree on whether an id is 7, 7.0 or "7"."""
    if isinstance(value, str):
        return int(value) if value.isascii() and value.isdecimal() and len(value) < 19 else value
    return int(value) if float(value).is_integer() else str(value)


def first_few(names: Sequence[object], most: int = _MOST_NAMED) -> str:
    """For a message: the first names, and how many more there are."""
    shown = ", ".join(map(str, names[:most]))
    return f"{shown} and {len(names) - most} more" if len(names) > most else shown
