"""Training a regressor on image sets."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from edgecal.runtime.adaptation.drift import Summary
from edgecal.runtime.adaptation.regressor import (
    FEATURES,
    QUANTILES,
    RegressorInfo,
    summary_features,
    tables_digest,
    takes_temperature,
)
from edgecal.runtime.adaptation.statistics import TRAITS
from edgecal.runtime.calibration.calibrator import Calibrator
from edgecal.runtime.common import defaults
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.identity import Identity
from edgecal.sdk.regressor.domains import CLEAN
from edgecal.sdk.regressor.models import fit_model, forward_selection
from edgecal.sdk.regressor.options import FEATURE_SETS, MODELS, PAPER_FEATURE_SETS
from edgecal.sdk.regressor.sets import NO_RESIDUAL, ImageSet

_FEATURES_OF = {
    "moments": ("mean", "std", "cv", "skewness", "kurtosis", "iqr", "q0.5"),
    "quantiles": ("kurtosis", "skewness", *QUANTILES),
    "best3": ("q0.125", "q0.625", "q0.75"),
    "rich": TRAITS,
    "select": FEATURES,
}


@dataclass(frozen=True)
class Recipe:
    """What to learn, and for which detector and calibrator."""

    features: str
    model: str
    identity: Identity
    correct: str = defaults.CORRECT
    tables: str | None = None
    """The digest of the tables under a residual; None to predict the temperature."""
    reference: Summary | None = None
    """The calibration frames, on which a residual must change nothing."""

    def __post_init__(self) -> None:
        if self.features not in FEATURE_SETS:
            raise EdgecalError(
                f"The features must be one of {', '.join(FEATURE_SETS)}; got {self.features!r}."
            )
        if self.model not in MODELS:
            raise EdgecalError(f"The model must be one of {', '.join(MODELS)}; got {self.model!r}.")

    @classmethod
    def of(cls, identity: Identity, calibrator: Calibrator | None, features: str, model: str) -> "Recipe":
        """The temperature where that is all the calibrator does, and otherwise a residual on top of it."""
        if calibrator is None:
            return cls(features, model, identity)
        if takes_temperature(calibrator):
            return cls(features, model, identity, calibrator.correct)
        if calibrator.reference is None:
            raise EdgecalError(
                "This calibrator does not record what its calibration frames were like, which a regressor "
                "needs. Fit it on a run of at least 24 images from 'edgecal collect'."
            )
        digest, reference = tables_digest(calibrator.tables), Summary.of_reference(calibrator.reference)
        return cls(features, model, identity, calibrator.correct, digest, reference)


class Learnt:
    """A regressor before validation: `info` lets it act, subject to the other guards."""

    def __init__(self, sets: Sequence[ImageSet], recipe: Recipe, whole_grid: bool = True) -> None:
        """Without `whole_grid`, a slow search for hyperparameters takes a short cut."""
        x, best = np.array([one.features for one in sets]), np.array([one.best for one in sets])
        is_papers = recipe.features in PAPER_FEATURE_SETS
        # Ours searches by whole domains, so that near copies of an example cannot vouch for it.
        groups = None if is_papers else np.array([_kind(one) for one in sets])
        self.constant = best.mean(axis=0)
        # Far from its examples a kernel model predicts zero, so this is what it falls back to.
        if recipe.tables:
            self.shift = np.array(NO_RESIDUAL)
        else:
            self.shift = np.zeros_like(self.constant) if is_papers else self.constant
        outputs = list((best - self.shift).T)
        self.columns = [FEATURES.index(name) for name in _FEATURES_OF[recipe.features]]
        if recipe.features == "select":
            self.columns = forward_selection(x, outputs, groups)
        x = x[:, self.columns]
        self.pipelines = [fit_model(recipe.model, x, y, groups, whole_grid) for y in outputs]
        if recipe.reference:
            on_reference = self.predict(np.array([list(summary_features(recipe.reference).values())]))[0]
            self.shift = self.shift + NO_RESIDUAL - on_reference
        self.info = RegressorInfo(
            predicts="residual" if recipe.tables else "temperature",
            model=recipe.model,
            features=tuple(FEATURES[column] for column in self.columns),
            lowest=tuple(x.min(axis=0).tolist()),
            highest=tuple(x.max(axis=0).tolist()),
            identity=recipe.identity,
            tables=recipe.tables,
            correct=recipe.correct if recipe.tables else None,
            validated=True,
            validation="",
        )

    def predict(self, features: np.ndarray) -> np.ndarray:
        chosen = features[:, self.columns]
        return np.column_stack([pipeline.predict(chosen) for pipeline in self.pipelines]) + self.shift


def _kind(one: ImageSet) -> str:
    return one.source if one.family == CLEAN else one.family
