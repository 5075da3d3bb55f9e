"""A calibrator as the graph's input tensors, whose shapes depend only on the class count.

Every curve becomes a sum of ramps, `rise * clip((x - start) * steepness, 0, 1)`, so the graph
needs no search. An unused slot has no rise.
"""

from collections.abc import Iterable, Mapping, Sequence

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
from edgecal.runtime.common import defaults
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.identity import class_mask, is_padding

TEMPERATURE = "temperature"  # (1,)
RESIDUAL = "residual"  # (2,): slope and offset on the calibrated logit
THRESHOLDS = "thresholds"  # (classes,)
MODES = "table_modes"  # (2,): linear in probability; blended sizes
SIZE_TABLE = "size_table"  # (2, classes, sizes): start, steepness
SCORE_TABLE = "score_table"  # (3, classes, sizes, knots): start, steepness, rise
CONTEXT_TABLE = "context_table"  # (3, features, knots)
CONTEXT_LIMIT = "context_limit"  # (1,): the most that the context curves may add up to

NEUTRAL_RESIDUAL = (1.0, 0.0)
# A threshold that no confidence reaches.
NEVER = 2.0
# In a mapping of thresholds, the key of every class that is not named.
OTHER_CLASSES = "*"
Threshold = float | str | Mapping[str, float | str] | None

# Margins for float32 rounding in the graph, on a logit and on a probability.
_ROUNDING, _TINY = 0.01, 1e-6
# Above it, float32 confidences are too coarse for their logit to bound anything.
_HIGHEST_THRESHOLD = 0.9999
# A ramp that starts this far down is always up, and one this steep is a step.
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
        CONTEXT_LIMIT: [tables.most_context],
    }
    return {name: np.ascontiguousarray(value, np.float32) for name, value in values.items()}


def class_thresholds(
    threshold: Threshold,
    vocabulary: Sequence[str],
    calibrator: Calibrator | None,
    classes: Iterable[str] | None = None,
    default: Threshold = None,
) -> np.ndarray:
    """One threshold per class. Padding prompts, and classes outside the filter `classes`, never pass.

    `default` serves where `threshold` is None or leaves a class out.
    """
    threshold = split_threshold(threshold)
    if threshold is None:
        values = class_thresholds(defaults.THRESHOLD if default is None else default, vocabulary, calibrator)
    elif isinstance(threshold, Mapping):
        values = class_thresholds(threshold.get(OTHER_CLASSES), vocabulary, calibrator, default=default)
        for name, own in threshold.items():
            if name != OTHER_CLASSES:
                named = class_mask(vocabulary, [name])
                values[named] = _single_threshold(own, len(vocabulary), calibrator)[named]
    else:
        values = _single_threshold(threshold, len(vocabulary), calibrator)
    values[[is_padding(prompt) for prompt in vocabulary]] = NEVER
    values[~class_mask(vocabulary, classes)] = NEVER
    return values


def split_threshold(threshold: Threshold) -> Threshold:
    """Text such as `person=0.5,car=0.3` as a mapping. An entry without a class is for all others."""
    if not (isinstance(threshold, str) and "=" in threshold):
        return threshold
    mapping: dict[str, float | str] = {}
    for entry in filter(str.strip, threshold.split(",")):
        name, _, value = entry.rpartition("=")
        name = name.strip() or OTHER_CLASSES
        if name in mapping:
            raise EdgecalError(f"The threshold {threshold!r} has two values for {name!r}. Give it one.")
        mapping[name] = value.strip()
    return mapping


def lowest_useful_logit(inputs: Mapping[str, np.ndarray], zero_features: Sequence[int] = ()) -> float:
    """A raw logit below which no box of any class, size or context can reach its threshold.

    `zero_features` are the places of any context features that are known to be zero.
    """
    slope, offset = inputs[RESIDUAL].tolist()
    thresholds = inputs[THRESHOLDS]
    needed = (logit(np.minimum(thresholds, _HIGHEST_THRESHOLD)) - offset) / slope - _ROUNDING
    in_probability = bool(inputs[MODES][0])
    needed = np.where(thresholds > 1, np.inf, sigmoid(needed) - _TINY if in_probability else needed)
    start, steepness, rise = inputs[SCORE_TABLE]
    shortfall = needed[:, None, None].astype(np.float32) - np.cumsum(rise, axis=-1)
    # Only a rising ramp whose top is high enough can be the first to cross; the first ramp is the base.
    crossing = (shortfall <= 0) & (rise > 0)
    if slope <= 0 or thresholds.min() < _TINY or (shortfall[..., 0] <= 0).any():
        return -np.inf
    share = np.clip(1 + shortfall[crossing] / rise[crossing], 0, 1)
    lowest = float(np.min(start[crossing] + share / steepness[crossing], initial=LOGIT_LIMIT))
    if in_probability:
        lowest = float(logit(lowest)) if lowest > _TINY else -np.inf
    most_context = _most_context(inputs[CONTEXT_TABLE], zero_features)
    most_context = min([most_context, *inputs.get(CONTEXT_LIMIT, ())])
    return float((lowest - most_context) * inputs[TEMPERATURE][0] - _ROUNDING)


def _most_context(table: np.ndarray, zero_features: Sequence[int]) -> float:
    most = np.cumsum(table[2], axis=-1).max(axis=-1)
    start, steepness, rise = table[:, list(zero_features)].astype(float)
    most[list(zero_features)] = (rise * np.clip(-start * steepness, 0, 1)).sum(axis=-1)
    return float(most.sum())


def _single_threshold(threshold: object, classes: int, calibrator: Calibrator | None) -> np.ndarray:
    stored = calibrator.thresholds if calibrator else {}
    try:
        # The command line and the server pass on what was typed.
        number = float(threshold)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        if isinstance(threshold, str) and threshold in stored:
            return np.array(stored[threshold].values, np.float32)
        raise EdgecalError(
            "The threshold must be a number, one per class as in 'person=0.5,car=0.3', or a name that the "
            f"calibrator stores ({', '.join(stored) or 'it has none'}); got {threshold!r}."
        ) from None
    if not 0 <= number <= 1:
        raise EdgecalError(f"The threshold must lie between 0 and 1; got {threshold}.")
    return np.full(classes, number, np.float32)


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
