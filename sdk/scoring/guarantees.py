"""Thresholds that promise a precision or a recall, for all classes together or for named ones.

The search is learn-then-test: thresholds are tried in an order that the outcomes did not choose,
and it stops at the first that cannot be vouched for, so trying many costs no confidence.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from scipy.special import betaincinv, ndtri, stdtrit

from edgecal.runtime.calibration.promises import Figure, Promise, Thresholds
from edgecal.runtime.calibration.table_inputs import OTHER_CLASSES, split_threshold
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.identity import class_mask
from edgecal.sdk.scoring.matching import Matcher
from edgecal.sdk.scoring.thresholds import Sweep

Goal = float | Mapping[str, float]
"""A share for all classes pooled, or one for each named class."""
# How many times the present evidence a refusal considers.
_GROWTH = np.geomspace(1.25, 100, 40)


@dataclass(frozen=True)
class Evidence:
    """A share of boxes that come in scenes, as if from `trials` independent boxes. One entry per column."""

    share: np.ndarray
    trials: np.ndarray

    @classmethod
    def of(cls, hits: np.ndarray, totals: np.ndarray, confidence: float) -> "Evidence":
        """Korn and Graubard's effective sample size, from counts with one row per scene.

        A few scenes may not show that boxes fail together. So the spread between scenes is measured
        with one more scene added, of the size that a typical box lies in, where every box fails.
        """
        count, scenes = totals.sum(axis=0, dtype=float), np.count_nonzero(totals, axis=0)
        right = hits.sum(axis=0, dtype=float)
        with np.errstate(invalid="ignore", divide="ignore"):
            added = (totals**2).sum(axis=0, dtype=float) / count
            share = right / (count + added)
            spread = ((hits - share * totals) ** 2).sum(axis=0) + (share * added) ** 2
            design_effect = np.maximum(spread / ((count + added) * share * (1 - share)), 1)
            few_scenes = (ndtri(confidence) / stdtrit(scenes - 1, confidence)) ** 2
            trials = count / design_effect * np.where(scenes > 1, np.fmin(few_scenes, 1), 0)
            return cls(np.nan_to_num(right / count), np.nan_to_num(trials))

    def lower_bound(self, confidence: float, growth: float | np.ndarray = 1.0) -> np.ndarray:
        """Clopper and Pearson's, with `growth` times the evidence."""
        right, wrong = growth * self.trials * self.share, growth * self.trials * (1 - self.share)
        return np.where(right > 0, betaincinv(np.maximum(right, 1e-9), wrong + 1, 1 - confidence), 0)


def lower_bound(hits: np.ndarray, totals: np.ndarray, confidence: float) -> np.ndarray:
    """A share that the true one exceeds with probability `confidence`, from counts with a row per scene."""
    return Evidence.of(hits, totals, confidence).lower_bound(confidence)


def promised_thresholds(
    matcher: Matcher,
    scores: np.ndarray,
    iou: float,
    figure: Figure,
    goal: Goal,
    confidence: float,
    otherwise: Thresholds,
) -> Thresholds:
    """`scores` must be held out. A class that `goal` does not name keeps its threshold from `otherwise`."""
    names, values = matcher.run.info.class_names, np.array(otherwise.values)
    promises, refusals = [], []
    for class_id, share in goals_by_class(goal, matcher).items():
        sweep = Sweep.of(matcher, scores, iou, class_id)
        threshold = safe_threshold(sweep, figure, share, confidence)
        if threshold is None:
            subject = "all classes pooled" if class_id is None else repr(names[class_id])
            refusals.append(_refusal(sweep, figure, share, confidence, subject, matcher.images))
            continue
        values[slice(None) if class_id is None else class_id] = threshold
        covered = _labelled_classes(matcher, figure) if class_id is None else (names[class_id],)
        promises.append(
            Promise(
                figure=figure, goal=share, confidence=confidence, classes=covered, scenes=matcher.scene_count
            )
        )
    if refusals:
        raise EdgecalError("\n".join(refusals))
    return Thresholds.promising(values.tolist(), promises)


