"""Labels that agree with the detector too little to describe these images, or too well to be a person's."""

import numpy as np

from edgecal.runtime.inference.boxes import paired_iou
from edgecal.sdk.labelcheck.evidence import MATCHING_IOU, Evidence, Problem

_FEWEST_JUDGED = 10
# Labels pass if this share of the best detections is right. A fixed camera needs that way out,
# since its parked cars agree with the labels of every other image too.
_AMPLE_PRECISION = 0.3
# They also pass if this share of their objects is found: such labels are incomplete, not unrelated.
_AMPLE_RECALL = 0.6
# Otherwise the detections must be right this many times as often as against other images' labels.
_TIMES_CHANCE = 3
_SHUFFLES = 4

# A copy differs by rounding, or by another program's resizing.
_COPY_IOU, _COPY_PIXELS = 0.93, 1.0
_FEWEST_COPIES, _COPIED_SHARE, _KEPT_SHARE = 30, 0.9, 0.97
# Another precision or a recompressed image moves more boxes, but still leaves the labels the best detections.
_LOOSELY_COPIED_SHARE = 0.7


def unrelated_labels(evidence: Evidence, sizes: np.ndarray) -> Problem | None:
    """Compares the best detections, half as many as there are objects, with chance."""
    objects = int(np.sum(~evidence.crowd))
    counts = ~evidence.excused & np.isin(evidence.found.image, evidence.labels.image)
    counts &= np.isin(evidence.found.class_id, evidence.labels.class_id)
    rows = np.flatnonzero(counts)
    best = rows[np.argsort(-evidence.logit[rows], kind="stable")[: max(objects // 2, _FEWEST_JUDGED)]]
    right = np.count_nonzero(evidence.correct[best])
    if min(objects, len(best)) < _FEWEST_JUDGED or right >= _AMPLE_PRECISION * len(best):
        return None
    if len(evidence.leading_pairs(evidence.on_object & evidence.same_class)) >= _AMPLE_RECALL * objects:
        return None
    by_chance = _right_by_chance(evidence, best, sizes)
    # One more allows for a count by chance that came out low in a small set.
    if right > _TIMES_CHANCE * (by_chance + 1):
        return None
    return Problem(
        f"The labels do not agree with the detector in any usual reading: of its {len(best)} most confident "
        f"detections, {right} are on a box of their class, and {by_chance:.0f} would be by chance. "
        "Check that "
        "the labels belong to these images, at this size, and that the class list is in the right order.",
        evidence.found.image[best[~evidence.correct[best]]],
    )


def _right_by_chance(evidence: Evidence, best: np.ndarray, sizes: np.ndarray) -> float:
    """How many of the detections `best` are right by the labels of another image."""
    found, labels = evidence.found, evidence.labels
    images, right = np.unique(labels.image), 0
    if len(images) < 2:
        return 0.0
    own = {image: np.flatnonzero((labels.image == image) & ~evidence.crowd) for image in images.tolist()}
    for step in np.linspace(0, len(images), _SHUFFLES + 2)[1:-1].astype(int).clip(1, len(images) - 1):
        for image, other in zip(images.tolist(), np.roll(images, step).tolist(), strict=True):
            rows, boxes = best[found.image[best] == image], own[other]
            moved = labels.xyxy[boxes] * np.tile(sizes[image] / sizes[other], 2)
            on_box = paired_iou(found.xyxy[rows, None], moved) >= MATCHING_IOU
            same_class = found.class_id[rows, None] == labels.class_id[boxes]
            right += int((on_box & same_class).any(axis=1).sum())
    return right / _SHUFFLES


def copied_labels(evidence: Evidence) -> Problem | None:
    """Nearly every box is a detection's, and nearly every confident detection was kept."""
    pairs = np.flatnonzero(evidence.on_object & evidence.same_class)
    offsets = evidence.found.xyxy[evidence.detection[pairs]] - evidence.labels.xyxy[evidence.label[pairs]]
    alike = np.zeros(len(evidence.iou), bool)
    alike[pairs] = (evidence.iou[pairs] >= _COPY_IOU) | (np.abs(offsets) < _COPY_PIXELS).all(axis=1)
    copies = evidence.leading_pairs(alike)
    objects = int(np.sum(~evidence.crowd))
    distinct = len(np.unique(evidence.labels.xyxy[evidence.label[copies]], axis=0))
    if distinct < _FEWEST_COPIES or len(copies) < _LOOSELY_COPIED_SHARE * objects:
        return None
    leading = evidence.logit >= np.sort(evidence.logit)[-objects:][0]
    among_leading = evidence.leading_pairs(
        evidence.on_object & evidence.same_class & leading[evidence.detection]
    )
    if max(len(copies), len(among_leading)) < _COPIED_SHARE * objects:
        return None
    confident = evidence.logit >= np.quantile(evidence.logit[evidence.detection[copies]], 0.25)
    confident &= np.isin(evidence.found.image, evidence.labels.image)
    kept = evidence.detections_in(evidence.on_object)[confident]
    if kept.mean() < _KEPT_SHARE:
        return None
    return Problem(
        "The labels seem to be this detector's own boxes, unreviewed: "
        f"{len(copies)} of {objects} are copies of "
        f"detections, and {kept.sum()} of its {len(kept)} most confident detections are among them. "
        "They would call "
        "every detection right. Delete the wrong boxes and add the missing ones, or use 'edgecal review'. "
        "If a person has checked every image and found nothing more to change, add --reviewed."
    )
