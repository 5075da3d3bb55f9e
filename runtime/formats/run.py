"""The run file: a detector's raw detections on a set of images, with any labels."""

from dataclasses import dataclass, field, fields
from typing import Any

import msgspec
import numpy as np

from edgecal.runtime.common import kinds
from edgecal.runtime.common.files import PathLike, decode_versioned, read_arrays
from edgecal.runtime.common.outputs import as_output
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.identity import Identity

VERSION = 1
# The class of a labelled region in which no detection counts, such as KITTI's "dontcare".
ANY_CLASS = -1


def _no_pairs() -> np.ndarray:
    return np.zeros((0, 2), np.int32)


@dataclass(frozen=True)
class Labels:
    """Ground truth, as parallel arrays with one row per box."""

    image: np.ndarray
    """int32 index into the images."""
    class_id: np.ndarray
    """int32 index into the class names, or ANY_CLASS."""
    xyxy: np.ndarray
    """float64 (n, 4), in the image's pixels."""
    crowd: np.ndarray
    """bool: a region, or a difficult object, whose detections count neither way."""
    labelled: np.ndarray
    """bool per class: whether the data set labels it at all."""
    checked: np.ndarray | None = None
    """For federated sets (LVIS), the int32 (image, class) pairs that were looked at; None for all."""
    partial: np.ndarray = field(default_factory=_no_pairs)
    """int32 (image, class) pairs with boxes missing, where an unmatched detection is ignored."""


@dataclass(frozen=True)
class Survivors:
    """What NMS kept, as parallel arrays ordered by image and then by falling raw score."""

    image: np.ndarray
    """int32 index into the images."""
    class_id: np.ndarray
    """int32 index into the class names."""
    xyxy: np.ndarray
    """(n, 4), in the image's pixels."""
    logit: np.ndarray
    """Raw."""
    size: np.ndarray
    """float32: the root of the clipped box's area over the image's long side."""
    context: dict[str, np.ndarray]
    """float32 context features by name."""

    def __len__(self) -> int:
        return len(self.logit)


class RunInfo(msgspec.Struct, frozen=True, kw_only=True):
    format: str = "edgecal.run"
    version: int = VERSION
    class_names: tuple[str, ...]
    identity: Identity | None = None
    """None when the detections came from a results file."""
    source: str = ""
    """The data set's name."""
    dataset: str = ""
    """A hash of the whole data set's listing and labels, the same in each of its shards."""
    shard: tuple[int, int] = (1, 1)
    notes: dict[str, Any] = {}


@dataclass(frozen=True)
class Run:
    info: RunInfo
    image_names: np.ndarray
    image_sizes: np.ndarray
    """int32 (images, 2): width and height."""
    survivors: Survivors
    labels: Labels | None = None
    logits: np.ndarray | None = None
    """float32: every image's candidate logits before NMS, end to end. None from a results file."""
    logit_counts: np.ndarray | None = None
    """int32 per image: how many of `logits` are its own."""
    appearance: np.ndarray | None = None
    """float32 (images, 4): brightness, contrast, sharpness and grain. None from a results file."""
    thumbnails: np.ndarray | None = None
    """float16, a unit-length row per image, to tell scenes apart. None from a results file or an early run."""

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        arrays: dict[str, Any] = {"info": np.frombuffer(msgspec.json.encode(self.info), np.uint8)}
        for prefix, part in (("", self), ("survivors.", self.survivors), ("labels.", self.labels)):
            for name, value in vars(part).items() if part is not None else ():
                if isinstance(value, np.ndarray):
                    arrays[prefix + name] = value
        arrays |= {f"context.{name}": values for name, values in self.survivors.context.items()}
        with as_output(path, kinds.RUN, overwrite).open() as file:
            np.savez(file, **arrays)

    @classmethod
    def load(cls, path: PathLike) -> "Run":
        try:
            return cls._from_arrays(read_arrays(path, "run"), f"The run {path}")
        except (KeyError, TypeError) as error:
            raise EdgecalError(
                f"{path} is not a whole edgecal run ({error}). Make one with 'edgecal collect'."
            ) from error

    @classmethod
    def _from_arrays(cls, arrays: dict[str, np.ndarray], what: str) -> "Run":
        def under(prefix: str) -> dict[str, Any]:
            return {key.removeprefix(prefix): arrays[key] for key in arrays if key.startswith(prefix)}

        info = decode_versioned(arrays.pop("info").tobytes(), RunInfo, "run", VERSION, what)
        own: dict[str, Any] = {f.name: arrays[f.name] for f in fields(cls) if f.name in arrays}
        survivors = Survivors(**under("survivors."), context=under("context."))
        labels = Labels(**under("labels.")) if under("labels.") else None
        return cls(info=info, survivors=survivors, labels=labels, **own)
