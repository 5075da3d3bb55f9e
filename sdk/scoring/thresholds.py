"""Counts against the threshold, and each class's best threshold."""

from dataclasses import dataclass

import numpy as np

from edgecal.runtime.calibration.promises import Thresholds
from edgecal.sdk.scoring.matching import Matcher
from edgecal.sdk.scoring.ranking import LRP_IOU, best_cut, by_class

# With fewer distinct objects a class has too little evidence: its figures, and any threshold of its
# own, are mostly noise.
LEAST_OBJECTS = 20
_LEAST_HITS = 10
_GRID = np.r_[np.linspace(0.99, 0.02, 98), 0.015, 0.01, 0.005, 0.002, 0.001].round(3)


@dataclass(frozen=True)
class Sweep:
    """Each scene's counts at each threshold of a falling grid, as (scenes, thresholds)."""

    thresholds: np.ndarray
    hits: np.ndarray
    reported: np.ndarray
    expected_hits: np.ndarray
    """The sum of the reported boxes' scores."""
    objects: np.ndarray
    """(scenes, 1)."""

    @classmethod
    def of(cls, matcher: Matcher, scores: np.ndarray, iou: float, class_id: int | None = None) -> "Sweep":
        """Of one class, or of all together."""
        found, object_image = matcher.run.survivors, matcher.object_image
        matched, counted = matcher.match(scores, iou)
        if class_id is not None:
            counted &= found.class_id == class_id
            object_image = object_image[matcher.object_class == class_id]
        own, columns = scores[counted], len(_GRID) + 1
        scene = matcher.scenes[found.image[counted]].astype(np.int64)
        cells = scene * columns + np.searchsorted(-_GRID, -own)

        def running(values: np.ndarray | None) -> np.ndarray:
            sums = np.bincount(cells, values, matcher.scene_count * columns).reshape(-1, columns)
            return sums[:, :-1].cumsum(axis=1, dtype=np.float32)

        objects = np.bincount(matcher.scenes[object_image], minlength=matcher.scene_count)[:, None]
        return cls(_GRID, running(matched[counted] > 0), running(None), running(own), objects)


def best_thresholds(matcher: Matcher, scores: np.ndarray, iou: float) -> dict[str, Thresholds]:
    """The F1-optimal and LRP-optimal threshold of each class. `scores` should be held out."""
    found = {}
    for name, at in (("f1", iou), ("lrp", LRP_IOU)):
        overlap, counted = matcher.match(scores, at)
        own, ours, classes = scores[counted], overlap[counted], matcher.run.survivors.class_id[counted]
        order = np.argsort(-own)
        values = np.full(matcher.classes, _best_score(name, own[order], ours[order], matcher.objects.sum()))
        for index, rows in by_class(classes, own):
            if (
                matcher.distinct_objects[index] >= LEAST_OBJECTS
                and np.count_nonzero(ours[rows]) >= _LEAST_HITS
            ):
                values[index] = _best_score(name, own[rows], ours[rows], matcher.objects[index])
        found[name] = Thresholds(
            tuple(values.round(5).tolist()), f"the best {name.upper()} per class at IoU {at:g}"
        )
    return found


def _best_score(criterion: str, scores: np.ndarray, iou: np.ndarray, objects: np.ndarray) -> float:
    """Halfway between the last score to keep and the first to drop."""
    if not len(scores):
        return 1.0
    last = best_cut(criterion, iou, objects)
    return float(scores[last : last + 2].mean())
