"""Greedy per-class NMS on candidates that are already sorted, in the form that suits each target."""

import numpy as np

from edgecal.exporters.graph.boxes import Overlaps
from edgecal.exporters.graph.builder import Value
from edgecal.exporters.tail.candidates import Candidates
from edgecal.runtime.formats.identity import Budget
from edgecal.runtime.formats.spec import CUTOFF, EMPTY, NMS_START, NMS_STATE, SETTLED


def leading_rows(mask: Value) -> Value:
    """How many rows `mask` holds for, and at least one, as a (1,) tensor."""
    return mask.cast(np.int64).sum(0, keepdims=True).op("Max", [1])


def nms_by_operator(candidates: Candidates, budget: Budget) -> Value:
    """The rows that survive, in order: between one and `budget.survivors` of them."""
    graph = candidates.logits.graph
    cutoff = graph.input(CUTOFF, (1,))
    count = leading_rows(candidates.logits > cutoff.op("Max", EMPTY))
    boxes, classes = (column.op("Slice", [0], count) for column in (candidates.xyxy, candidates.classes))
    # One row of scores per class present: moving boxes apart by class instead would round their corners.
    (present,) = graph.ops("Unique", 1, classes, sorted=1)
    priority = graph.constant(np.arange(budget.candidates, 0, -1.0)).op("Slice", [0], count)
    scores = present.unsqueeze(1).op("Equal", classes).cast() * priority
    picked = graph.op(
        "NonMaxSuppression",
        boxes.unsqueeze(0),
        scores.unsqueeze(0),
        [budget.survivors],
        [budget.nms_iou],
        [0.5],
    ).take(2, axis=1)
    return picked.take((picked.cast() * -1.0).top(picked.op("Shape").op("Min", [budget.survivors]))[1])


def nms_by_rounds(candidates: Candidates, budget: Budget, rounds: int) -> tuple[Value, Value]:
    """Fixed shapes: `budget.survivors` rows in order, and which of them are real.

    A box is kept if no kept box ahead of it overlaps it. Repeating that rule from any start reaches
    greedy NMS's answer, its only fixed point, so a round that changes nothing proves the result.
    """
    graph, count = candidates.logits.graph, budget.candidates
    classes = candidates.classes.cast()
    rank = graph.constant(np.arange(float(count)))
    real = candidates.logits > EMPTY
    overlapping = Overlaps.of(candidates.xyxy, candidates.xyxy).iou > budget.nms_iou
    rivals = classes.unsqueeze(1).op("Equal", classes) & (rank.unsqueeze(1) < rank)
    suppresses = (overlapping & rivals & real).cast()
    before = kept = graph.input(NMS_START, (1, count))
    for _ in range(rounds):
        before, kept = kept, ((kept @ suppresses) < 0.5).cast()
    graph.output(NMS_STATE, kept, (1, count))
    graph.output(SETTLED, ((kept - before).op("Abs").sum(1) < 0.5).cast(np.int32), (1,), np.int32)
    priority, rows = (kept.reshape(-1) * real.cast() * (float(count) - rank)).top(budget.survivors)
    return rows, priority > 0.0
