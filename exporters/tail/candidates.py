"""Choosing the best (anchor, class) pairs before any sigmoid or box decoding.

The best K pairs always lie on the K anchors with the best logits, so only those are looked at.
Ties go to the lower anchor, then to the lower class.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from edgecal.exporters.graph.builder import Builder, Value
from edgecal.exporters.sources.head import Layer, Level
from edgecal.exporters.sources.layouts import BOXES, SCORES, Grid, from_distances
from edgecal.runtime.calibration.tables import PROBABILITY_MARGIN
from edgecal.runtime.formats.identity import Budget
from edgecal.runtime.formats.spec import EMPTY

# Pairs are searched in blocks of classes once a vocabulary has more than a few blocks.
BLOCK = 16


@dataclass(frozen=True)
class Candidates:
    """Exactly `budget.candidates` rows, best first. Rows at or under the floor have the logit EMPTY."""

    xyxy: Value
    classes: Value
    """int64."""
    logits: Value
    anchor_best: Value
    """The best logit of any class at the row's anchor."""


def from_outputs(graph: Builder, grid: Grid, classes: int, budget: Budget) -> Candidates:
    """For a head that is left as it is: rank its probabilities, which keep the logits' order."""
    return _from_all_anchors(
        graph.value(SCORES),
        (len(grid.anchors()[0]), classes),
        budget,
        to_logit=lambda scores: scores.logit(PROBABILITY_MARGIN),
        boxes_at=graph.value(BOXES).take,
    )


def from_dense_head(graph: Builder, levels: Sequence[Level], grid: Grid, budget: Budget) -> Candidates:
    """Fixed shapes, for TensorRT: every anchor gets its logits, and only the chosen ones a box."""
    logits, sides = dense_outputs(graph, levels)
    centres, strides = map(graph.constant, grid.anchors())

    def boxes_at(anchors: Value) -> Value:
        distances = expected_distances(sides.take(anchors), levels[0].box)
        return from_distances(distances, centres.take(anchors), strides.take(anchors))

    shape = (len(grid.anchors()[0]), len(levels[0].classes.bias))
    return _from_all_anchors(logits, shape, budget, lambda x: x, boxes_at)


def dense_outputs(graph: Builder, levels: Sequence[Level]) -> tuple[Value, Value]:
    """Class logits and side logits, with one row per anchor."""
    branches = ([level.classes for level in levels], [level.box for level in levels])
    logits, sides = (
        graph.concat([convolve_rows(pixel_rows(graph, x), x) for x in layers]) for layers in branches
    )
    return logits, sides


def head_inputs(levels: Sequence[Level], sparse: bool) -> list[str]:
    """The tensors that the candidates are computed from, and so where the body ends."""
    boxes = [(level.box_stack[-1] if sparse and level.box_stack else level.box).input for level in levels]
    return list(dict.fromkeys([*(level.classes.input for level in levels), *boxes]))


def floor_logit(budget: Budget) -> float:
    return float(np.log(budget.floor / (1 - budget.floor)))


def _from_all_anchors(
    scores: Value,
    shape: tuple[int, int],
    budget: Budget,
    to_logit: Callable[[Value], Value],
    boxes_at: Callable[[Value], Value],
) -> Candidates:
    best, count = scores.max(1), min(budget.candidates, shape[0])
    chosen = _ascending(best.top(count)[1], count)
    width = in_whole_blocks(shape[1])
    table = scores.take(chosen)
    if width > shape[1]:
        table = table.op("Pad", [0, 0, 0, width - shape[1]], EMPTY)
    values, rows, classes = _best_pairs(table, count, width, budget.candidates)
    logits = to_logit(values)
    above = (logits > floor_logit(budget)) & (values > EMPTY)
    anchors = chosen.take(above.where(rows, 0))
    return Candidates(
        boxes_at(anchors), above.where(classes, 0), above.where(logits, EMPTY), to_logit(best.take(anchors))
    )


def in_whole_blocks(classes: int) -> int:
    return classes + -classes % BLOCK if classes > 2 * BLOCK else classes


def _best_pairs(table: Value, height: int, width: int, count: int) -> tuple[Value, Value, Value]:
    """The `count` largest entries of a (height, width) table with their rows and columns."""
    graph = table.graph
    if width > 2 * BLOCK:
        blocks = table.reshape(-1, BLOCK)
        picked = graph.concat([blocks.max(1), np.full(count, EMPTY)]).top(count)[1]
        picked = _ascending(picked, count)
        real = picked < height * width // BLOCK
        entries = real.unsqueeze(1).where(blocks.take(real.where(picked, 0)), EMPTY)
        values, within = entries.reshape(-1).top(count)
        flat = picked.take(within / BLOCK) * BLOCK + within - within / BLOCK * BLOCK
    else:
        values, flat = graph.concat([table.reshape(-1), np.full(count, EMPTY)]).top(count)
    rows = flat / width
    return values, rows, flat - rows * width


def _ascending(indices: Value, count: int) -> Value:
    return indices.take((indices.cast() * -1.0).top(count)[1])


def pixel_rows(graph: Builder, layer: Layer) -> Value:
    return graph.value(layer.input).transpose(0, 2, 3, 1).reshape(-1, layer.weights.shape[1])


def convolve_rows(rows: Value, layer: Layer) -> Value:
    """A convolution on rows that hold each pixel's window, position by position."""
    return rows.op("Gemm", layer.weights.transpose(2, 3, 1, 0).reshape(-1, len(layer.bias)), layer.bias)


def expected_distances(sides: Value, box: Layer) -> Value:
    bins = len(box.bias) // 4
    if bins == 1:
        return sides
    steps = np.arange(bins, dtype=np.float32)[:, None]
    return (sides.reshape(-1, bins).op("Softmax", axis=-1) @ steps).reshape(-1, 4)
