"""Figures for parts of a run: for each class, for each kind of box, and at a threshold."""

from dataclasses import dataclass

import numpy as np

from edgecal.runtime.calibration.calibrator import Basis, Calibrator
from edgecal.sdk.scoring.comparison import Comparison
from edgecal.sdk.scoring.matching import Matcher
from edgecal.sdk.scoring.metrics import SIZE_NAMES, WORKING_SCORE, size_groups
from edgecal.sdk.scoring.thresholds import LEAST_OBJECTS

# How many boxes of its class, above the working score, a box's frame has.
_CROWDING = {"alone of their class": 1, "among 2 to 4": 2, "among 5 or more": 5}
# Among a hundred classes, a lower bar would often name one by chance.
_STANDARD_ERRORS = 3.0


@dataclass(frozen=True)
class Reliability:
    """What some boxes claimed, and how they did. Both are None without a box."""

    boxes: int
    confidence: float | None
    correct: float | None


@dataclass(frozen=True)
class ClassFigures:
    name: str
    objects: int
    """Labelled ones, with the frames of a scene counting as one frame."""
    basis: Basis | None
    """What the calibrator's scores for it rest on."""
    thin: bool
    """Whether it has too few objects here for its figures to mean much."""
    working: dict[str, Reliability]
    """Of its boxes above 0.3, for each scoring."""
    worse: bool
    """Whether its Brier score rose by more than chance explains."""


@dataclass(frozen=True)
class Counts:
    """What a threshold keeps of one class, or of all. A share is None where it would divide by zero."""

    threshold: float | None
    objects: int
    reported: int
    precision: float | None
    recall: float | None


@dataclass(frozen=True)
class OperatingPoint:
    name: str
    description: str
    overall: Counts
    classes: dict[str, Counts]


class Breakdown:
    """Of a comparison's first two scorings: the raw one, and the calibrated one if there is any."""

    def __init__(self, comparison: Comparison) -> None:
        self.matcher, self.iou = comparison.matcher, comparison.correctness.iou
        self.scores = dict(list(comparison.scores.items())[:2])
        self.outcomes = {
            name: self.matcher.outcomes(own, comparison.correctness) for name, own in self.scores.items()
        }

    def between(self, low: float, high: float) -> dict[str, Reliability]:
        """Of the boxes scored from `low` to `high`, for each scoring."""
        return {
            name: self._reliability(name, (own >= low) & (own <= high), np.zeros(len(own), int), 1)[0]
            for name, own in self.scores.items()
        }

    def kinds_of_box(self) -> dict[str, dict[str, Reliability]]:
        """The boxes above 0.3 by size and by crowding, for each scoring."""
        found, titles = self.matcher.run.survivors, [*SIZE_NAMES, *_CROWDING]
        sizes = size_groups(found.xyxy)
        frame_and_class = found.image.astype(np.int64) * self.matcher.classes + found.class_id
        kinds: dict[str, dict[str, Reliability]] = {title: {} for title in titles}
        for name, own in self.scores.items():
            working, crowding = own > WORKING_SCORE, np.zeros(len(own), int)
            _, group, counts = np.unique(frame_and_class[working], return_inverse=True, return_counts=True)
            crowding[working] = np.digitize(counts[group], list(_CROWDING.values())) - 1
            figures = self._reliability(name, working, sizes, len(SIZE_NAMES))
            figures += self._reliability(name, working, crowding, len(_CROWDING))
            for title, figure in zip(titles, figures, strict=True):
                kinds[title][name] = figure
        return kinds

    def classes(self, calibrator: Calibrator | None) -> tuple[ClassFigures, ...]:
        """`calibrator` is in the run's class order. The commonest class comes first."""
        matcher, worse = self.matcher, self._worse_classes()
        working = {
            name: self._reliability(
                name, own > WORKING_SCORE, matcher.run.survivors.class_id, matcher.classes
            )
            for name, own in self.scores.items()
        }
        return tuple(
            ClassFigures(
                name=matcher.run.info.class_names[index],
                objects=int(matcher.distinct_objects[index]),
                basis=None if calibrator is None else calibrator.basis[index],
                thin=bool(matcher.distinct_objects[index] < LEAST_OBJECTS),
                working={name: figures[index] for name, figures in working.items()},
                worse=bool(worse[index]),
            )
            for index in _listed_classes(matcher)
        )

    def operating_point(self, name: str, description: str, thresholds: np.ndarray) -> OperatingPoint:
        """Precision and recall of the last scoring, with one threshold per class."""
        matcher, scores = self.matcher, list(self.scores.values())[-1]
        class_id = matcher.run.survivors.class_id
        iou, counted = matcher.match(scores, self.iou)
        kept = counted & (scores >= thresholds[class_id])
        reported, hits = (
            np.bincount(class_id[x], minlength=matcher.classes) for x in (kept, kept & (iou > 0))
        )

        def counts(rows: int | slice, threshold: float | None) -> Counts:
            right, shown, objects = (int(np.sum(x[rows])) for x in (hits, reported, matcher.objects))
            return Counts(threshold, objects, shown, _ratio(right, shown), _ratio(right, objects))

        classes = {
            matcher.run.info.class_names[index]: counts(index, round(float(thresholds[index]), 5))
            for index in _listed_classes(matcher)
            if matcher.objects[index] or reported[index]
        }
        return OperatingPoint(name, description, counts(slice(None), None), classes)

    def _reliability(self, name: str, rows: np.ndarray, group: np.ndarray, groups: int) -> list[Reliability]:
        outcome, counted = self.outcomes[name]
        rows = rows & counted
        sums = (np.bincount(group[rows], x, groups) for x in (None, self.scores[name][rows], outcome[rows]))
        return [
            Reliability(int(boxes), _ratio(stated, boxes), _ratio(right, boxes))
            for boxes, stated, right in zip(*sums, strict=True)
        ]

    def _worse_classes(self) -> np.ndarray:
        matcher, found = self.matcher, self.matcher.run.survivors
        losses = [
            (self.scores[name] - right) ** 2 * counted for name, (right, counted) in self.outcomes.items()
        ]
        cell = matcher.scenes[found.image].astype(np.int64) * matcher.classes + found.class_id
        cells, cell_of_row = np.unique(cell, return_inverse=True)
        excess, class_id = np.bincount(cell_of_row, losses[-1] - losses[0]), cells % matcher.classes
        total, squares = (np.bincount(class_id, x, matcher.classes) for x in (excess, excess**2))
        standard_error = np.sqrt(np.maximum(squares - total**2 / matcher.scene_count, 0))
        # The floor keeps rounding error from counting as a rise.
        return (total > _STANDARD_ERRORS * standard_error + 1e-6) & (
            matcher.distinct_objects >= LEAST_OBJECTS
        )


def _listed_classes(matcher: Matcher) -> list[int]:
    detected = np.bincount(matcher.run.survivors.class_id, minlength=matcher.classes) > 0
    order = np.argsort(-matcher.distinct_objects, kind="stable")
    return order[(detected | (matcher.objects > 0))[order]].tolist()


def _ratio(part: float, whole: float) -> float | None:
    return float(part / whole) if whole else None
