"""The table format as graph nodes. `runtime.table_inputs` lays out the tensors that they read."""

from collections.abc import Mapping

from edgecal.exporters.builder import Value
from edgecal.runtime import table_inputs as names
from edgecal.runtime.tables import MAX_SIZES, PROBABILITY_MARGIN, SMALLEST_SIZE


def calibrated_logits(
    inputs: Mapping[str, Value], logits: Value, classes: Value, size: Value, context: Value
) -> Value:
    """`classes` are int64 (n,), `logits` and `size` (n,), and `context` is (n, features)."""
    graph = logits.graph
    in_probability, blended = (inputs[names.MODES].take([index]) > 0.5 for index in (0, 1))

    scaled = logits / inputs[names.TEMPERATURE]
    scaled = scaled + _curves(context.unsqueeze(2), inputs[names.CONTEXT_TABLE]).sum(1)
    score = in_probability.where(scaled.sigmoid(), scaled)
    per_size = _curves(score.unsqueeze(1, 2), inputs[names.SCORE_TABLE].take(classes, axis=1))

    position = blended.where(size.op("Max", SMALLEST_SIZE).op("Log"), size)
    size_table = inputs[names.SIZE_TABLE].take(classes, axis=1)
    from_here_on = _ramp(position.unsqueeze(1), size_table.take(0), size_table.take(1))
    later = graph.concat([from_here_on.slice(1, MAX_SIZES, axis=1), size.unsqueeze(1) * 0.0], axis=1)
    surface = (per_size * (from_here_on - later)).sum(1)

    total = in_probability.where(surface.logit(PROBABILITY_MARGIN), surface)
    return total * inputs[names.RESIDUAL].take([0]) + inputs[names.RESIDUAL].take([1])


def _ramp(x: Value, start: Value, steepness: Value) -> Value:
    return ((x - start) * steepness).clip(0, 1)


def _curves(x: Value, table: Value) -> Value:
    return (_ramp(x, table.take(0), table.take(1)) * table.take(2)).sum(-1)
