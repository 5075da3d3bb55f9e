"""Calibration and accuracy figures.

Each takes `weights` (draws, images): how often each image is in each bootstrap draw. The first
draw is the data itself, so every figure comes with its uncertainty from one pass.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from edgecal.runtime.inference.boxes import box_areas
from edgecal.sdk.scoring.matching import COCO_THRESHOLDS, Correctness, Matcher
from edgecal.sdk.scoring.ranking import average_precision, best_cut, by_class, optimal_lrp

WORKING_SCORE = 0.3
BINS = 10
SIZE_EDGES = (32**2, 96**2)
SIZE_NAMES = ("small", "medium", "large")
_D_ECE_IOU = 0.5
_LAECE_BINS, _LAECE_MOST_PER_IMAGE = 25, 100
# Bounds the memory of the bootstrap, as draws times detections.
_MOST_WEIGHTS = 40_000_000
_FLOOR_DRAWS = 50

TITLES = {
    "working_ece": "Working ECE",
    "working_ece_floor": "Working ECE's noise floor",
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
FLOORS = ("working_ece_floor", "size_ece_floor")
# A binned error has a second entry, under its name and this suffix: see `_binned_error`.
NOISE = "_noise"
Figures = dict[str, np.ndarray]


def bootstrap_weights(scenes: np.ndarray, detections: int, draws: int = 200) -> np.ndarray:
    """Draws of whole scenes: the same for equal arguments, so that differences are paired."""
    draws, count = min(draws, max(_MOST_WEIGHTS // max(detections, 1), 20)), scenes.max() + 1
    drawn = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), draws)
    return np.vstack([np.ones(len(scenes)), drawn[:, scenes]])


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

    def mean(self, values: np.ndarray) -> np.ndarray:
        return self.total(values) / self.total()

    def gaps(self, cells: np.ndarray, errors: np.ndarray) -> np.ndarray:
        """Each cell's signed share of the calibration error, as (draws, cells)."""
        return self.by(cells, errors) / self.total()[:, None]


def measure(
    matcher: Matcher,
    scores: np.ndarray,
    correctness: Correctness,
    weights: np.ndarray,
    ranking: np.ndarray | None = None,
) -> Figures:
    """Every figure in TITLES, as shares (the count aside). NaN where there is nothing to measure.

    AP and LRP go by `ranking`, if the scores themselves cannot be compared across images.
    """
    found, ranking = matcher.run.survivors, scores if ranking is None else ranking
    outcomes, counted = matcher.outcomes(scores, correctness)
    errors = scores - outcomes
    working = counted & (scores > WORKING_SCORE)
    everything, acted_on = _Sums(found.image[counted], weights), _Sums(found.image[working], weights)
    bins, sizes = score_bins(scores[working]), size_groups(found.xyxy[working])
    iou, judged = matcher.match(scores, correctness.iou)
    hits = _Sums(found.image[judged & (iou > 0) & (scores > WORKING_SCORE)], weights).total()
    objects = _Sums(matcher.object_image, weights).by(matcher.object_class, 1.0, matcher.classes)
    precision = average_precision(matcher, ranking, COCO_THRESHOLDS, weights, objects)
    floors = _noise_floors(matcher, scores, working, sizes) if correctness.is_binary else (np.nan, np.nan)
    with np.errstate(invalid="ignore", divide="ignore"):
        return {
            **_binned_error("working_ece", acted_on.gaps(bins, errors[working])),
            "working_count": acted_on.total(),
            "working_recall": hits / objects.sum(axis=1),
            **_binned_error("size_ece", acted_on.gaps(bins + BINS * sizes, errors[working])),
            **{name: np.full(len(weights), floor) for name, floor in zip(FLOORS, floors, strict=True)},
            **_binned_error("ece", everything.gaps(score_bins(scores[counted]), errors[counted])),
            "brier": everything.mean(errors[counted] ** 2),
            "log_loss": everything.mean(cross_entropy(scores[counted], outcomes[counted])),
            **_detection_ece(matcher, scores, weights),
            **_localisation_errors(matcher, scores, weights, objects),
            "lrp": optimal_lrp(matcher, ranking, weights, objects),
            "ap50": precision[0],
            "map": precision.mean(axis=0),
        }


