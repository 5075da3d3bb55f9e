"""Whether a run file's arrays agree with each other, so that no later step trips over them."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

_NUMPY_KINDS = {"whole numbers": "iu", "numbers": "iuf", "true or false": "b", "text": "U"}


class _Layout(NamedTuple):
    holds: str
    shape: tuple[int | str, ...]
    """A name stands for a length that all arrays with that name share."""


_PER_DETECTION = _Layout("numbers", ("detections",))
_LAYOUTS = {
    "image_names": _Layout("text", ("images",)),
    "image_sizes": _Layout("whole numbers", ("images", 2)),
    "logits": _Layout("numbers", ("candidates",)),
    "logit_counts": _Layout("whole numbers", ("images",)),
    "appearance": _Layout("numbers", ("images", 4)),
    "thumbnails": _Layout("numbers", ("images", "pixels")),
    "survivors.image": _Layout("whole numbers", ("detections",)),
    "survivors.class_id": _Layout("whole numbers", ("detections",)),
    "survivors.xyxy": _Layout("numbers", ("detections", 4)),
    "survivors.logit": _PER_DETECTION,
    "survivors.size": _PER_DETECTION,
    "labels.image": _Layout("whole numbers", ("labels",)),
    "labels.class_id": _Layout("whole numbers", ("labels",)),
    "labels.xyxy": _Layout("numbers", ("labels", 4)),
    "labels.crowd": _Layout("true or false", ("labels",)),
    "labels.labelled": _Layout("true or false", ("classes",)),
    "labels.checked": _Layout("whole numbers", ("checked pairs", 2)),
    "labels.partial": _Layout("whole numbers", ("partial pairs", 2)),
    "answers.image": _Layout("whole numbers", ("answers",)),
    "answers.class_id": _Layout("whole numbers", ("answers",)),
    "answers.box": _Layout("numbers", ("answers", 4)),
    "answers.overlap": _Layout("numbers", ("answers",)),
    "answers.answer": _Layout("whole numbers", ("answers",)),
    "answers.weight": _Layout("numbers", ("answers",)),
    "answers.detector": _Layout("text", ("answers",)),
    "answers.eligible": _Layout("true or false", ("classes",)),
}


def first_fault(arrays: Mapping[str, np.ndarray], classes: int) -> str | None:
    """What is wrong with a run's arrays, by their names in the file; None if nothing is."""
    lengths = {"classes": classes}
    for name, array in arrays.items():
        # The context features have no layout of their own.
        if fault := _layout_fault(array, _LAYOUTS.get(name, _PER_DETECTION), lengths):
            return f"{name} {fault}"
    if not lengths["images"]:
        return "it holds no images"
    return _index_fault(arrays, lengths["images"], classes) or _candidate_fault(arrays)


def _layout_fault(array: np.ndarray, layout: _Layout, lengths: dict[str, int]) -> str | None:
    if array.dtype.kind not in _NUMPY_KINDS[layout.holds]:
        return f"should hold {layout.holds}, but holds {array.dtype}"
    if array.ndim != len(layout.shape):
        return f"should have the shape ({', '.join(map(str, layout.shape))}), but has {array.shape}"
    expected = tuple(
        lengths.setdefault(side, actual) if isinstance(side, str) else side
        for side, actual in zip(layout.shape, array.shape, strict=True)
    )
    if array.shape != expected:
        return f"should have the shape {expected}, but has {array.shape}"
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        return "holds NaN or infinite values"
    return None


def _index_fault(arrays: Mapping[str, np.ndarray], images: int, classes: int) -> str | None:
    ranges = [("image_sizes", arrays["image_sizes"], 1, 2**31)]
    for name, array in arrays.items():
        if name.endswith(".image"):
            ranges.append((name, array, 0, images))
        elif name.endswith(".class_id"):
            # A labelled region may be of any class, which is -1.
            ranges.append((name, array, -1 if name == "labels.class_id" else 0, classes))
        elif name in ("labels.checked", "labels.partial"):
            ranges += [(name, array[:, 0], 0, images), (name, array[:, 1], 0, classes)]
    for name, values, lowest, beyond in ranges:
        if values.size and (values.min() < lowest or values.max() >= beyond):
            return f"{name} should run from {lowest} to {beyond - 1}, not {values.min()} to {values.max()}"
    image = arrays["survivors.image"]
    if (image[1:] < image[:-1]).any():
        return "its detections are not in the order of their images"
    if "labels.crowd" in arrays and (arrays["labels.class_id"][~arrays["labels.crowd"]] < 0).any():
        return "a labelled object has no class"
    return None


def _candidate_fault(arrays: Mapping[str, np.ndarray]) -> str | None:
    present = [name in arrays for name in ("logits", "logit_counts", "appearance")]
    if not any(present):
        return None
    if not all(present):
        return "it should hold all of logits, logit_counts and appearance, or none"
    counts, logits = arrays["logit_counts"], len(arrays["logits"])
    if counts.min() < 0 or counts.sum() != logits:
        return f"logit_counts should add up to the {logits} logits, not to {counts.sum()}"
    return None
