"""Noticing that the frames no longer look like the calibration data."""

from dataclasses import dataclass

import numpy as np

from edgecal.runtime.adaptation.statistics import BINS, THUMBNAIL_LENGTH, TRAITS, logit_histogram
from edgecal.runtime.calibration.calibrator import DriftReference

WINDOW = 200
LEAST_FRAMES = 50
# Thumbnails that correlate more than this show the same scene.
_SAME_SCENE = 0.97
# Chi-squared with 12 degrees of freedom passes this once in 10,000 tests.
_BY_CHANCE = 39.1
# However many frames there are, a smaller distance is too small to matter.
_LEAST_DISTANCE = 0.75


@dataclass(frozen=True)
class Summary:
    """Label-free statistics of a set of frames."""

    frames: int
    histogram: np.ndarray
    """Counts of candidate logits, between `statistics.LOGIT_EDGES`."""
    traits: np.ndarray
    """The mean of each of `statistics.TRAITS`."""

    @classmethod
    def of(cls, histograms: np.ndarray, traits: np.ndarray) -> "Summary":
        return cls(len(traits), histograms.sum(axis=0), traits.sum(axis=0) / max(len(traits), 1))

    @classmethod
    def of_reference(cls, reference: DriftReference) -> "Summary":
        return cls(reference.frames, np.array(reference.histogram), np.array(reference.mean))


@dataclass(frozen=True)
class Drift:
    """Whether recent frames still look like those that the calibrator was fitted on."""

    alarm: bool
    reason: str
    frames: int
    """Distinct frames in the window."""
    distance: float | None = None
    """Mahalanobis, from the calibration frames' mean, in units of their spread."""
    limit: float | None = None
    """The distance past which the alarm is raised."""
    source: str | None = None
    """The source that this is about, where frames were given with a source's name."""


class Window:
    """The last WINDOW distinct frames, in fixed memory. A scene that is already in it is not added again."""

    def __init__(self) -> None:
        self.added = 0
        self._histograms = np.zeros((WINDOW, BINS), np.uint16)
        self._traits = np.zeros((WINDOW, len(TRAITS)))
        self._thumbnails = np.zeros((WINDOW, THUMBNAIL_LENGTH), np.float32)

    def is_new(self, thumbnail: np.ndarray) -> bool:
        return bool(self._thumbnails.dot(thumbnail).max() < _SAME_SCENE)

    def add(self, logits: np.ndarray, traits: np.ndarray, thumbnail: np.ndarray) -> None:
        slot = self.added % WINDOW
        self._histograms[slot], self._traits[slot], self._thumbnails[slot] = (
            logit_histogram(logits),
            traits,
            thumbnail,
        )
        self.added += 1

    def summary(self) -> Summary:
        return Summary.of(self._histograms[: self.added], self._traits[: self.added])


def drift_reference(histograms: np.ndarray, traits: np.ndarray) -> DriftReference | None:
    """From each calibration frame's statistics; None if they are too few to tell their spread."""
    if len(traits) < 2 * len(TRAITS):
        return None
    # The floor keeps a trait that never varied in calibration from raising alarms over nothing.
    covariance = np.cov(traits.T) + 1e-4 * np.eye(len(TRAITS))
    mean, histogram = tuple(traits.mean(axis=0).tolist()), tuple(histograms.sum(axis=0).tolist())
    return DriftReference(TRAITS, len(traits), mean, tuple(map(tuple, covariance.tolist())), histogram)


def measure_drift(summary: Summary, reference: DriftReference | None) -> Drift:
    if reference is None or reference.traits != TRAITS:
        reason = (
            "the calibrator does not describe its images; "
            f"that takes a fit on a run of at least {2 * len(TRAITS)} from 'edgecal collect'"
        )
        return Drift(False, reason, summary.frames)
    if summary.frames < LEAST_FRAMES:
        return Drift(False, f"too few distinct frames: {summary.frames} of {LEAST_FRAMES}", summary.frames)
    shift, covariance = summary.traits - reference.mean, np.array(reference.covariance)
    distance = float(np.sqrt(shift @ np.linalg.solve(covariance, shift)))
    # Hotelling's correction, roughly: a covariance from few frames makes every distance look larger.
    inflation = (reference.frames / (reference.frames - len(TRAITS) - 2)) ** 2
    limit = max(
        float(np.sqrt(_BY_CHANCE * inflation * (1 / summary.frames + 1 / reference.frames))), _LEAST_DISTANCE
    )
    if distance <= limit:
        return Drift(False, "the frames look like the calibration data", summary.frames, distance, limit)
    scaled = shift / np.sqrt(np.diag(covariance))
    changes = ", ".join(f"{TRAITS[i]} {scaled[i]:+.1f}" for i in np.argsort(-np.abs(scaled))[:3])
    reason = (
        f"the frames have drifted from the calibration data (in standard deviations: {changes}); "
        "'edgecal review' calibrates on such frames without labels"
    )
    return Drift(True, reason, summary.frames, distance, limit)
