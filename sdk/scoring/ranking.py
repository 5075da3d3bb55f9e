"""Figures that depend only on the order of the scores within each class: COCO AP and LRP."""

from collections.abc import Iterator, Sequence

import numpy as np

from edgecal.sdk.scoring.matching import Matcher

_RECALL_STEPS = np.linspace(0, 1, 101)
LRP_IOU = 0.5


def by_class(class_id: np.ndarray, scores: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each class with its rows, best score first."""
    order = np.lexsort((-scores, class_id))
    present, starts = np.unique(class_id[order], return_index=True)
    return zip(present.tolist(), np.split(order, starts[1:]), strict=False)


def interpolated_ap(hits: np.ndarray, ranks: np.ndarray, objects: np.ndarray) -> np.ndarray:
    """COCO's 101-point AP, from the running count of hits and of detections at each hit, as (draws, hits)."""
    best_from_here = np.maximum.accumulate((hits / np.maximum(ranks, 1))[:, ::-1], axis=1)[:, ::-1]
    reached = np.searchsorted(_RECALL_STEPS, hits / np.maximum(objects, 1)[:, None], side="right")
    return (best_from_here * np.diff(reached, prepend=0)).sum(axis=1) / len(_RECALL_STEPS)


def lrp_errors(
    hits: np.ndarray, ranks: np.ndarray, misfit: np.ndarray, objects: np.ndarray, least_iou: float = LRP_IOU
) -> np.ndarray:
    """LRP at each cut. `misfit` is the running sum of 1 - IoU over the hits."""
    false, missed = ranks - hits, objects - hits
    return (misfit / (1 - least_iou) + false + missed) / np.maximum(hits + false + missed, 1)


def best_cut(criterion: str, iou: np.ndarray, objects: np.ndarray, least_iou: float = LRP_IOU) -> int:
    """The last row to keep for the best "f1" or "lrp". `iou` is each row's match or 0, best score first."""
    hits, ranks = np.cumsum(iou > 0), np.arange(1, len(iou) + 1)
    if criterion == "f1":
        return int(np.argmax(hits / (ranks + objects)))
    misfit = np.cumsum(np.where(iou > 0, 1 - iou, 0))
    return int(np.argmin(lrp_errors(hits, ranks, misfit, objects, least_iou)))


def ranked_within_folds(
    scores: np.ndarray, raw: np.ndarray, class_id: np.ndarray, fold: np.ndarray
) -> np.ndarray:
    """The raw scores, dealt out again within each fold and class in the order of `scores`.

    Each fold's fit has a scale of its own, and ranking one against another costs AP that no single
    calibrator would lose. Here only a change of order within a fold counts.
    """
    ranking = np.empty(len(raw))
    ranking[np.lexsort((-scores, class_id, fold))] = raw[np.lexsort((-raw, class_id, fold))]
    return ranking


def average_precision(
    matcher: Matcher,
    scores: np.ndarray,
    thresholds: Sequence[float] | np.ndarray,
    weights: np.ndarray,
    objects: np.ndarray,
) -> np.ndarray:
    """The mean over the classes that have objects, as (thresholds, draws)."""
    total = np.zeros((len(thresholds), len(weights)))
    for index, class_id, hit_weights, ranks, _ in _at_hits(matcher, scores, thresholds, weights):
        total[index] += interpolated_ap(hit_weights.cumsum(axis=1), ranks, objects[:, class_id])
    return total / np.maximum((objects > 0).sum(axis=1), 1)


def optimal_lrp(matcher: Matcher, scores: np.ndarray, weights: np.ndarray, objects: np.ndarray) -> np.ndarray:
    """Each class at its best threshold; a class without a hit scores the worst, 1."""
    errors = np.ones(objects.shape)
    for _, class_id, hit_weights, ranks, iou in _at_hits(matcher, scores, [LRP_IOU], weights):
        misfit = (hit_weights * (1 - iou)).cumsum(axis=1)
        curve = lrp_errors(hit_weights.cumsum(axis=1), ranks, misfit, objects[:, [class_id]])
        errors[:, class_id] = curve.min(axis=1, initial=1)
    return (errors * (objects > 0)).sum(axis=1) / np.maximum((objects > 0).sum(axis=1), 1)


def _at_hits(
    matcher: Matcher, scores: np.ndarray, thresholds: Sequence[float] | np.ndarray, weights: np.ndarray
) -> Iterator[tuple[int, int, np.ndarray, np.ndarray, np.ndarray]]:
    """Per threshold and class: the weight of each hit, that of all that counts up to it, and its IoU."""
    found, per_image = matcher.run.survivors, weights.T.astype(np.float32)
    matches = [
        (iou.astype(np.float32), counts) for iou, counts in (matcher.match(scores, x) for x in thresholds)
    ]
    for class_id, rows in by_class(found.class_id, scores):
        rows = rows[matcher.judged[rows]]
        if not matcher.objects[class_id] or not len(rows):
            continue
        own = per_image[found.image[rows]]
        running = own.cumsum(axis=0)
        for index, (iou, counts) in enumerate(matches):
            hits, ignored = np.flatnonzero(iou[rows] > 0), np.flatnonzero(~counts[rows])
            skipped = np.vstack([np.zeros(len(weights)), own[ignored].cumsum(axis=0)])[
                np.searchsorted(ignored, hits)
            ]
            yield index, class_id, own[hits].T.astype(float), (running[hits] - skipped).T, iou[rows[hits]]
