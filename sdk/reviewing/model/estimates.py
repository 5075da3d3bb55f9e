"""Figures for all of the footage's boxes, from answers on an unevenly drawn few.

Each answer counts for the boxes that it stands for. Scenes are the independent units.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import betaincinv

_THRESHOLDS = np.linspace(0.99, 0.1, 90).round(2)


@dataclass(frozen=True)
class Estimate:
    """In percent."""

    value: float
    margin: float
    """Half the width of its 95% interval."""


@dataclass(frozen=True)
class Sample:
    """One row per answer."""

    correct: np.ndarray
    weight: np.ndarray
    scene: np.ndarray

    def __len__(self) -> int:
        return len(self.correct)

    def __getitem__(self, rows: np.ndarray) -> "Sample":
        return Sample(self.correct[rows], self.weight[rows], self.scene[rows])

    def mean(self, values: np.ndarray) -> Estimate:
        mean, variance = self._moments(values)
        return Estimate(100 * mean, 196 * float(np.sqrt(variance)))

    def share_right(self) -> Estimate:
        """Its margin reaches the farther end of the interval, so that a few yeses never read as certain."""
        share = self._moments(self.correct)[0]
        lowest, highest = self.least_share(0.975), 1 - self._flipped().least_share(0.975)
        return Estimate(100 * share, 100 * max(share - lowest, highest - share))

    def least_share(self, confidence: float) -> float:
        """Korn and Graubard's bound on the share right: Clopper-Pearson at the effective sample size."""
        share, variance = self._moments(self.correct)
        size = self.weight.sum() ** 2 / (self.weight**2).sum()
        if variance > 0:
            size = min(size, share * (1 - share) / variance)
        return _lower_bound(share, size, confidence)

    def _flipped(self) -> "Sample":
        return Sample(~self.correct, self.weight, self.scene)

    def _moments(self, values: np.ndarray) -> tuple[float, float]:
        mean = float(
            np.clip(np.average(values, weights=self.weight), float(values.min()), float(values.max()))
        )
        by_scene = np.bincount(self.scene, self.weight * (values - mean)) / self.weight.sum()
        scenes = len(np.unique(self.scene))
        return mean, float(by_scene @ by_scene) * scenes / max(scenes - 1, 1)


def precise_threshold(
    sample: Sample, scores: np.ndarray, goal: float, confidence: float
) -> tuple[float | None, float]:
    """The lowest threshold whose precision the answers vouch for, or None; and the bound at the first try.

    `scores` must be held out. Thresholds are tried in a fixed order, and the first failure ends the search,
    so trying many costs no confidence. The first is the one that the scores expect to pass most easily.
    """
    kept = [rows for threshold in _THRESHOLDS if (rows := scores >= threshold).any()]
    thresholds = _THRESHOLDS[len(_THRESHOLDS) - len(kept) :]
    if not kept:
        return None, 0.0

    def expected_bound(rows: np.ndarray) -> float:
        weight = sample.weight[rows]
        share = float(np.average(scores[rows], weights=weight))
        return _lower_bound(share, weight.sum() ** 2 / (weight**2).sum(), confidence)

    first = int(np.argmax([expected_bound(rows) for rows in kept]))
    chosen = None
    for threshold, rows in zip(thresholds[first:], kept[first:], strict=True):
        if sample[rows].least_share(confidence) < goal:
            break
        chosen = float(threshold)
    return chosen, sample[kept[first]].least_share(confidence)


def _lower_bound(share: float, size: float, confidence: float) -> float:
    return (
        float(betaincinv(share * size, (1 - share) * size + 1, 1 - confidence)) if share * size > 0 else 0.0
    )
