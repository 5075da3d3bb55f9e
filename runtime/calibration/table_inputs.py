"""A calibrator as the graph's input tensors, whose shapes depend only on the class count.

Every curve becomes a sum of ramps, `rise * clip((x - start) * steepness, 0, 1)`, so the graph
needs no search. An unused slot has no rise.
"""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from edgecal.runtime.calibration.calibrator import Calibrator
from edgecal.runtime.calibration.tables import (
    LOGIT_LIMIT,
    MAX_KNOTS,
    MAX_SIZES,
    SMALLEST_SIZE,
    Curve,
    Surface,
    Tables,
    logit,
    sigmoid,
)
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.identity import is_padding

TEMPERATURE = "temperature"  # (1,)
RESIDUAL = "residual"  # (2,): slope and offset on the calibrated logit
THRESHOLDS = "thresholds"  # (classes,)
MODES = "table_modes"  # (2,): linear in probability; blended sizes
SIZE_TABLE = "size_table"  # (2, classes, sizes): start, steepness
SCORE_TABLE = "score_table"  # (3, classes, sizes, knots): start, steepness, rise
CONTEXT_TABLE = "context_table"  # (3, features, knots)

NEUTRAL_RESIDUAL = (1.0, 0.0)
# A threshold that no confidence reaches.
NEVER = 2.0
_FAR = 1e7
_STEP = 1e20
_FLAT = Curve((0.0,), (0.0,))


def table_inputs(tables: Tables, classes: int, features: Sequence[str]) -> dict[str, np.ndarray]:
    """Every input that the tables fix. The thresholds come from `class_thresholds`."""
    if unknown := [name for name in tables.context if name not in features]:
        raise EdgecalError(f"The calibrator uses {unknown}, which this model does not compute. Export again.")
    surfaces = [tables.shared, *tables.classes.values()]
    rows = np.zeros(classes, np.intp)
    rows[list(tables.classes)] = np.arange(1, len(surfaces))
    curves = [curve for surface in surfaces for curve in _padded(surface.curves, MAX_SIZES)]
    values = {
        TEMPERATURE: [tables.temperature],
        RESIDUAL: NEUTRAL_RESIDUAL,
        MODES: [tables.space == "probability", tables.blended],
        SIZE_TABLE: _size_ramps(surfaces, tables.blended)[:, rows],
        SCORE_TABLE: _ramps(curves).reshape(3, -1, MAX_SIZES, MAX_KNOTS)[:, rows],
        CONTEXT_TABLE: _ramps([tables.context.get(name, _FLAT) for name in features]),
    }
    return {name: np.ascontiguousarray(value, np.float32) for name, value in values.items()}


def class_thresholds(
    threshold: float | str, vocabulary: Sequence[str], calibrator: Calibrator | None
) -> np.ndarray:
    """One threshold per class, from a number or a stored set's name. Padding prompts never pass."""
    with suppress(ValueError):
        # The command line and the server pass on what was typed.
        threshold = float(threshold)
    if isinstance(threshold, str):
        stored = calibrator.thresholds if calibrator else {}
        if threshold not in stored:
            raise EdgecalError(
                f"The threshold must be a number or one that the calibrator stores "
                f"({', '.join(stored) or 'it has none'}); got {threshold!r}."
            )
        values = np.array(stored[threshold].values, np.float32)
    elif 0 <= threshold <= 1:
        values = np.full(len(vocabulary), threshold, np.float32)
    else:
        raise EdgecalError(f"The threshold must lie between 0 and 1; got {threshold}.")
    values[[is_padding(prompt) for prompt in vocabulary]] = NEVER
    return values


def lowest_useful_logit(inputs: dict[str, np.ndarray]) -> float:
    """A raw logit below which no box of any class, size or context can reach its threshold."""
    slope, offset = inputs[RESIDUAL].tolist()
    thresholds = inputs[THRESHOLDS]
    most_context = np.cumsum(inputs[CONTEXT_TABLE][2], axis=-1).max(axis=-1).sum()
    # The margin covers float32 rounding in the graph.
    needed = (logit(np.minimum(thresholds, 0.9999)) - offset) / slope - 0.01
    in_probability = bool(inputs[MODES][0])
    needed = np.where(thresholds > 1, np.inf, sigmoid(needed) - 1e-6 if in_probability else needed)
    start, steepness, rise = inputs[SCORE_TABLE]
    shortfall = needed[:, None, None].astype(np.float32) - np.cumsum(rise, axis=-1)
    # Only a rising ramp whose top is high enough can be the first to cross; the first ramp is the base.
    crossing = (shortfall <= 0) & (rise > 0)
    if slope <= 0 or thresholds.min() < 1e-6 or (shortfall[..., 0] <= 0).any():
        return -np.inf
    share = np.clip(1 + shortfall[crossing] / rise[crossing], 0, 1)
    lowest = float(np.min(start[crossing] + share / steepness[crossing], initial=LOGIT_LIMIT))
    if in_probability:
        lowest = float(logit(lowest)) if lowest > 1e-6 else -np.inf
    return float((lowest - most_context) * inputs[TEMPERATURE][0] - 0.01)


def _padded(values: tuple, length: int) -> tuple:
    return values + values[-1:] * (length - len(values))


def _ramps(curves: Sequence[Curve]) -> np.ndarray:
    x = np.array([(-_FAR, *_padded(curve.x, MAX_KNOTS)) for curve in curves])
    y = np.array([(0.0, *_padded(curve.y, MAX_KNOTS)) for curve in curves])
    steepness = 1 / np.maximum(np.diff(x), 1 / _STEP)
    # The first ramp is always fully up: it carries the curve's first value.
    steepness[:, 0] = 1
    return np.stack([x[:, :-1], steepness, np.diff(y)])


def _size_ramps(surfaces: Sequence[Surface], blended: bool) -> np.ndarray:
    """Ramp j is the weight of curve j and all later ones together."""
    sizes = np.array([_padded(surface.sizes, MAX_SIZES) for surface in surfaces])
    if blended:
        knots = np.log(np.maximum(sizes, SMALLEST_SIZE))
        start, steepness = knots[:, :-1], 1 / np.maximum(np.diff(knots), 1 / _STEP)
    else:
        start = np.nextafter(sizes[:, 1:].astype(np.float32), np.float32(-1))
        steepness = np.full_like(start, _STEP)
    first = np.ones((len(sizes), 1))
    return np.stack([np.hstack([-_FAR * first, start]), np.hstack([first, steepness])])
