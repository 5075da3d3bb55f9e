"""The run file: a detector's raw detections on a set of images, with any labels."""

from dataclasses import dataclass, field, fields, replace
from typing import Any

import msgspec
import numpy as np

from edgecal.runtime.calibration.calibrator import Calibrator
from edgecal.runtime.common import kinds
from edgecal.runtime.common.files import PathLike, decode_json, decode_versioned, read_arrays
from edgecal.runtime.common.outputs import as_output
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.identity import Identity
from edgecal.runtime.formats.run_checks import first_fault

VERSION = 2
# The class of a labelled region in which no detection counts, such as KITTI's "dontcare".
ANY_CLASS = -1
YES, NO, UNSURE = 1, 0, -1


def _no_pairs() -> np.ndarray:
    return np.zeros((0, 2), np.int32)


@dataclass(frozen=True)
class Answers:
    """Yes-or-no answers on single boxes, as parallel arrays with one row per question."""

    image: np.ndarray
    """int32 index into the images."""
    class_id: np.ndarray
    """int32 index into the class names."""
    box: np.ndarray
    """float64 (n, 4): x1, y1, x2, y2 as shares of the image's width and height."""
    overlap: np.ndarray
    """The largest IoU with a higher-scored box of the class, when the question was asked."""
    answer: np.ndarray
    """int8: YES, NO or UNSURE."""
    weight: np.ndarray
    """How many boxes per frame of the footage the question stands for, given how it was chosen."""
    detector: np.ndarray
    """str: a digest of the identity of the detector that drew the box."""
    eligible: np.ndarray
    """bool per class: whether its boxes could be asked about."""

    def __len__(self) -> int:
        return len(self.answer)

    def __getitem__(self, rows: np.ndarray) -> "Answers":
        return replace(self, **{name: x[rows] for name, x in vars(self).items() if name != "eligible"})

    def for_classes(self, new_ids: np.ndarray, classes: int) -> "Answers":
        """Renumbered by `new_ids`, without the answers on classes whose new id is negative."""
        class_id = new_ids[self.class_id].astype(np.int32)
        eligible = np.isin(np.arange(classes), new_ids[self.eligible])
        return replace(self, class_id=class_id, eligible=eligible)[class_id >= 0]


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
    answers: Answers | None = None
    """From `edgecal review`. Their images have no boxes and no pair in `checked`."""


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
    backend: str | None = None
    """What ran the model. None from a results file."""
    family: str | None = None
    """The kind of corruption that the frames were given, if any."""
    strength: float | None = None
    """How strong that corruption was."""
    messages: tuple[str, ...] = ()
    """What was worth telling when the data set was read, for people."""
    calibrator: Calibrator | None = None
    """The model's calibrator, from which a fit to answers starts. Only a run with answers keeps it."""


class _Notes(msgspec.Struct):
    backend: str | None = None
    family: str | None = None
    strength: float | None = None
    messages: tuple[str, ...] = ()


class _FirstInfo(msgspec.Struct):
    """Version 1 kept four of the fields in an object of their own."""

    notes: _Notes = msgspec.field(default_factory=_Notes)


@dataclass(frozen=True)
class Run:
    """A detector's raw detections on a set of images, with any labels. `collect` makes one."""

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
    """float16, a unit-length row per image, to tell scenes by. None from a results file or an old run."""

    @property
    def answers(self) -> Answers | None:
        return self.labels.answers if self.labels else None

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the run as an NPZ file.

        Args:
            path: Where to write it.
            overwrite: Whether it may replace a file that is not an earlier run.

        Raises:
            EdgecalError: The path cannot or must not be written.
        """
        with as_output(path, kinds.RUN, overwrite).open() as file:
            np.savez(file, info=np.frombuffer(msgspec.json.encode(self.info), np.uint8), **self._arrays())

    @classmethod
    def load(cls, path: PathLike) -> "Run":
        """Read a run that this release or an earlier one wrote.

        Args:
            path: The NPZ file.

        Returns:
            The run, whose arrays agree with each other.

        Raises:
            EdgecalError: The file is missing, damaged, of another kind or of a newer version.
        """
        arrays = read_arrays(path, "run")
        try:
            run = cls._from_arrays(arrays, f"The run {path}")
        except (KeyError, TypeError) as error:
            raise EdgecalError(
                f"{path} is not a whole edgecal run ({error}). Make one with 'edgecal collect'."
            ) from error
        if fault := first_fault(run._arrays(), len(run.info.class_names)):
            raise EdgecalError(f"The run {path} is damaged: {fault}. Make it again with 'edgecal collect'.")
        return run

    def _arrays(self) -> dict[str, Any]:
        parts = {"": self, "survivors.": self.survivors, "labels.": self.labels, "answers.": self.answers}
        arrays = {
            prefix + name: value
            for prefix, part in parts.items()
            if part is not None
            for name, value in vars(part).items()
            if isinstance(value, np.ndarray)
        }
        return arrays | {f"context.{name}": values for name, values in self.survivors.context.items()}

    @classmethod
    def _from_arrays(cls, arrays: dict[str, np.ndarray], what: str) -> "Run":
        def under(prefix: str) -> dict[str, Any]:
            return {key.removeprefix(prefix): arrays[key] for key in arrays if key.startswith(prefix)}

        info = _read_info(arrays.pop("info").tobytes(), what)
        own: dict[str, Any] = {f.name: arrays[f.name] for f in fields(cls) if f.name in arrays}
        survivors = Survivors(**under("survivors."), context=under("context."))
        answers = Answers(**under("answers.")) if under("answers.") else None
        labels = Labels(**under("labels."), answers=answers) if under("labels.") else None
        return cls(info=info, survivors=survivors, labels=labels, **own)


def _read_info(text: bytes, what: str) -> RunInfo:
    info = decode_versioned(text, RunInfo, "run", VERSION, what)
    if info.version > 1:
        return info
    notes = decode_json(text, _FirstInfo, what).notes
    return msgspec.structs.replace(info, version=VERSION, **msgspec.structs.asdict(notes))
