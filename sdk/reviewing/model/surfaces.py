"""A start and its correction, written as the tables that every method writes."""

from collections.abc import Sequence
from dataclasses import replace

import msgspec
import numpy as np

from edgecal.runtime.calibration.tables import (
    LOGIT_LIMIT,
    MAX_KNOTS,
    MAX_SIZES,
    Curve,
    Surface,
    Tables,
    logit,
    sigmoid,
)
from edgecal.sdk.reviewing.model.belief import Belief, Terms
from edgecal.sdk.reviewing.model.starts import Start

# Knots to add where the start's own are too few to carry a correction.
_LOGITS = np.r_[-LOGIT_LIMIT, -9, np.arange(-6, 5), 7, LOGIT_LIMIT]
_SIZES = np.array([0.02, 0.07, 0.2, 0.6])


def corrected_tables(start: Start, belief: Belief, classes: Sequence[int], shared_too: bool) -> Tables:
    """`classes` get surfaces of their own. With `shared_too`, so does a class that the footage lacks."""
    tables = start.tables
    surfaces = {
        index: _corrected(tables.classes.get(index, tables.shared), start, belief, index) for index in classes
    }
    shared = tables.shared
    if shared_too:
        average = replace(start, class_traits=np.zeros((1, 3)), changeable=np.ones(1, bool))
        shared = _corrected(shared, average, replace(belief, own=np.zeros(1)), 0)
    context = dict(tables.context)
    amounts = belief.shared[len(belief.shared) - len(start.context_moves) :]
    for move, amount in zip(start.context_moves, amounts, strict=True):
        for name, change in move.items():
            moved = np.array(context[name].y) + amount * np.array(change.y)
            context[name] = Curve(change.x, tuple(moved.round(4).tolist()))
    return msgspec.structs.replace(tables, shared=shared, classes=tables.classes | surfaces, context=context)


def mean_tables(parts: Sequence[Tables], weights: Sequence[float]) -> Tables:
    """Of tables that differ only in the values at their knots."""

    def curve(curves: Sequence[Curve]) -> Curve:
        y = np.average([own.y for own in curves], axis=0, weights=weights)
        return Curve(curves[0].x, tuple(y.round(7).tolist()))

    def surface(surfaces: Sequence[Surface]) -> Surface:
        return Surface(
            surfaces[0].sizes, tuple(map(curve, zip(*(own.curves for own in surfaces), strict=True)))
        )

    return msgspec.structs.replace(
        parts[0],
        shared=surface([part.shared for part in parts]),
        classes={index: surface([part.classes[index] for part in parts]) for index in parts[0].classes},
        context={name: curve([part.context[name] for part in parts]) for name in parts[0].context},
    )


def _corrected(surface: Surface, start: Start, belief: Belief, class_id: int) -> Surface:
    blended, in_probability = start.tables.blended, start.tables.space == "probability"
    sizes = np.array(surface.sizes)
    if blended:
        typical = sizes = _SIZES if len(sizes) == 1 else _filled(sizes, _SIZES, MAX_SIZES)
    else:
        typical = (sizes + np.r_[sizes[1:], 2 * sizes[-1]]) / 2 if len(sizes) > 1 else np.array([0.15])
    spare = sigmoid(_LOGITS) if in_probability else _LOGITS
    curves = []
    for size in typical:
        own = surface.curves[max(int(np.searchsorted(surface.sizes, size, side="right")) - 1, 0)]
        x = _filled(np.array(own.x), spare, MAX_KNOTS)
        at_size = np.full(len(x), size)
        before = surface(x, at_size, blended)
        before = (logit(before) if in_probability else before) + start.class_offsets[class_id]
        after = belief.logits(Terms.without_context(start, before, at_size, np.full(len(x), class_id)))
        # A correction may flatten the start's curve, but never turn a rise into a fall.
        rises = np.diff(before)
        after = after[0] + np.r_[0, np.cumsum(np.maximum(np.diff(after), np.minimum(rises, 0.05 * rises)))]
        y = sigmoid(after).round(7) if in_probability else after.round(4)
        curves.append(Curve(tuple(x.tolist()), tuple(y.tolist())))
    return Surface(tuple(sizes.tolist()), tuple(curves))


def _filled(own: np.ndarray, spare: np.ndarray, capacity: int) -> np.ndarray:
    """All of `own`, and as many of `spare` as fit: those farthest from any of `own` first."""
    distance = np.abs(spare[:, None] - own).min(axis=1)
    chosen = np.argsort(-distance, kind="stable")[: capacity - len(own)]
    return np.sort(np.r_[own, spare[chosen[distance[chosen] > 1e-3]]])
