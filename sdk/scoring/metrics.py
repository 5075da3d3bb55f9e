"""Calibration and accuracy figures.

Each takes `weights` (draws, images): how often each image is in each bootstrap draw. The first
draw is the data itself, so every figure comes with its uncertainty from one pass.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from edgecal.runtime.inference.boxes import box_areas
from edgecal.sdk.scoring.matching import COCO_THRESHOLDS, Correctness, Matcher
from edgecal.sdk.scoring.ranking import average_precision, optimal_lrp

WORKING_SCORE = 0.3
BINS = 10
SIZE_EDGES = (32**2, 96**2)
SIZE_NAMES = ("small", "medium", "large")
_DECE_BINS, _DECE_LEAST = 8, 8
_LAECE_BINS, _LAECE_MOST = 25, 100

TITLES = {
    "working_ece": "Working ECE",
    "working_count": "Detections above 0.3",
    "working_recall": "Recall above 0.3",
    "size_ece": "Size ECE",
    "size_ece_floor": "Size ECE's noise floor",
    "ece": "ECE, all detections",
    "brier": "Brier score",
    "log_loss": "Cross-entropy",
    "d_ece": "D-ECE",
    "laece0": "LaECE0",
    "laace0": "LaACE0",
    "lrp": "Optimal LRP",
    "ap50": "AP50",
    "map": "mAP",
}
Figures = dict[str, np.ndarray]


def bootstrap_weights(images: int, detections: int, draws: int = 200) -> np.ndarray:
    """The same for equal arguments, so that differences between methods are paired."""
    draws = min(draws, max(40_000_000 // max(detections, 1), 20))
    counts = np.random.default_rng(0).multinomial(images, np.full(images, 1 / images), draws)
    return np.vstack([np.ones(images), counts])


def score_bins(scores: np.ndarray, bins: int = BINS) -> np.ndarray:
    return np.minimum((scores * bins).astype(int), bins - 1)


def ece(scores: np.ndarray, outcomes: np.ndarray, group: np.ndarray | int = 0) -> float:
    """Without a bootstrap, for searches."""
    cells = score_bins(scores) + BINS * group
    return float(np.abs(np.bincount(cells, scores - outcomes)).sum() / max(len(scores), 1))


def cross_entropy(scores: np.ndarray, outcomes: np.ndarray) -> np.ndarray:
    clipped = np.clip(scores, 1e-7, 1 - 1e-7)
    return -(outcomes * np.log(clipped) + (1 - outcomes) * np.log1p(-clipped))


def size_groups(xyxy: np.ndarray) -> np.ndarray:
    """An index into SIZE_NAMES, by COCO's limits in pixels."""
    return np.digitize(box_areas(xyxy), SIZE_EDGES)


@dataclass(frozen=True)
class _Sums:
    """Sums over some of the detections, for every draw."""

    image: np.ndarray
    weights: np.ndarray

    def by(self, cells: np.ndarray, values: np.ndarray | float, count: int | None = None) -> np.ndarray:
        shape = (count or cells.max(initial=0) + 1, self.weights.shape[1])
        table = sparse.coo_array((np.broadcast_to(values, cells.shape), (cells, self.image)), shape=shape)
        return (table.tocsr() @ self.weights.T).T

    def total(self, values: np.ndarray | float = 1.0) -> np.ndarray:
        per_image = np.bincount(self.image, np.broadcast_to(values, self.image.shape), self.weights.shape[1])
        return self.weights @ per_image

    def gap(self, cells: np.ndarray, errors: np.ndarray) -> np.ndarray:
        return np.abs(self.by(cells, errors)).sum(axis=1) / self.total()


