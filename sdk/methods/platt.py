"""Platt scaling: a slope and an offset on the logit, per class."""

import numpy as np

from edgecal.runtime.calibration.tables import LOGIT_LIMIT, Curve, Surface, Tables
from edgecal.sdk.methods.logistic import Problem, Weights, thinned
from edgecal.sdk.methods.samples import Fitted, Samples

# Weak, but enough to give a class without a correct detection a finite line near the shared one.
_PULL_TO_SHARED = 1.0
_LEAST_SLOPE = 0.05


def fit_platt(samples: Samples) -> Fitted:
    shared, own = fit_lines(samples, _PULL_TO_SHARED)
    classes = {index: _line(*(shared + own[index])) for index in np.unique(samples.class_id).tolist()}
    return Fitted(Tables(shared=_line(*shared), classes=classes))


def fit_shared_platt(samples: Samples) -> Fitted:
    return Fitted(Tables(shared=_line(*fit_lines(samples, 1e9)[0])))


def fit_lines(samples: Samples, pull: float) -> tuple[np.ndarray, np.ndarray]:
    """The shared slope and offset, and each class's departure from them."""
    kept, weight = thinned(samples)
    terms = np.column_stack([kept.logit, np.ones(len(kept))])
    problem = Problem(terms, terms, kept.class_id, kept.logit, kept.outcome, weight, samples.classes)
    penalty = Weights(0.1 * np.eye(2), np.full(2, pull))
    best = problem.solve(penalty).minimum(penalty)
    return best.shared + np.array([1, 0]), best.own


def _line(slope: float, offset: float) -> Surface:
    ends = (-LOGIT_LIMIT, LOGIT_LIMIT)
    return Surface(
        (1.0,), (Curve(ends, tuple(round(float(max(slope, _LEAST_SLOPE) * x + offset), 5) for x in ends)),)
    )
