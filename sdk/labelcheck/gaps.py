"""Confident detections where the labels have nothing. Only the user knows which of the two is wrong."""

import shlex
from collections.abc import Sequence

import numpy as np

from edgecal.runtime.formats.run import Run
from edgecal.sdk.datasets.dataset import first_few
from edgecal.sdk.labelcheck.evidence import Evidence, Problem
from edgecal.sdk.scoring.scenes import scene_index

# A detection is confident from this logit, or from the median of those that are right if that is lower.
_CONFIDENT_LOGIT = 0.5
# A class without any box is in question once it passes that logit in this many images. The lower
# limit lets more false alarms through, so past that one alone it needs more images, and this share of all.
_FEWEST_NEVER_BOXED, _NEVER_BOXED_SHARE = 8, 0.12
# One with boxes, once it lacks them in this many such images, and in this share of them.
_FEWEST_UNBOXED, _UNBOXED_SHARE = 12, 0.7
# Either way those images must span this many scenes, since a video repeats one false alarm in every frame.
_FEWEST_SCENES = 3
# Images without boxes are, once this many and this share of all images hold a confident detection,
_FEWEST_EMPTY, _EMPTY_SHARE = 5, 0.1
# and they do so at least this often, relative to the images with boxes.
_RELATIVE_RATE = 0.5


def missing_labels(evidence: Evidence, run: Run, absent: np.ndarray, trusts_empty: bool) -> Problem | None:
    """`absent` marks the classes that the user has vouched for."""
    assert run.labels is not None
    boxed = np.isin(np.arange(len(absent)), run.labels.class_id)
    found = evidence.found
    right = evidence.logit[
        evidence.detection[evidence.leading_pairs(evidence.on_object & evidence.same_class)]
    ]
    least = min(float(np.median(right)), _CONFIDENT_LOGIT) if len(right) else _CONFIDENT_LOGIT
    rows = np.flatnonzero((evidence.logit > least) & ~evidence.excused & ~absent[found.class_id])
    rows = rows[np.argsort(-evidence.logit[rows], kind="stable")]
    # Images that are not annotated yet would make every class seem seldom boxed, so they wait their turn.
    annotated = rows[np.isin(found.image[rows], evidence.labels.image) | ~boxed[found.class_id[rows]]]
    problem = _unboxed_classes(evidence, annotated, boxed, run)
    if problem or trusts_empty:
        return problem
    return _unannotated_images(evidence, rows) or _unboxed_classes(evidence, rows, boxed, run)


def _unboxed_classes(evidence: Evidence, rows: np.ndarray, boxed: np.ndarray, run: Run) -> Problem | None:
    """From the confident detections `rows`, best first."""
    found, labels, names, classes = evidence.found, evidence.labels, run.info.class_names, len(boxed)
    keys = found.image.astype(np.int64) * classes + found.class_id

    def images_with(detections: np.ndarray) -> np.ndarray:
        return np.bincount(np.unique(keys[detections]) % classes, minlength=classes)

    has_box = np.isin(keys, (labels.image.astype(np.int64) * classes + labels.class_id)[labels.class_id >= 0])
    # An object that is boxed as something else is the detector's mistake, and no gap in the labels.
    mistaken = evidence.detections_in(evidence.on_object) & boxed[found.class_id]
    stray = rows[~(has_box | mistaken)[rows]]
    seen, missing = images_with(rows), images_with(stray)
    seldom = missing >= np.maximum(_FEWEST_UNBOXED, _UNBOXED_SHARE * seen)
    never = missing >= max(_FEWEST_UNBOXED, _NEVER_BOXED_SHARE * len(evidence.images))
    never |= images_with(stray[evidence.logit[stray] > _CONFIDENT_LOGIT]) >= _FEWEST_NEVER_BOXED
    doubtful = np.flatnonzero(np.where(boxed, seldom, never))
    if len(doubtful):
        scenes = scene_index(run)
        fewest = min(_FEWEST_SCENES, len(np.unique(scenes)) / 2)
        shown_in = [len(np.unique(scenes[found.image[stray[found.class_id[stray] == c]]])) for c in doubtful]
        doubtful = doubtful[np.array(shown_in) >= fewest]
    if not len(doubtful):
        return None
    counts = [
        f"{names[c]!r} (no box in {missing[c]} of the {seen[c]} images where it is found)"
        for c in doubtful.tolist()
    ]
    listed = shlex.quote(",".join(_as_field(names[c]) for c in doubtful.tolist()))
    return Problem(
        "The labels list classes that are confidently detected, but seldom or never boxed: "
        f"{first_few(counts, 8)}. "
        f"If those objects are there but were not labelled, add --unlabelled {listed} to leave them out. "
        f"If they are not there, add --absent {listed} to count the detections as false alarms. "
        f"Each class may go to either option.{_boxed_otherwise(evidence, stray, doubtful, names)}",
        found.image[stray[np.isin(found.class_id[stray], doubtful)]],
        doubtful,
    )


def _boxed_otherwise(
    evidence: Evidence, stray: np.ndarray, doubtful: np.ndarray, names: Sequence[str]
) -> str:
    """A sentence on the first of these classes whose detections mostly lie on boxes of another."""
    for class_id in doubtful.tolist():
        own = stray[evidence.found.class_id[stray] == class_id]
        pairs = evidence.on_object & np.isin(evidence.detection, own)
        counts = np.bincount(evidence.labels.class_id[evidence.label[pairs]], minlength=1)
        if 2 * counts.max() > len(own):
            return (
                f" But most detections of {names[class_id]!r} are on boxes labelled "
                f"{names[int(counts.argmax())]!r}: "
                "if the class list is out of order, correct it, or see --class-map and --class-offset."
            )
    return ""


def _unannotated_images(evidence: Evidence, rows: np.ndarray) -> Problem | None:
    has_boxes = np.isin(evidence.images, evidence.labels.image)
    busy = np.isin(evidence.images, evidence.found.image[rows])
    doubtful = np.count_nonzero(busy & ~has_boxes)
    if doubtful < max(_FEWEST_EMPTY, _EMPTY_SHARE * len(busy)) or not has_boxes.any():
        return None
    if busy[~has_boxes].mean() < _RELATIVE_RATE * busy[has_boxes].mean():
        return None
    images = evidence.found.image[rows]
    return Problem(
        f"{np.count_nonzero(~has_boxes)} of {len(busy)} images have no box, yet the detector is confident of "
        f"objects in {doubtful} of them. If they are not annotated yet, "
        "add --empty-images skip to leave them out. "
        "If they truly hold no objects, add --empty-images background.",
        images[~np.isin(images, evidence.labels.image)],
    )


def _as_field(name: str) -> str:
    """As the options read it, which is as CSV."""
    return '"' + name.replace('"', '""') + '"' if "," in name or '"' in name else name
