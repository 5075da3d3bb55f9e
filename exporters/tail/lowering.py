"""The table format as graph nodes. `runtime.calibration.table_inputs` lays out the tensors that they read."""

from collections.abc import Mapping

import numpy as np

from edgecal.exporters.graph.builder import Value
from edgecal.runtime.calibration import table_inputs as names
from edgecal.runtime.calibration.tables import MAX_SIZES, PROBABILITY_MARGIN, SMALLEST_SIZE


def calibrated_logits(
    inputs: Mapping[str, Value], logits: Value, classes: Value, size: Value, context: Value
) -> Value:
    """`classes` are int64 (n,), `logits` (n,), `size` (n, 1) and `context` (n, features)."""
    in_probability, blended = (inputs[names.MODES] > 0.5).split(1, 1)
    offsets = _curves(context.unsqueeze(2), inputs[names.CONTEXT_TABLE]).sum(-1)
    offsets = offsets.op("Min", inputs[names.CONTEXT_LIMIT])
    evidence = (logits / inputs[names.TEMPERATURE] + offsets).reshape(-1, 1, 1)
    score = in_probability.where(evidence.sigmoid(), evidence)
    per_size = _curves(score, inputs[names.SCORE_TABLE].take(classes, axis=1))

    position = blended.where(size.op("Max", SMALLEST_SIZE).op("Log"), size)
    from_here_on = _ramp(position, *inputs[names.SIZE_TABLE].take(classes, axis=1).split(1, 1))
    # A curve's weight is its own ramp less the next one's.
    surface = (per_size * (from_here_on @ (np.eye(MAX_SIZES) - np.eye(MAX_SIZES, k=-1)))).sum(-1)

    slope, offset = inputs[names.RESIDUAL].split(1, 1)
    return (in_probability.where(surface.logit(PROBABILITY_MARGIN), surface) * slope + offset).reshape(-1)


def _ramp(x: Value, start: Value, steepness: Value) -> Value:
    return ((x - start) * steepness).clip(0, 1)


def _curves(x: Value, table: Value) -> Value:
    start, steepness, rise = table.split(1, 1, 1)
    return (_ramp(x, start, steepness) * rise).sum(-1)
