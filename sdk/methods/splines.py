"""The default: a temperature, context curves, then pooled size splines on the logit that those give.

Cross-validation over scenes picks the smoothing, and removes a context feature that does harm.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import asdict, replace
from functools import cache, reduce

import msgspec
import numpy as np

from edgecal.exporters.tail.context import FIRST_RELEASE_FEATURES
from edgecal.runtime.calibration.tables import Curve, Tables
from edgecal.sdk.methods.logistic import Curvature, Weights, thinned
from edgecal.sdk.methods.samples import Fitted, Samples, image_folds
from edgecal.sdk.methods.spline_model import Smoothing, SplineModel
from edgecal.sdk.methods.temperature import likeliest_temperature

_FOLDS = 5
# Score and size knots: a coarse surface is enough while only the context curves are wanted.
_COARSE, _FINE = (5, 3), (12, 6)
_CLASS_STRENGTHS = ("class_offset", "class_slope", "class_size")
# The search multiplies or divides a strength by this, so many times at most.
_SEARCH_FACTOR, _SEARCH_STEPS = 5, 4
# In summed log loss. Smaller gains are noise, and following them made held-out scores worse.
_CLEAR_GAIN = 3.0
# The context may add no more to a logit than it does for this share of the detections.
_UNDER_THE_LIMIT = 0.995


def fit_splines(samples: Samples) -> Fitted:
    kept, weight = thinned(samples)
    # Near-duplicate frames say no more than one does, so each scene counts once.
    weight = weight / kept.images_in_group()
    temperature = likeliest_temperature(kept, weight)
    kept = replace(kept, logit=kept.logit / temperature)
    coarse = SplineModel(kept, weight, *_COARSE)
    chosen, start = Smoothing(features=()), None
    if kept.context:
        chosen, start = _choose(coarse, kept.group, [*_CLASS_STRENGTHS, "context"])

    def context_curves(allowed: Collection[str]) -> dict[str, Curve]:
        features = tuple(name for name in chosen.features if name in allowed)
        if not features:
            return {}
        return coarse.context_curves(coarse.solved(replace(chosen, features=features), start), features)

    def finish(curves: dict[str, Curve], smoothing: Smoothing | None = None) -> tuple[Tables, Smoothing]:
        context = _limited(Tables(context=curves), kept, weight)
        evidence = context.evidence(kept.logit, kept.context)
        fine, near = SplineModel(replace(kept, logit=evidence, context={}), weight, *_FINE), None
        if smoothing is None:
            smoothing, near = _choose(fine, kept.group, [*_CLASS_STRENGTHS, "surface"])
        shared, classes = fine.surfaces(fine.solved(smoothing, near))
        return msgspec.structs.replace(
            context, temperature=temperature, shared=shared, classes=classes
        ), smoothing

    tables, smoothing = finish(context_curves(chosen.features))
    used = replace(smoothing, features=tuple(tables.context), context=chosen.context)
    return Fitted(
        tables,
        {"smoothing": asdict(used)},
        with_only=lambda features: finish(context_curves(features), smoothing)[0],
    )


def fit_size_splines(samples: Samples) -> Fitted:
    return fit_splines(replace(samples, context={}))


def _limited(context: Tables, samples: Samples, weight: np.ndarray) -> Tables:
    """With a cap on what the curves add together, by which the runtime knows that a weak box cannot pass.

    Every curve's maximum at once is several logits, which no real box gets. The first release's models
    cannot apply a cap, so a fit that uses only their features has none.
    """
    if context.context.keys() <= set(FIRST_RELEASE_FEATURES):
        return context
    offsets = context.evidence(np.zeros(len(samples)), samples.context)
    order = np.argsort(offsets)
    limit = offsets[order][np.searchsorted(np.cumsum(weight[order]), _UNDER_THE_LIMIT * weight.sum())]
    return msgspec.structs.replace(context, context_limit=round(max(float(limit), 0.0), 4))


def _choose(model: SplineModel, group: np.ndarray, strengths: Sequence[str]) -> tuple[Smoothing, Weights]:
    """The best smoothing, with coefficients near enough to its own to start from."""
    best = Smoothing(features=tuple(model.context_knots))
    start = model.solved(best)
    loss = _held_out_loss(model, group, start)
    for name in strengths:
        for factor in (1 / _SEARCH_FACTOR, _SEARCH_FACTOR):
            for _ in range(_SEARCH_STEPS):
                trial = best.scaled(name, factor)
                if loss(trial) > loss(best) - _CLEAR_GAIN:
                    break
                best = trial
    for feature in reversed(best.features):
        without = replace(best, features=tuple(name for name in best.features if name != feature))
        if loss(without) < loss(best) - _CLEAR_GAIN:
            best = without
    return best, start


def _held_out_loss(model: SplineModel, group: np.ndarray, start: Weights) -> Callable[[Smoothing], float]:
    """One pass over the rows serves every fold and smoothing: each fit is one Newton step from `start`."""
    fold = image_folds(group, _FOLDS, seed=1)
    if not fold.any():
        return lambda _: 0.0
    held_out = [model.problem[fold == index] for index in np.unique(fold)]
    curvatures = [part.curvature(start) for part in held_out]
    whole = reduce(Curvature.plus, curvatures)
    training = [whole.plus(own, -1) for own in curvatures]

    @cache
    def loss(smoothing: Smoothing) -> float:
        penalty = model.penalty(smoothing)
        return sum(part.loss(rest.minimum(penalty)) for part, rest in zip(held_out, training, strict=True))

    return loss
