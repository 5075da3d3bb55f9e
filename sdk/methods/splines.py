"""The default: a temperature, then pooled splines whose smoothing and features are cross-validated."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np

from edgecal.exporters.context import SURVIVOR_FEATURES
from edgecal.sdk.methods.logistic import Weights, thinned
from edgecal.sdk.methods.samples import Fitted, Samples, image_folds
from edgecal.sdk.methods.spline_model import Smoothing, SplineModel
from edgecal.sdk.methods.temperature import likeliest_temperature

_FOLDS = 5
_STRENGTHS = ("class_offset", "class_slope", "class_size", "surface", "context")
# In summed log loss: smaller gains are noise, and leave the default as it is.
_LEAST_GAIN = 0.5


def fit_splines(samples: Samples, context: bool = True) -> Fitted:
    kept, weight = thinned(samples if context else replace(samples, context={}))
    model = SplineModel(kept, weight, likeliest_temperature(kept, weight))
    smoothing = Smoothing(tuple(kept.context))
    start = model.problem.solve(model.penalty(smoothing), tolerance=1).minimum(model.penalty(smoothing))
    smoothing = _choose(smoothing, _held_out_loss(model, kept.image, smoothing, start))

    def solved(chosen: Smoothing) -> Fitted:
        penalty = model.penalty(chosen)
        weights = model.problem.solve(penalty, start, tolerance=0.3).minimum(penalty)
        return Fitted(model.tables(weights, chosen.features), dict(vars(chosen)))

    fitted = solved(smoothing)
    in_results = tuple(name for name in smoothing.features if name in SURVIVOR_FEATURES)
    if in_results == smoothing.features:
        return fitted
    return replace(fitted, results_tables=solved(replace(smoothing, features=in_results)).tables)


def fit_size_splines(samples: Samples) -> Fitted:
    return fit_splines(samples, context=False)


def _held_out_loss(
    model: SplineModel, image: np.ndarray, usual: Smoothing, start: Weights
) -> Callable[[Smoothing], float]:
    """Each fold is solved once. Any other smoothing is then one Newton step away, at no pass over the rows."""
    fold = image_folds(image, _FOLDS, seed=1)
    parts = [
        (
            model.problem[fold != index].solve(model.penalty(usual), start, tolerance=3),
            model.problem[fold == index],
        )
        for index in (np.unique(fold) if fold.any() else ())
    ]

    @cache
    def loss(smoothing: Smoothing) -> float:
        penalty = model.penalty(smoothing)
        return sum(held_out.loss(trained.minimum(penalty)) for trained, held_out in parts)

    return loss


def _choose(best: Smoothing, loss: Callable[[Smoothing], float]) -> Smoothing:
    for name in _STRENGTHS:
        for factor in (3, 1 / 3):
            for _ in range(3):
                trial = replace(best, **{name: float(f"{getattr(best, name) * factor:.3g}")})  # type: ignore[arg-type]
                if loss(trial) > loss(best) - _LEAST_GAIN:
                    break
                best = trial
    for feature in reversed(best.features):
        without = replace(best, features=tuple(name for name in best.features if name != feature))
        if loss(without) < loss(best) + _LEAST_GAIN:
            best = without
    return best