def _binned_error(name: str, gaps: np.ndarray) -> Figures:
    """The error, and how far each draw's bins lie from the data's.

    Noise only adds to a sum of absolute gaps, so the error's own spread says little about its
    distance from the truth. By the triangle inequality, the noise in the bins bounds that distance.
    """
    return {name: np.abs(gaps).sum(axis=1), name + NOISE: np.abs(gaps - gaps[0]).sum(axis=1)}


def _noise_floors(
    matcher: Matcher, scores: np.ndarray, working: np.ndarray, sizes: np.ndarray
) -> tuple[float, float]:
    """The working ECE and the size ECE that these scores would get on average if they were exactly right."""
    if not working.any():
        return np.nan, np.nan
    random, own, image = np.random.default_rng(0), scores[working], matcher.run.survivors.image[working]
    # The n-th box of each frame of a scene is taken to be one object, which is right or wrong in all.
    rank = np.arange(len(image)) - np.searchsorted(image, image)
    subject = np.unique(matcher.scenes[image] * (rank.max() + 1) + rank, return_inverse=True)[1]
    draws = (random.random(subject.max() + 1)[subject] < own for _ in range(_FLOOR_DRAWS))
    plain, by_size = np.mean([(ece(own, right), ece(own, right, sizes)) for right in draws], axis=0)
    return float(plain), float(by_size)


def _detection_ece(matcher: Matcher, scores: np.ndarray, weights: np.ndarray) -> Figures:
    """As Kuzucu et al. (arXiv 2405.20459) run it: classes pooled, above 0.3, always at IoU 0.5."""
    iou, counted = matcher.match(scores, _D_ECE_IOU)
    rows = counted & (scores > WORKING_SCORE)
    sums = _Sums(matcher.run.survivors.image[rows], weights)
    return _binned_error("d_ece", sums.gaps(score_bins(scores[rows]), scores[rows] - (iou[rows] > 0)))


def _localisation_errors(
    matcher: Matcher, scores: np.ndarray, weights: np.ndarray, objects: np.ndarray
) -> Figures:
    """LaECE0 and LaACE0 of the same paper: score against matched IoU per class, in bins and one by one."""
    found = matcher.run.survivors
    iou, rows = matcher.match(scores, 0.0)
    order = np.lexsort((-scores, found.class_id, found.image))
    groups = (found.image.astype(np.int64) * matcher.classes + found.class_id)[order]
    rows[order[np.arange(len(order)) - np.searchsorted(groups, groups) >= _LAECE_MOST_PER_IMAGE]] = False
    rows &= _passes_lrp_threshold(matcher, scores, iou, rows)
    sums, classes, errors = _Sums(found.image[rows], weights), found.class_id[rows], (scores - iou)[rows]
    counts = sums.by(classes, 1.0, matcher.classes)
    present = (counts > 0) & (objects > 0)
    class_weight = np.where(present, 1 / counts, 0) / present.sum(axis=1, keepdims=True)
    bins = np.clip(np.ceil(scores[rows] * _LAECE_BINS).astype(int) - 1, 0, _LAECE_BINS - 1)
    binned = sums.by(classes * _LAECE_BINS + bins, errors, matcher.classes * _LAECE_BINS)
    return {
        **_binned_error("laece0", binned * np.repeat(class_weight, _LAECE_BINS, axis=1)),
        "laace0": (sums.by(classes, np.abs(errors), matcher.classes) * class_weight).sum(axis=1),
    }


def _passes_lrp_threshold(
    matcher: Matcher, scores: np.ndarray, iou: np.ndarray, counted: np.ndarray
) -> np.ndarray:
    """The protocol takes thresholds from other images, so even and odd scenes serve each other."""
    found, image_half = matcher.run.survivors, matcher.scenes % 2
    thresholds = np.full((2, matcher.classes), np.inf)
    for half in range(2):
        others = np.flatnonzero(counted & (image_half[found.image] != half))
        their_objects = matcher.object_class[image_half[matcher.object_image] != half]
        objects = np.bincount(their_objects, minlength=matcher.classes)
        for class_id, order in by_class(found.class_id[others], scores[others]):
            rows = others[order]
            if iou[rows].any():
                last = best_cut("lrp", iou[rows], objects[class_id], least_iou=0.0)
                thresholds[half, class_id] = scores[rows[last]]
    return scores >= thresholds[image_half[found.image], found.class_id]
