"""Training on image sets, and trying the result on domains that it has not seen."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.pipeline import Pipeline

from edgecal.runtime.adaptation.drift import Summary
from edgecal.runtime.adaptation.regressor import (
    FEATURES,
    QUANTILES,
    Adaptation,
    RegressorInfo,
    summary_features,
)
from edgecal.runtime.adaptation.statistics import TRAITS
from edgecal.runtime.common.reports import with_progress
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.identity import Identity
from edgecal.sdk.regressor.domains import CLEAN
from edgecal.sdk.regressor.models import MODELS, fit_model, forward_selection
from edgecal.sdk.regressor.sets import BOTH_HALVES, ImageSet

PAPER_FEATURES = {
    "moments": ("mean", "std", "cv", "skewness", "kurtosis", "iqr", "q0.5"),
    "quantiles": ("kurtosis", "skewness", *QUANTILES),
    "best3": ("q0.125", "q0.625", "q0.75"),
}
FEATURE_SETS = PAPER_FEATURES | {"rich": TRAITS, "select": FEATURES}
# In points of working ECE.
HARM, _LEAST_GAIN = 0.5, 0.05
_MOST_HARMED = 0.05
_ALONE = Adaptation(False, "")


@dataclass(frozen=True)
class Recipe:
    features: str
    model: str
    identity: Identity
    tables: str | None
    """The digest of the tables under a residual; None to predict the temperature."""
    correct: str = "0.5"
    home: Summary | None = None
    """The calibration frames, on which a residual must change nothing."""

    def __post_init__(self) -> None:
        if self.features not in FEATURE_SETS or self.model not in MODELS:
            raise EdgecalError(
                f"Expected features among {', '.join(FEATURE_SETS)} and a model among {', '.join(MODELS)}."
            )


class Learnt:
    """A regressor before validation: `info` lets it act, subject to the other guards."""

    def __init__(self, sets: Sequence[ImageSet], recipe: Recipe) -> None:
        x, best = np.array([one.features for one in sets]), np.array([one.best for one in sets])
        self.constant, is_papers = best.mean(axis=0), recipe.features in PAPER_FEATURES
        # Ours searches by whole domains, so that near copies of an example cannot vouch for it.
        groups = None if is_papers else np.array([_kind(one) for one in sets])
        self.shift = np.array([1.0, 0.0]) if recipe.tables else np.zeros(2) if is_papers else self.constant
        targets = list((best - self.shift).T)
        self.columns = [FEATURES.index(name) for name in FEATURE_SETS[recipe.features]]
        if recipe.features == "select":
            self.columns = forward_selection(x, targets, groups)
        x = x[:, self.columns]
        self.pipelines: list[Pipeline] = [fit_model(recipe.model, x, y, groups) for y in targets]
        if recipe.tables and recipe.home:
            on_reference = self.predict(np.array([list(summary_features(recipe.home).values())]))[0]
            self.shift = self.shift + np.array([1, 0]) - on_reference
        self.info = RegressorInfo(
            predicts="residual" if recipe.tables else "temperature",
            model=recipe.model,
            features=tuple(FEATURES[column] for column in self.columns),
            lowest=tuple(x.min(axis=0).tolist()),
            highest=tuple(x.max(axis=0).tolist()),
            identity=recipe.identity,
            tables=recipe.tables,
            validated=True,
            validation="",
        )

    def predict(self, features: np.ndarray) -> np.ndarray:
        return (
            np.column_stack([pipeline.predict(features[:, self.columns]) for pipeline in self.pipelines])
            + self.shift
        )


@dataclass(frozen=True)
class Trial:
    """One unseen image set under each way of handling it."""

    domain: str
    misses: dict[str, np.ndarray]
    errors: dict[str, tuple[float, float]]
    decision: Adaptation


def try_on(learnt: Learnt, info: RegressorInfo, sets: Sequence[ImageSet], correct: str) -> Iterator[Trial]:
    for one, prediction in zip(sets, learnt.predict(np.array([one.features for one in sets])), strict=True):
        alone = np.array([1.0, 0.0]) if info.tables else np.full(2, one.temperature)
        guesses = {
            "left alone": alone,
            "constant": learnt.constant,
            "regressor": prediction,
            "oracle": one.best,
        }
        decision = info.decide(one.summary, one.drift, prediction, correct)
        errors = {name: one.errors(info.unguarded(guess, correct)) for name, guess in guesses.items()}
        errors |= {"left alone": one.errors(_ALONE), "with guards": one.errors(decision)}
        yield Trial(
            one.domain, {name: np.abs(guess - one.best) for name, guess in guesses.items()}, errors, decision
        )


def validate(sets: Sequence[ImageSet], recipe: Recipe) -> tuple[str, list[Trial]]:
    """What was held out, and the trials on it."""
    sources, families = {one.source for one in sets}, {one.family for one in sets}
    if len(sources) > 1:
        how = "unseen sources"
        splits = [
            ([x for x in sets if x.source != s], [x for x in sets if x.source == s]) for s in sorted(sources)
        ]
    else:
        how = "unseen corruptions of unseen images, all from one source"
        splits = [
            (
                [x for x in sets if x.family != f and x.half == 1 - h],
                [x for x in sets if x.family == f and x.half == h],
            )
            for f in sorted(families)
            for h in (0, 1)
        ]
    trials: list[Trial] = []
    for known, unseen in with_progress(splits, "Validating", len(splits)):
        if len(known) >= 3 and unseen:
            learnt = Learnt(known, recipe)
            trials += try_on(learnt, learnt.info, unseen, recipe.correct)
    if not trials:
        raise EdgecalError(
            "Validation needs runs from several sources, "
            "or corrupted runs of at least 80 images with --subsets "
            "above 1. 'edgecal regressor domains' makes those."
        )
    return how, trials


def summarise(trials: Sequence[Trial]) -> dict[str, Any]:
    """Means over the domains, each of which counts once however many sets it gave."""
    domains = np.unique([trial.domain for trial in trials], return_inverse=True)[1]

    def by_domain(values: Sequence[Any]) -> np.ndarray:
        return np.array(
            [np.mean(np.array(values, float)[domains == d], axis=0) for d in range(domains.max() + 1)]
        )

    errors = {name: by_domain([trial.errors[name] for trial in trials]) for name in trials[0].errors}
    change = (errors["with guards"] - errors["left alone"])[:, 0]
    figures = {
        "domains": len(change),
        "mae": {
            name: by_domain([t.misses[name] for t in trials]).mean(axis=0).tolist()
            for name in trials[0].misses
        },
        "working_ece": {name: float(x[:, 0].mean()) for name, x in errors.items()},
        "ece": {name: float(x[:, 1].mean()) for name, x in errors.items()},
        "abstained": float(by_domain([not trial.decision.active for trial in trials]).mean()),
        "harmed": float((change > HARM).mean()),
    }
    return figures | {
        "validated": bool(change.mean() < -_LEAST_GAIN and (change > HARM).mean() <= _MOST_HARMED)
    }


def whole_runs(sets: Sequence[ImageSet]) -> list[ImageSet]:
    return [one for one in sets if one.half == BOTH_HALVES]


def _kind(one: ImageSet) -> str:
    return one.source if one.family == CLEAN else one.family
