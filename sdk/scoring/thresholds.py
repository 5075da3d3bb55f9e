"""Operating points on the calibrated score: the best per class, and ones with a guarantee."""

from dataclasses import dataclass

import numpy as np
from scipy.special import bdtr, ndtri

from edgecal.runtime.calibration.calibrator import Thresholds
from edgecal.runtime.errors import EdgecalError
from edgecal.sdk.scoring.matching import Matcher
from edgecal.sdk.scoring.ranking import LRP_IOU, by_class, lrp_errors

# A class with fewer correct detections would get a threshold fitted to noise, so it takes the common one.
LEAST_HITS = 20
_GRID = np.r_[np.linspace(0.99, 0.02, 98), 0.015, 0.01, 0.005, 0.002, 0.001].round(3)


@dataclass(frozen=True)
class Sweep:
    """Each image's counts at each threshold of a falling grid, as (images, thresholds)."""

    thresholds: np.ndarray
    hits: np.ndarray
    reported: np.ndarray
    objects: np.ndarray

    @classmethod
    def of(cls, matcher: Matcher, scores: np.ndarray, iou: float) -> "Sweep":
        matched, counted = matcher.match(scores, iou)
        cells = matcher.run.survivors.image.astype(np.int64) * (len(_GRID) + 1) + np.searchsorted(
            -_GRID, -scores
        )

        def running(rows: np.ndarray) -> np.ndarray:
            counts = np.bincount(cells[rows], minlength=matcher.images * (len(_GRID) + 1))
            return counts.reshape(matcher.images, -1)[:, :-1].cumsum(axis=1)

        objects = np.bincount(matcher.object_image, minlength=matcher.images)[:, None]
        return cls(_GRID, running(counted & (matched > 0)), running(counted), objects)


def best_thresholds(matcher: Matcher, scores: np.ndarray, iou: float) -> dict[str, Thresholds]:
    """The F1-optimal and LRP-optimal threshold of each class. `scores` should be held out."""
    found = {}
    for name, at in (("f1", iou), ("lrp", LRP_IOU)):
        overlap, counted = matcher.match(scores, at)
        own, ours, classes = scores[counted], overlap[counted], matcher.run.survivors.class_id[counted]
        order = np.argsort(-own)
        values = np.full(matcher.classes, _best_cut(name, own[order], ours[order], matcher.objects.sum()))
        for index, rows in by_class(classes, own):
            if np.count_nonzero(ours[rows]) >= LEAST_HITS:
                values[index] = _best_cut(name, own[rows], ours[rows], matcher.objects[index])
        found[name] = Thresholds(
            tuple(values.round(5).tolist()), f"the best {name.upper()} per class at IoU {at:g}"
        )
    return found


def guaranteed_threshold(
    sweep: Sweep, figure: str, goal: float, confidence: float, classes: int
) -> Thresholds:
    """Learn-then-test: try thresholds from the safest on, and stop at the first that cannot be vouched for.

    Images are the independent units, so the guarantee is on the mean over images. The figure pooled
    over all detections must pass a normal bound too, which can only make the choice safer.
    """
    totals = sweep.reported if figure == "precision" else np.broadcast_to(sweep.objects, sweep.hits.shape)
    images = np.count_nonzero(totals, axis=0)
    places = np.arange(len(sweep.thresholds))
    # Where to start depends on no label: at the top, too few images report anything to prove a thing.
    order = places[images >= images.max() / 2] if figure == "precision" else places[::-1]
    chosen, best = None, 0.0
    for place in order if images.max() > 1 else ():
        rows = totals[:, place] > 0
        bound = _lower_bound(sweep.hits[rows, place], totals[rows, place], confidence)
        if bound < goal:
            best = bound
            break
        chosen = float(sweep.thresholds[place])
    if chosen is None:
        raise EdgecalError(
            f"The {len(totals)} images set aside cannot support a {figure} of {goal:g} with {confidence:.0%} "
            f"confidence; they support at most {np.floor(best * 100) / 100:.2f}. "
            "Ask for less, or label more images."
        )
    description = (
        f"{chosen:g}: with {confidence:.0%} confidence, the mean {figure} per image is at least {goal:g} "
        f"on images like the {len(totals)} set aside"
    )
    return Thresholds((chosen,) * classes, description, guaranteed=True)


def _lower_bound(hits: np.ndarray, totals: np.ndarray, confidence: float) -> float:
    count, loss = len(hits), float(np.mean(1 - hits / totals))
    risks = np.linspace(loss, 1, 2001)[1:-1]
    if not count or loss == 1:
        return 0.0
    # The Hoeffding-Bentkus p-value of "the true loss is this high", for losses between 0 and 1.
    divergence = loss * np.log(max(loss, 1e-12) / risks) + (1 - loss) * np.log((1 - loss) / (1 - risks))
    p_values = np.minimum(np.exp(-count * divergence), np.e * bdtr(np.ceil(count * loss), count, risks))
    pooled = hits.sum() / totals.sum()
    spread = np.sqrt(((hits - pooled * totals) ** 2).sum()) / totals.sum()
    return float(
        min(1 - risks[p_values <= 1 - confidence].min(initial=1), pooled - ndtri(confidence) * spread)
    )


def _best_cut(name: str, scores: np.ndarray, iou: np.ndarray, objects: np.ndarray) -> float:
    if not len(scores):
        return 1.0
    hits, ranks = np.cumsum(iou > 0), np.arange(1, len(iou) + 1)
    loss = (
        -2 * hits / (ranks + objects)
        if name == "f1"
        else lrp_errors(hits, ranks, np.cumsum((1 - iou) * (iou > 0)), objects)
    )
    last = int(loss.argmin())
    return float(scores[last : last + 2].mean())
