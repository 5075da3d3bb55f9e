"""Trying a regressor on domains that it has not seen."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from edgecal.runtime.adaptation.regressor import Adaptation, RegressorInfo
from edgecal.runtime.common.reports import with_progress
from edgecal.runtime.errors import EdgecalError
from edgecal.sdk.regressor.learning import Learnt, Recipe
from edgecal.sdk.regressor.sets import NO_RESIDUAL, Errors, ImageSet

# The ways of handling an unseen image set.
LEFT_ALONE, CONSTANT, UNGUARDED, GUARDED, ORACLE = (
    "left alone",
    "constant",
    "regressor",
    "with guards",
    "oracle",
)
# In points of working ECE.
HARM, _LEAST_GAIN = 0.5, 0.05
_MOST_HARMED = 0.05
_LEAST_TRAINING_SETS = 3

# The sets to train on, and those to try the result on.
Split = tuple[list[ImageSet], list[ImageSet]]


@dataclass(frozen=True)
class Trial:
    """One unseen image set, under each way of handling it."""

    domain: str
    misses: dict[str, np.ndarray]
    errors: dict[str, Errors]
    decision: Adaptation


@dataclass(frozen=True)
class Validation:
    """Means over unseen domains, each of which counts once however many image sets it gave."""

    held_out: str
    """What the regressor had not seen, in words."""
    domains: int
    mae: dict[str, list[float]]
    """By way of handling: the mean absolute error of each of the two predicted values."""
    working_ece: dict[str, float]
    """By way of handling, in percent."""
    ece: dict[str, float]
    abstained: float
    """The share of image sets that the guards left alone."""
    harmed: float
    """The share of domains whose working ECE rose by over HARM."""
    validated: bool
    """Whether the regressor did well enough to be allowed to act."""

    @classmethod
    def of(cls, trials: Sequence[Trial], held_out: str) -> "Validation":
        names, domain = np.unique([trial.domain for trial in trials], return_inverse=True)

        def by_domain(values: ArrayLike) -> np.ndarray:
            return np.array([np.asarray(values)[domain == index].mean(axis=0) for index in range(len(names))])

        ways = list(trials[0].errors)
        working = {way: by_domain([trial.errors[way].working_ece for trial in trials]) for way in ways}
        overall = {way: by_domain([trial.errors[way].ece for trial in trials]) for way in ways}
        misses = {way: by_domain([trial.misses[way] for trial in trials]) for way in trials[0].misses}
        change = working[GUARDED] - working[LEFT_ALONE]
        harmed = float((change > HARM).mean())
        return cls(
            held_out=held_out,
            domains=len(names),
            mae={way: values.mean(axis=0).tolist() for way, values in misses.items()},
            working_ece={way: float(values.mean()) for way, values in working.items()},
            ece={way: float(values.mean()) for way, values in overall.items()},
            abstained=float(by_domain([not trial.decision.active for trial in trials]).mean()),
            harmed=harmed,
            validated=bool(change.mean() < -_LEAST_GAIN and harmed <= _MOST_HARMED),
        )

    def __str__(self) -> str:
        return (
            f"on {self.held_out}, working ECE went from {self.working_ece[LEFT_ALONE]:.2f} to "
            f"{self.working_ece[GUARDED]:.2f}, and rose by over {HARM} in {self.harmed:.0%} of "
            f"{self.domains} domains"
        )


def validate(sets: Sequence[ImageSet], recipe: Recipe) -> Validation:
    held_out, splits = _splits(sets)
    trials: list[Trial] = []
    for known, unseen in with_progress(splits, "Validating", len(splits)):
        if len(known) >= _LEAST_TRAINING_SETS and unseen:
            learnt = Learnt(known, recipe, whole_grid=False)
            trials += try_on(learnt, learnt.info, unseen, recipe.correct)
    if not trials:
        raise EdgecalError(
            "Validation needs runs from several data sets, or corrupted runs of at least 80 images with "
            "--subsets above 1. 'edgecal regressor domains' makes those."
        )
    return Validation.of(trials, held_out)


def try_on(learnt: Learnt, info: RegressorInfo, sets: Sequence[ImageSet], correct: str) -> Iterator[Trial]:
    predictions = learnt.predict(np.array([one.features for one in sets]))
    for one, prediction in zip(sets, predictions, strict=True):
        unchanged = np.array(NO_RESIDUAL) if info.tables else np.full_like(one.best, one.temperature)
        guesses = {LEFT_ALONE: unchanged, CONSTANT: learnt.constant, UNGUARDED: prediction, ORACLE: one.best}
        decision = info.decide(one.summary, one.drift, prediction, correct)
        adaptations = {way: info.unguarded(guess, correct) for way, guess in guesses.items()}
        adaptations |= {LEFT_ALONE: Adaptation(active=False, reason=""), GUARDED: decision}
        yield Trial(
            one.domain,
            {way: np.abs(guess - one.best) for way, guess in guesses.items()},
            {way: one.errors(adaptation) for way, adaptation in adaptations.items()},
            decision,
        )


def _splits(sets: Sequence[ImageSet]) -> tuple[str, list[Split]]:
    """Each source in turn. With only one, each family of corruptions together with half of the images."""
    sources, splits = sorted({one.source for one in sets}), list[Split]()
    if len(sources) > 1:
        for source in sources:
            known = [one for one in sets if one.source != source]
            splits.append((known, [one for one in sets if one.source == source]))
        return "unseen sources", splits
    for family in sorted({one.family for one in sets}):
        for half, other_half in ((0, 1), (1, 0)):
            known = [one for one in sets if one.family != family and one.half == other_half]
            splits.append((known, [one for one in sets if one.family == family and one.half == half]))
    return "unseen corruptions of unseen images, all from one source", splits
