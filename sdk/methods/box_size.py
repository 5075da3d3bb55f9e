"""Size-conditioned histogram splines, from "The Box Size Confidence Bias Harms Your Object Detector".

Per class, B quantile bins of box size, each with C quantile bins of score. A bin's support is its
mean score and share of correct detections; lines join the supports, from (0, 0) to (1, 1).
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from edgecal.runtime.calibration.tables import Surface, Tables
from edgecal.runtime.errors import EdgecalError
from edgecal.sdk.methods.curves import classes_with_evidence, through_supports
from edgecal.sdk.methods.samples import Fitted, Samples
from edgecal.sdk.scoring.metrics import cross_entropy
from edgecal.sdk.scoring.ranking import interpolated_ap

SIZE_BINS = (2, 3, 4, 5, 6)
SCORE_BINS = (4, 5, 6, 8, 10, 12, 14)
CRITERIA = ("mse", "ap", "brier", "log-loss")
_FOLDS = 20
# The folds' curves lie side by side on one axis, this far apart, so that one interpolation serves all.
_FOLD_SPACING = 2.0
_SHARED_SIZE_BINS = 3
# The shared surface sees every class's rows; this many are plenty for its 84 supports.
_MOST_SHARED_ROWS = 100_000


@dataclass(frozen=True)
class Group:
    """Detections by rising score."""

    score: np.ndarray
    outcome: np.ndarray
    size: np.ndarray

    def by_size(self, bins: int) -> Iterator[tuple[float, np.ndarray, "Group"]]:
        """The left edge, rows and detections of each quantile bin that holds any."""
        edges = np.r_[0, np.quantile(self.size, np.arange(1, bins) / bins, method="higher")].astype(
            np.float32
        )
        member = np.searchsorted(edges[1:], self.size, side="right")
        for index in np.unique(member):
            rows = np.flatnonzero(member == index)
            yield float(edges[index]), rows, Group(self.score[rows], self.outcome[rows], self.size[rows])

    def supports(self, bins: int) -> tuple[np.ndarray, np.ndarray]:
        x, y = _Folds(self, np.ones((1, len(self.score)), bool)).supports(bins)
        return x[0], y[0]

    def surface(self, size_bins: int, score_bins: int) -> Surface:
        found = [
            (edge, through_supports(*part.supports(score_bins))) for edge, _, part in self.by_size(size_bins)
        ]
        return Surface(tuple(edge for edge, _ in found), tuple(curve for _, curve in found))


class _Folds:
    """Running sums over several subsets of a group, from which any binning's supports follow at once."""

    def __init__(self, group: Group, member: np.ndarray) -> None:
        self.score, self.rows = group.score, np.arange(len(member))[:, None]
        self.sums = np.zeros((3, len(member), member.shape[1] + 1))
        np.cumsum([member, member * group.score, member * group.outcome], axis=2, out=self.sums[:, :, 1:])
        self.counts = member.sum(axis=1)[:, None]
        self.kept = np.argsort(~member, axis=1, kind="stable")

    def supports(self, bins: int) -> tuple[np.ndarray, np.ndarray]:
        """x and y as (subsets, bins + 2). An empty bin repeats the support before it."""
        places = np.ceil((self.counts - 1) * np.arange(bins) / bins).astype(int)
        starts = np.searchsorted(self.score, self.score[self.kept[self.rows, places]])
        edges = np.hstack([starts, np.full_like(self.counts, len(self.score))])
        count, score, correct = np.diff(self.sums[:, self.rows, edges], axis=2)
        points = np.zeros((2, len(count), bins + 2))
        points[:, :, 1:-1], points[:, :, -1] = np.array([score, correct]) / np.maximum(count, 1), 1
        source = np.tile(np.arange(bins + 2), (len(count), 1))
        source[:, 1:-1][count == 0] = 0
        x, y = points[:, self.rows, np.maximum.accumulate(source, axis=1)]
        return np.minimum(x, 1), y


