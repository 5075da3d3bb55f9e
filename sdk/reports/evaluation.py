"""What `fit` and `evaluate` find on labelled images, as one typed result."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from edgecal.runtime.calibration.calibrator import Calibrator
from edgecal.sdk.methods import RAW
from edgecal.sdk.scoring.breakdown import Breakdown, ClassFigures, OperatingPoint, Reliability
from edgecal.sdk.scoring.comparison import Comparison, Estimate
from edgecal.sdk.scoring.metrics import TITLES

ABOUT_EIGHT_TENTHS = (0.7, 0.9)
# The figures that a verdict speaks of, each with the sign of a change for the worse.
_WORSE_WHEN = {"working_ece": 1, "brier": 1, "ap50": -1, "map": -1}


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """Figures are in percent, by scoring ("raw", then "calibrated" or each method) and then by metric."""

    images: int
    scenes: int
    """How many distinct scenes the images show. Near-duplicate frames count once."""
    correct: str
    """What counts as correct: an IoU threshold, "0.5:0.95" or "iou"."""
    figures: dict[str, dict[str, Estimate]]
    changes: dict[str, dict[str, Estimate]]
    """Each scoring's paired difference from the raw one."""
    about_eight_tenths: dict[str, Reliability]
    """Of the boxes scored from 0.7 to 0.9."""
    kinds_of_box: dict[str, dict[str, Reliability]]
    """Of the boxes above 0.3, by their size and by how crowded their class is in the frame."""
    classes: tuple[ClassFigures, ...]
    operating_points: tuple[OperatingPoint, ...]
    threshold_given: bool = False
    """Whether the caller chose the operating point."""
    cross_validated: bool = False
    """Whether the scores are from fits on other folds of these images."""
    fitted_images: int | None = 0
    """How many of the images the calibrator was fitted on. None if it is too old to tell."""
    cautions: tuple[str, ...] = ()
    """Why the figures should not be taken at face value."""
    notes: tuple[str, ...] = ()
    calibrator: Calibrator | None = field(default=None, repr=False)
    """The one judged, in the run's class order."""
    comparison: Comparison = field(repr=False, compare=False)
    """The detections and scores behind the figures."""

    @classmethod
    def of(
        cls,
        comparison: Comparison,
        calibrator: Calibrator | None,
        thresholds: Mapping[str, tuple[str, np.ndarray]],
    ) -> "Evaluation":
        """`thresholds` names the operating points, each with a description and one value per class."""
        parts = Breakdown(comparison)

        def figures(name: str, against: str | None = None) -> dict[str, Estimate]:
            return {metric: comparison.figure(name, metric, against) for metric in TITLES}

        return cls(
            images=comparison.matcher.images,
            scenes=comparison.matcher.scene_count,
            correct=comparison.correctness.name,
            figures={name: figures(name) for name in comparison.scores},
            changes={name: figures(name, RAW) for name in comparison.scores if name != RAW},
            about_eight_tenths=parts.between(*ABOUT_EIGHT_TENTHS),
            kinds_of_box=parts.kinds_of_box(),
            classes=parts.classes(calibrator),
            operating_points=tuple(parts.operating_point(name, *own) for name, own in thresholds.items()),
            calibrator=calibrator,
            comparison=comparison,
        )

    @property
    def after(self) -> str | None:
        """The scoring that is set against the raw one: the calibrator's, or the default method's."""
        return next(iter(self.changes), None)

    @property
    def worse(self) -> tuple[str, ...]:
        """The main metrics whose whole 95% interval shows a change for the worse."""
        changes = self.changes[self.after] if self.after else {}
        return tuple(
            metric
            for metric, sign in _WORSE_WHEN.items()
            if metric in changes and sign * changes[metric].value > changes[metric].margin + 1e-6
        )

    @property
    def thin_classes(self) -> tuple[str, ...]:
        """The labelled classes with too few objects for their figures to mean much."""
        return tuple(own.name for own in self.classes if own.thin and own.objects)

    @property
    def data(self) -> dict[str, Any]:
        """What `--json` prints."""
        data = {
            "images": self.images,
            "scenes": self.scenes,
            "correct": self.correct,
            "figures": {name: _plain(own) for name, own in self.figures.items()},
            "changes": {name: _plain(own) for name, own in self.changes.items()},
            "about_eight_tenths": {name: asdict(own) for name, own in self.about_eight_tenths.items()},
            "worse": list(self.worse),
            "kinds_of_box": {
                kind: {name: asdict(own) for name, own in scorings.items()}
                for kind, scorings in self.kinds_of_box.items()
            },
            "classes": [asdict(own) for own in self.classes],
            "operating_points": [asdict(point) for point in self.operating_points],
            "fitted_images": self.fitted_images,
            "notes": [*self.cautions, *self.notes],
        }
        if self.calibrator is not None:
            data |= {"method": self.calibrator.method, "temperature": self.calibrator.tables.temperature}
        return data


def stored_thresholds(calibrator: Calibrator) -> dict[str, tuple[str, np.ndarray]]:
    """The operating points that a report shows: any with a promise, and the best F1."""
    shown = [name for name, stored in calibrator.thresholds.items() if stored.guaranteed or name == "f1"]
    shown.sort(key=lambda name: name == "f1")
    return {
        name: (calibrator.thresholds[name].description, np.array(calibrator.thresholds[name].values))
        for name in shown
    }


def _plain(figures: Mapping[str, Estimate]) -> dict[str, dict[str, float | None] | None]:
    return {
        metric: None if np.isnan(value) else {"value": value, "margin": None if np.isnan(margin) else margin}
        for metric, (value, margin) in figures.items()
    }
