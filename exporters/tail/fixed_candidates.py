"""Candidates with fixed shapes, for TensorRT: the best pairs, or in a crowd those that the host names."""

from dataclasses import replace

import numpy as np

from edgecal.exporters.graph.builder import Value
from edgecal.exporters.tail.candidates import (
    BLOCK,
    Candidates,
    ScoreTable,
    all_finite,
    floor_logit,
    in_whole_blocks,
    with_empty_columns,
)
from edgecal.runtime.formats.identity import Budget
from edgecal.runtime.formats.spec import EMPTY, GIVEN_PAIRS, NO_PAIR, PAIR_SCORES

# With more classes than this, it pays to find the best blocks first.
_MOST_SEARCHED_AT_ONCE = 2 * BLOCK


def fixed_candidates(table: ScoreTable, budget: Budget) -> Candidates:
    """Exactly `budget.candidates` rows."""
    graph = table.scores.graph
    table = replace(table, scores=table.to_logits(table.scores), are_logits=True)
    graph.output(PAIR_SCORES, table.scores.unsqueeze(0), (1, table.anchors, table.classes), table.dtype)
    best = table.as_float(table.scores.max(1))
    given = graph.input(GIVEN_PAIRS, (1, budget.candidates), np.int32).reshape(-1).cast(np.int64)
    pairs = (given.slice(0, 1) > NO_PAIR).where(given, _best_pairs(table, best, budget.candidates))

    places = pairs.op("Max", 0)
    logits = table.as_float(table.scores.reshape(-1).take(places))
    real = (pairs > NO_PAIR) & (logits > floor_logit(budget))
    anchors, classes = _divided(places, table.classes)
    return Candidates(
        xyxy=table.boxes_at(anchors),
        anchors=anchors,
        classes=classes,
        logits=real.where(logits, EMPTY),
        anchor_best=best.take(anchors),
        finite=all_finite(best),
    )


def _best_pairs(table: ScoreTable, best: Value, count: int) -> Value:
    """The places of the `count` best scores, best first; NO_PAIR once there are no more."""
    height, width = min(count, table.anchors), table.classes
    anchors = best.top(height)[1]
    rows = table.as_float(table.scores.take(anchors))
    if width <= _MOST_SEARCHED_AT_ONCE:
        values, places = _top(rows.reshape(-1), height * width, count)
    else:
        width = in_whole_blocks(width)
        blocks = with_empty_columns(rows, width - table.classes).reshape(-1, BLOCK)
        searched = min(count, height * width // BLOCK)
        picked = blocks.max(1).top(searched)[1]
        values, within = _top(blocks.take(picked).reshape(-1), searched * BLOCK, count)
        block, entry = _divided(within, BLOCK)
        places = picked.take(block) * BLOCK + entry
    row, column = _divided(places, width)
    return (values > EMPTY).where(anchors.take(row) * table.classes + column, NO_PAIR)


def _top(values: Value, length: int, count: int) -> tuple[Value, Value]:
    """The `count` largest of `length` values and their places, filled up with EMPTY at place 0."""
    largest, places = values.top(min(length, count))
    if length >= count:
        return largest, places
    missing, graph = count - length, values.graph
    return graph.concat([largest, np.full(missing, EMPTY)]), graph.concat(
        [places, np.zeros(missing, np.int64)]
    )


def _divided(numbers: Value, by: int) -> tuple[Value, Value]:
    quotient = numbers / by
    return quotient, numbers - quotient * by
