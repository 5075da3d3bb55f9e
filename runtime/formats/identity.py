"""What makes two detectors give the same raw scores, and so share a calibrator."""

from collections.abc import Iterable, Sequence
from typing import Literal

import msgspec
import numpy as np

from edgecal.runtime.common import defaults
from edgecal.runtime.errors import EdgecalError

# TensorRT's TopK stops here.
MAX_CANDIDATES = 3840
# In a template, this stands for the class name.
NAME = "NAME"


class Budget(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Which (anchor, class) pairs enter NMS, and how many leave it."""

    floor: float = defaults.FLOOR
    candidates: int = defaults.CANDIDATES
    nms_iou: float = defaults.NMS_IOU
    survivors: int = defaults.SURVIVORS

    def __post_init__(self) -> None:
        if not (0 < self.floor < 1 and 0 < self.nms_iou <= 1):
            raise EdgecalError(
                f"The floor and the NMS IoU must lie between 0 and 1; got {self.floor} and {self.nms_iou}."
            )
        if not 1 <= self.survivors <= self.candidates <= MAX_CANDIDATES:
            raise EdgecalError(
                f"Expected 1 <= survivors <= candidates <= {MAX_CANDIDATES}; "
                f"got {self.survivors} survivors and {self.candidates} candidates."
            )


class Preprocessing(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """How a frame reaches the source network. The host resizes; the graph does the rest."""

    channels: Literal["rgb", "bgr"] = "rgb"
    divisor: float = 255.0
    placement: Literal["centre", "corner", "stretch"] = "centre"
    """A letterbox with the frame in its centre or top left corner, or the frame stretched to the input."""
    padding: int = 114
    interpolation: Literal["linear", "bicubic"] = "linear"
    """OpenCV's bilinear filter, or Pillow's bicubic one, which also smooths when it shrinks."""
    mean: tuple[float, float, float] = (0.0, 0.0, 0.0)
    """Subtracted after the division, per channel, in the order of `channels`."""
    deviation: tuple[float, float, float] = (1.0, 1.0, 1.0)
    """Divides last. A float input of an exported model comes before both mean and deviation."""


class Identity(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    weights: str
    """SHA-256 of the source graph's weights."""
    vocabulary: tuple[str, ...]
    """Every prompt in order, blank padding prompts included."""
    input_size: tuple[int, int]
    """Height and width."""
    preprocessing: Preprocessing = Preprocessing()
    budget: Budget = Budget()
    int8_ranges: str | None = None
    """SHA-256 of the quantisation ranges. FP32 and FP16 have none, so they share calibrators."""
    template: str = NAME
    """What the text encoder reads for a class, with NAME in the place of its name."""

    @property
    def decode_size(self) -> int:
        """The long side down to which a large JPEG may be decoded without a visible loss."""
        enough = max(self.input_size) * 3 // 2
        # Stretched, the short side must fill the input too; this allows for frames up to 2:1.
        return 2 * enough if self.preprocessing.placement == "stretch" else enough

    def differences(self, other: "Identity") -> list[str]:
        """Name each field in which `other` differs from this identity, with both values."""
        found = []
        if self.vocabulary != other.vocabulary:
            found.append(vocabulary_difference(self.vocabulary, other.vocabulary))
        for name in self.__struct_fields__:
            ours, theirs = getattr(self, name), getattr(other, name)
            if ours != theirs and name == "template":
                found.append(f"template: expected {ours!r}, got {theirs!r}")
            elif ours != theirs and name != "vocabulary":
                found.append(f"{name.replace('_', ' ')}: expected {_brief(ours)}, got {_brief(theirs)}")
        return found


def is_padding(prompt: str) -> bool:
    return not prompt.strip()


def name_key(name: str) -> str:
    """Class names match regardless of case, spacing and underscores."""
    return "".join(name.casefold().replace("_", " ").split())


def as_names(classes: Iterable[str] | None) -> tuple[str, ...] | None:
    return None if classes is None else (classes,) if isinstance(classes, str) else tuple(map(str, classes))


def class_mask(vocabulary: Sequence[str], classes: Iterable[str] | None) -> np.ndarray:
    """Which of `vocabulary` a class filter keeps; None keeps all."""
    wanted = as_names(classes)
    if wanted is None:
        return np.ones(len(vocabulary), bool)
    keys = [name_key(name) for name in vocabulary]
    for name in wanted:
        if is_padding(name) or name_key(name) not in keys:
            from difflib import get_close_matches

            close = get_close_matches(name, vocabulary)
            hint = f"Did you mean {close[0]!r}?" if close else "'edgecal inspect' lists its classes."
            raise EdgecalError(f"The model has no class {name!r}. {hint}")
    return np.isin(keys, [name_key(name) for name in wanted])


def vocabulary_difference(expected: tuple[str, ...], got: tuple[str, ...]) -> str:
    text = f"vocabulary: expected {len(expected)} classes, got {len(got)}"
    for index, (ours, theirs) in enumerate(zip(expected, got, strict=False)):
        if ours != theirs:
            return f"{text}; class {index} should be {ours!r}, not {theirs!r}"
    return text


def _brief(value: object) -> str:
    return value[:12] if isinstance(value, str) else "none" if value is None else str(value)