def fit_box_size(samples: Samples, criterion: str = "mse") -> Fitted:
    if criterion not in CRITERIA:
        raise EdgecalError(f"The criterion must be one of {', '.join(CRITERIA)}; got {criterion!r}.")
    scores = samples.score

    def group(rows: np.ndarray) -> Group:
        return Group(scores[rows], samples.outcome[rows], samples.size[rows])

    groups = {index: group(rows) for index, rows in classes_with_evidence(samples)}
    chosen = {index: best_bins(own, criterion) for index, own in groups.items()}
    everything = group(np.argsort(scores, kind="stable")[:: max(len(scores) // _MOST_SHARED_ROWS, 1)])
    tables = Tables(
        space="probability",
        blended=False,
        shared=everything.surface(_SHARED_SIZE_BINS, SCORE_BINS[-1]),
        classes={index: own.surface(*chosen[index]) for index, own in groups.items()},
    )
    return Fitted(
        tables, {"criterion": criterion, "bins": {str(index): bins for index, bins in chosen.items()}}
    )


def best_bins(group: Group, criterion: str) -> tuple[int, int]:
    """The B and C with the lowest loss; ties go to the fewest size bins, then the fewest score bins."""
    loss = _estimated_errors(group) if criterion == "mse" else _held_out_losses(group, criterion)
    best = np.unravel_index(loss.argmin(), loss.shape)
    return SIZE_BINS[best[0]], SCORE_BINS[best[1]]


def _estimated_errors(group: Group) -> np.ndarray:
    """Equations 14 and 15, over SIZE_BINS by SCORE_BINS."""
    blind = np.array([np.interp(group.score, *group.supports(bins)) for bins in SCORE_BINS])
    shift, variance = np.zeros((2, len(SIZE_BINS), len(SCORE_BINS)))
    for index, size_bins in enumerate(SIZE_BINS):
        calibrated = np.empty_like(blind)
        for _, rows, part in group.by_size(size_bins):
            whole = _Folds(part, np.ones((1, len(rows)), bool))
            for place, (x, y) in enumerate(map(whole.supports, SCORE_BINS)):
                calibrated[place, rows] = np.interp(part.score, x[0], y[0])
            variance[index] += summed_variances(part) / len(group.score)
        shift[index] = np.abs(calibrated - blind).mean(axis=1)
    # The size bias that is left is how far a binning falls short of the boldest.
    return (shift.max(axis=0) - shift) ** 2 + variance


def _held_out_losses(group: Group, criterion: str) -> np.ndarray:
    """Over SIZE_BINS by SCORE_BINS. As in the authors' code, no curve scores a detection that it saw."""
    losses = []
    for size_bins in SIZE_BINS:
        calibrated = np.empty((len(SCORE_BINS), len(group.score)))
        for _, rows, part in group.by_size(size_bins):
            calibrated[:, rows] = held_out_scores(part)
        losses.append([_loss(scores, group.outcome, criterion) for scores in calibrated])
    return np.array(losses)


def held_out_scores(group: Group) -> np.ndarray:
    """For each of SCORE_BINS: every detection's score by the curve of the fold that leaves it out."""
    count, folds = len(group.score), min(_FOLDS, len(group.score))
    if folds < 2:
        return np.tile(group.score, (len(SCORE_BINS), 1))
    member = fold_members(count, folds)
    parts, apart = _Folds(group, member), _FOLD_SPACING * np.arange(folds)[:, None]
    at = group.score + _FOLD_SPACING * member.argmin(axis=0)
    return np.array(
        [np.interp(at, (x + apart).ravel(), y.ravel()) for x, y in map(parts.supports, SCORE_BINS)]
    )


def summed_variances(group: Group) -> np.ndarray:
    """For each of SCORE_BINS: the variance between the folds' curves, summed over the detections.

    Between two neighbouring knots every curve is a line, so the sum follows from the curves at the
    knots and the moments of the scores between them, however many detections there are.
    """
    count, folds = len(group.score), min(_FOLDS, len(group.score))
    if folds < 2:
        # One detection could come out either way.
        return np.full(len(SCORE_BINS), 0.25)
    parts = _Folds(group, fold_members(count, folds))
    apart = _FOLD_SPACING * np.arange(folds)[:, None]
    totals = []
    for x, y in map(parts.supports, SCORE_BINS):
        knots = np.unique(x)
        at = group.score if count <= len(knots) else knots
        curves = np.interp(at + apart, (x + apart).ravel(), y.ravel())
        curves -= curves.mean(axis=0)
        if at is group.score:
            totals.append((curves**2).sum() / folds)
            continue
        segment = np.minimum(np.searchsorted(knots, group.score, side="right"), len(knots) - 1) - 1
        along = (group.score - knots[segment]) / np.diff(knots)[segment]
        left, rise = curves[:, :-1], np.diff(curves)
        terms = ((left**2, None), (2 * left * rise, along), (rise**2, along**2))
        totals.append(sum(a.mean(axis=0) @ np.bincount(segment, b, len(knots) - 1) for a, b in terms))
    return np.array(totals)


def fold_members(count: int, folds: int) -> np.ndarray:
    """(folds, count): whether each detection is among a fold's training rows."""
    return np.random.default_rng(123).permutation(count) % folds != np.arange(folds)[:, None]


def _loss(scores: np.ndarray, outcome: np.ndarray, criterion: str) -> float:
    if criterion == "brier":
        return float(((scores - outcome) ** 2).mean())
    if criterion == "log-loss":
        return float(cross_entropy(scores, outcome).mean())
    ranks = np.flatnonzero(outcome[::-1][np.argsort(-scores[::-1], kind="stable")] >= 0.5) + 1
    # Missed objects scale every binning's AP alike, so the correct detections can stand for all.
    return -float(interpolated_ap(np.arange(1, len(ranks) + 1)[None], ranks[None], np.array([len(ranks)]))[0])
