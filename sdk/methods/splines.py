"""The default: a temperature, context curves, then pooled size splines on the logit that those give.

Cross-validation over images picks the smoothing, and which context features stay.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from edgecal.exporters.tail.context import SURVIVOR_FEATURES
from edgecal.runtime.calibration.tables import Curve, Tables
from edgecal.sdk.methods.logistic import Weights, thinned
from edgecal.sdk.methods.samples import Fitted, Samples, image_folds
from edgecal.sdk.methods.spline_model import Smoothing, SplineModel
from edgecal.sdk.methods.temperature import likeliest_temperature

_FOLDS = 5
# Score and size knots: a coarse surface is enough while only the context curves are wanted.
_COARSE, _FINE = (5, 3), (12, 6)
# In summed log loss: smaller gains are noise.
_GAIN_TO_RETUNE = 3.0


def fit_splines(samples: Samples, context: bool = True) -> Fitted:
    kept, weight = thinned(samples if context else replace(samples, context={}))
    temperature = likeliest_temperature(kept, weight)
    kept = replace(kept, logit=kept.logit / temperature)
    first = SplineModel(kept, weight, *_COARSE)
    wanted, start = _choose(first, kept.image, ["context"]) if kept.context else (Smoothing(()), None)

    def finish(features: tuple[str, ...], smoothing: Smoothing | None) -> tuple[Tables, Smoothing]:
        curves: dict[str, Curve] = {}
        if features:
            curves = first.context_curves(first.solved(replace(wanted, features=features), start), features)
        evidence = replace(kept, logit=Tables(context=curves).evidence(kept.logit, kept.context), context={})
        model, near = SplineModel(evidence, weight, *_FINE), None
        if smoothing is None:
            smoothing, near = _choose(
                model, kept.image, ["class_offset", "class_slope", "class_size", "surface"]
            )
        shared, classes = model.surfaces(model.solved(smoothing, near))
        return Tables(temperature, shared=shared, classes=classes, context=curves), smoothing

    tables, smoothing = finish(wanted.features, None)
    in_results = tuple(name for name in wanted.features if name in SURVIVOR_FEATURES)
    return Fitted(
        tables,
        {"smoothing": vars(replace(smoothing, features=wanted.features, context=wanted.context))},
        None if in_results == wanted.features else finish(in_results, smoothing)[0],
    )


def fit_size_splines(samples: Samples) -> Fitted:
    return fit_splines(samples, context=False)


def _choose(model: SplineModel, image: np.ndarray, strengths: Sequence[str]) -> tuple[Smoothing, Weights]:
    """The best smoothing, with coefficients near enough to its own to start from."""
    best = Smoothing(tuple(model.context_knots))
    start = model.solved(best)
    loss = _held_out_loss(model, image, best, start)
    for name in strengths:
        for factor in (1 / 5, 5):
            for _ in range(4):
                trial = replace(best, **{name: float(f"{getattr(best, name) * factor:.3g}")})  # type: ignore[arg-type]
                if loss(trial) > loss(best) - _GAIN_TO_RETUNE:
                    break
                best = trial
    for feature in reversed(best.features):
        without = replace(best, features=tuple(name for name in best.features if name != feature))
        if loss(without) <= loss(best):
            best = without
    return best, start


def _held_out_loss(
    model: SplineModel, image: np.ndarray, usual: Smoothing, start: Weights
) -> Callable[[Smoothing], float]:
    """Each fold is solved once. Any other smoothing is one Newton step away, with no pass over its rows."""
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
