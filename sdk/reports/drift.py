"""What `evaluate` finds without labels: whether the frames still look like a calibrator's data."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from edgecal.runtime.adaptation.drift import Summary, drift_reference, measure_drift
from edgecal.runtime.adaptation.statistics import run_statistics
from edgecal.runtime.calibration.calibrator import Calibrator, DriftReference
from edgecal.runtime.formats.run import Run
from edgecal.sdk.scoring.scenes import scene_index


@dataclass(frozen=True, kw_only=True)
class DriftCheck:
    """Without labels nothing can be said of accuracy, only of likeness to the calibration data."""

    source: str
    images: int
    scenes: int
    drifted: bool | None
    """None where it cannot be told."""
    reason: str
    distance: float | None
    """Mahalanobis, from the calibration frames' mean, in units of their spread."""
    limit: float | None
    """The distance beyond which the frames count as drifted."""
    notes: tuple[str, ...] = ()

    @property
    def data(self) -> dict[str, Any]:
        """What `--json` prints."""
        return vars(self) | {"notes": list(self.notes)}


def check_drift(run: Run, calibrator: Calibrator, notes: tuple[str, ...]) -> DriftCheck:
    summary = Summary.of(*_scene_statistics(run, scene_index(run)))
    drift = measure_drift(summary, calibrator.reference)
    return DriftCheck(
        source=run.info.source,
        images=len(run.image_names),
        scenes=summary.frames,
        drifted=None if drift.distance is None else drift.alarm,
        reason=drift.reason,
        distance=drift.distance,
        limit=drift.limit,
        notes=notes,
    )


def reference_for(run: Run, scenes: np.ndarray) -> DriftReference | None:
    """None for a results file, which lacks the statistics, and for too few scenes."""
    return None if run.logits is None else drift_reference(*_scene_statistics(run, scenes))


def drift_verdict(result: DriftCheck) -> list[str]:
    review = "answer a few questions on it with 'edgecal review MODEL FOOTAGE -o answers.json'"
    seen = f"{result.source} has no labels, so only drift was checked, on {result.images} frames."
    seen += f" Distinct scenes among them: {result.scenes}."
    if result.drifted is None:
        return [
            seen,
            f"Drift cannot be told: {result.reason}.",
            f"Next: to measure the confidences, {review}.",
        ]
    distance = f"(distance {result.distance:.2f}, limit {result.limit:.2f})"
    if result.drifted:
        return [
            seen,
            f"Drift {distance}: {result.reason}.",
            f"Next: the confidences and any promise may not hold here, so {review}, and calibrate on those.",
        ]
    return [
        seen,
        f"No drift {distance}: {result.reason}.",
        "Next: keep the calibrator. Likeness does not prove its confidences; only labels or answers can.",
    ]


def _scene_statistics(run: Run, scenes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of one frame per scene, since the test for drift takes its frames to be independent."""
    first = np.unique(scenes, return_index=True)[1]
    histograms, traits = run_statistics(run)
    return histograms[first], traits[first]