def parse_goal(figure: Figure, goal: Goal | str) -> Goal:
    """From a number, a mapping, or text such as "0.8" or "person=0.8,car=0.6"."""

    def share(value: object) -> float:
        with suppress(TypeError, ValueError):
            if 0 < (number := float(str(value))) < 1:
                return number
        raise EdgecalError(
            f"Expected --want-{figure} to be a share between 0 and 1, for all classes (0.8) "
            f"or for some (person=0.8,car=0.6); got {goal!r}."
        )

    parsed = split_threshold(goal)
    if not isinstance(parsed, Mapping) or not parsed:
        return share(parsed)
    if OTHER_CLASSES in parsed:
        raise EdgecalError(
            f"--want-{figure} takes one share for all classes pooled, or a share for each named class, "
            f"but not both; got {goal!r}."
        )
    return {name: share(value) for name, value in parsed.items()}


def goals_by_class(goal: Goal, matcher: Matcher) -> dict[int | None, float]:
    """By class index, or under None for all classes pooled. A class without labels is refused."""
    if not isinstance(goal, Mapping):
        return {None: goal}
    found: dict[int | None, float] = {}
    for name, share in goal.items():
        class_id = int(class_mask(matcher.run.info.class_names, [name]).argmax())
        if not matcher.objects[class_id]:
            raise EdgecalError(
                f"The labels have no {name!r}, so nothing can be promised for it. Label images that show one."
            )
        found[class_id] = share
    return found


def safe_threshold(sweep: Sweep, figure: Figure, goal: float, confidence: float) -> float | None:
    """The lowest threshold that promises the precision, or the highest that promises the recall."""
    order = _search_order(sweep, figure, confidence)
    passed = _evidence(sweep, figure, confidence).lower_bound(confidence)[order] >= goal
    vouched_for = order[np.logical_and.accumulate(passed)]
    return float(sweep.thresholds[vouched_for[-1]]) if len(vouched_for) else None


def _evidence(sweep: Sweep, figure: Figure, confidence: float) -> Evidence:
    totals = sweep.reported if figure == "precision" else np.broadcast_to(sweep.objects, sweep.hits.shape)
    return Evidence.of(sweep.hits, totals, confidence)


def _search_order(sweep: Sweep, figure: Figure, confidence: float) -> np.ndarray:
    places = np.arange(len(sweep.thresholds))
    if figure == "recall":
        return places[::-1]
    # At the top, too few boxes pass to prove anything. So begin where the scores promise the best bound.
    return places[lower_bound(sweep.expected_hits, sweep.reported, confidence).argmax() :]


def _labelled_classes(matcher: Matcher, figure: Figure) -> tuple[str, ...]:
    counted = matcher.objects > 0
    if figure == "precision":
        counted[matcher.run.survivors.class_id[matcher.judged]] = True
    return tuple(matcher.run.info.class_names[index] for index in np.flatnonzero(counted))


def _refusal(sweep: Sweep, figure: Figure, goal: float, confidence: float, subject: str, images: int) -> str:
    evidence, first = _evidence(sweep, figure, confidence), _search_order(sweep, figure, confidence)[0]
    supported = np.floor(100 * evidence.lower_bound(confidence)[first]) / 100
    opening = (
        f"The {images} images cannot support a {figure} of {goal:g} for {subject} "
        f"with {confidence * 100:g}% confidence; they support {supported:.2f}."
    )
    # A run of luck does not go on, so the forecast adds half a failure.
    cautious = Evidence(evidence.share * evidence.trials / (evidence.trials + 0.5), evidence.trials)
    enough = (cautious.lower_bound(confidence, _GROWTH[:, None]) >= goal).any(axis=1)
    if enough.any():
        more = float(f"{images * (_GROWTH[enough][0] - 1):.2g}")
        return f"{opening} Ask for less, or label about {np.ceil(more):.0f} more images of new scenes."
    best = float(evidence.share[first])
    if best > goal:
        least = _more_for_flawless(evidence, first, goal, confidence, images)
        return (
            f"{opening} The {figure} measured is {best:.2f}, but from few boxes. "
            f"Ask for less, or label at least {least} more images of new scenes."
        )
    return (
        f"{opening} The detector's {figure} there is only {best:.2f}, "
        "so more images are unlikely to help. Ask for less."
    )


def _more_for_flawless(evidence: Evidence, place: int, goal: float, confidence: float, images: int) -> int:
    """The further images that the promise would take even if no box ever failed."""
    trials = np.log(1 - confidence) / np.log(goal)
    growth = max(trials / max(evidence.trials[place], 1), 2)
    return int(float(f"{images * (growth - 1):.2g}"))