def measure(matcher: Matcher, scores: np.ndarray, correctness: Correctness, weights: np.ndarray) -> Figures:
    """Every figure in TITLES, as shares (the count aside). NaN where there is nothing to measure."""
    found = matcher.run.survivors
    outcomes, counted = matcher.outcomes(scores, correctness)
    errors = scores - outcomes
    working = counted & (scores > WORKING_SCORE)
    everything, acted_on = _Sums(found.image[counted], weights), _Sums(found.image[working], weights)
    bins, sizes = score_bins(scores[working]), size_groups(found.xyxy[working])
    iou, judged = matcher.match(scores, correctness.iou)
    hits = _Sums(found.image[judged & (iou > 0) & (scores > WORKING_SCORE)], weights).total()
    objects = _Sums(matcher.object_image, weights).by(matcher.object_class, 1.0, matcher.classes)
    precision = average_precision(matcher, scores, COCO_THRESHOLDS, weights, objects)
    with np.errstate(invalid="ignore", divide="ignore"):
        floor = _noise_floor(scores[working], sizes) if correctness.is_binary and working.any() else np.nan
        return {
            "working_ece": acted_on.gap(bins, errors[working]),
            "working_count": acted_on.total(),
            "working_recall": hits / objects.sum(axis=1),
            "size_ece": acted_on.gap(bins + BINS * sizes, errors[working]),
            "size_ece_floor": np.full(len(weights), floor),
            "ece": everything.gap(score_bins(scores[counted]), errors[counted]),
            "brier": everything.total(errors[counted] ** 2) / everything.total(),
            "log_loss": everything.total(cross_entropy(scores[counted], outcomes[counted]))
            / everything.total(),
            "d_ece": _detection_ece(matcher, scores, errors, working, acted_on),
            **_localisation_errors(matcher, scores, weights, objects),
            "lrp": optimal_lrp(matcher, scores, weights, objects),
            "ap50": precision[0],
            "map": precision.mean(axis=0),
        }


def _noise_floor(scores: np.ndarray, sizes: np.ndarray) -> float:
    """The size ECE that these scores would get on average if they were exactly right."""
    random = np.random.default_rng(0)
    return float(np.mean([ece(scores, random.random(len(scores)) < scores, sizes) for _ in range(50)]))


def _detection_ece(
    matcher: Matcher, scores: np.ndarray, errors: np.ndarray, rows: np.ndarray, sums: _Sums
) -> np.ndarray:
    """Cells of score, relative width and relative height; thin cells add nothing."""
    found = matcher.run.survivors
    sides = (found.xyxy[rows, 2:] - found.xyxy[rows, :2]) / matcher.run.image_sizes[found.image[rows]]
    cells = score_bins(np.column_stack([scores[rows], sides]), _DECE_BINS) @ _DECE_BINS ** np.arange(3)
    return (np.abs(sums.by(cells, errors[rows])) * (sums.by(cells, 1.0) >= _DECE_LEAST)).sum(
        axis=1
    ) / sums.total()


def _localisation_errors(
    matcher: Matcher, scores: np.ndarray, weights: np.ndarray, objects: np.ndarray
) -> Figures:
    """How far scores are from the matched IoU, per class and then averaged: in bins, and one by one."""
    found = matcher.run.survivors
    iou, rows = matcher.match(scores, 0.0)
    order = np.lexsort((-scores, found.class_id, found.image))
    groups = (found.image.astype(np.int64) * matcher.classes + found.class_id)[order]
    rows[order[np.arange(len(order)) - np.searchsorted(groups, groups) >= _LAECE_MOST]] = False
    sums, classes, errors = _Sums(found.image[rows], weights), found.class_id[rows], (scores - iou)[rows]
    bins = np.clip(np.ceil(scores[rows] * _LAECE_BINS).astype(int) - 1, 0, _LAECE_BINS - 1)
    binned = sums.by(classes * _LAECE_BINS + bins, errors, matcher.classes * _LAECE_BINS)
    counts = sums.by(classes, 1.0, matcher.classes)
    present = (counts > 0) & (objects > 0)
    totals = {
        "laece0": np.abs(binned).reshape(len(weights), -1, _LAECE_BINS).sum(axis=2),
        "laace0": sums.by(classes, np.abs(errors), matcher.classes),
    }
    return {
        name: np.where(present, x / counts, 0).sum(axis=1) / present.sum(axis=1) for name, x in totals.items()
    }
