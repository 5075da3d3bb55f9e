"""A data set in memory, whatever its format on disk."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from edgecal.runtime.run import Labels


@dataclass(frozen=True)
class Dataset:
    name: str
    class_names: tuple[str, ...]
    class_ids: tuple[int | str, ...]
    """Each class's id in the labels file."""
    image_ids: tuple[int | str, ...]
    image_names: tuple[str, ...]
    image_sizes: np.ndarray
    """int32 (images, 2): width and height."""
    image_paths: tuple[Path, ...] | None
    """None when only the labels were asked for."""
    labels: Labels
    """With `class_id` indexing this data set's own class names."""
