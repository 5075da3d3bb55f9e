"""Choosing the best (anchor, class) pairs before any sigmoid or box decoding.

The best K pairs always lie on the K anchors with the best logits, so only those are looked at.
Ties go to the lower anchor, then to the lower class.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from edgecal.exporters.attention import largest_products
from edgecal.exporters.builder import Builder, Value
from edgecal.exporters.head import Layer, Level
from edgecal.exporters.layouts import BOXES, SCORES, Grid, from_distances
from edgecal.runtime.identity import Budget
from edgecal.runtime.spec import EMPTY
from edgecal.runtime.tables import PROBABILITY_MARGIN

# Pairs are searched in blocks of classes once a vocabulary has more than a few blocks.
_BLOCK = 16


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
    logits, sides = (graph.concat([_linear(_pixels(graph, x), x) for x in layers]) for layers in branches)
    return logits, sides


def from_sparse_head(graph: Builder, levels: Sequence[Level], grid: Grid, budget: Budget) -> Candidates:
    """Shapes that follow the data, for a CPU: the box branch runs only where there is a candidate."""
    counts = [height * width for height, width in grid.levels]
    total, classes = sum(counts), len(levels[0].classes.bias)
    # A column of ones carries the bias, which saves a pass over the logits.
    features = [_pixels(graph, level.classes).op("Pad", [0, 0, 0, 1], 1.0) for level in levels]
    matrices = [np.vstack([level.classes.weights[:, :, 0, 0].T, level.classes.bias]) for level in levels]
    best = [
        largest_products(x, w, n, in_pieces=True) for x, w, n in zip(features, matrices, counts, strict=True)
    ]
    all_best = graph.concat(best)
    bar = all_best.top(min(budget.candidates, total), ordered=False)[0]
    # The margin allows for the second product rounding differently from the first.
    bar = ((bar * -1.0).max(0) * -1.0).op("Max", floor_logit(budget)) - 1e-4
    chosen = [_true_at(level_best > bar, n) for level_best, n in zip(best, counts, strict=True)]
    logits = graph.concat(
        [x.take(at) @ _in_blocks(w) for x, at, w in zip(features, chosen, matrices, strict=True)]
    )
    firsts = np.cumsum([0, *counts]).tolist()
    chosen_anchors = graph.concat([at + first for at, first in zip(chosen, firsts, strict=False)])
    values, rows, class_ids = _best_pairs(
        logits, _in_blocks(np.zeros((1, classes))).shape[1], budget.candidates
    )
    above = values > floor_logit(budget)
    anchors = chosen_anchors.take(above.where(rows, 0))

    marks = graph.op("ScatterElements", np.zeros(total, np.float32), anchors, np.ones(budget.candidates))
    distances, decoded = [], []
    for level, shape, first, count in zip(levels, grid.levels, firsts, counts, strict=False):
        at, sides = _sparse_convolutions(level.box_stack, level.box, marks.slice(first, first + count), shape)
        distances.append(expected_distances(_linear(sides, level.box), level.box))
        decoded.append(at + first)
    row_of = _row_numbers(graph.concat(decoded), total)
    centres, strides = (graph.constant(column).take(anchors) for column in grid.anchors())
    boxes = from_distances(graph.concat(distances).take(row_of.take(anchors)), centres, strides)
    return Candidates(boxes, above.where(class_ids, 0), above.where(values, EMPTY), all_best.take(anchors))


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
    width = _in_blocks(np.zeros((1, shape[1]))).shape[1]
    table = scores.take(chosen)
    if width > shape[1]:
        table = table.op("Pad", [0, 0, 0, width - shape[1]], EMPTY)
    values, rows, classes = _best_pairs(table, width, budget.candidates)
    logits = to_logit(values)
    above = (logits > floor_logit(budget)) & (values > EMPTY)
    anchors = chosen.take(above.where(rows, 0))
    return Candidates(
        boxes_at(anchors), above.where(classes, 0), above.where(logits, EMPTY), to_logit(best.take(anchors))
    )


def _in_blocks(matrix: np.ndarray) -> np.ndarray:
    """Widen a class matrix, whose last row is the bias, to whole blocks of classes that never score."""
    extra = -matrix.shape[1] % _BLOCK if matrix.shape[1] > 2 * _BLOCK else 0
    filler = np.zeros((len(matrix), extra), matrix.dtype)
    filler[-1] = EMPTY
    return np.hstack([matrix, filler])


def _best_pairs(table: Value, width: int, count: int) -> tuple[Value, Value, Value]:
    """The `count` largest entries of a (rows, width) table with their rows and columns."""
    graph = table.graph
    if width > 2 * _BLOCK:
        blocks = table.reshape(-1, _BLOCK)
        picked = graph.concat([blocks.max(1), np.full(count, EMPTY)]).top(count)[1]
        picked = _ascending(picked, count)
        real = picked < blocks.op("Shape").take([0])
        entries = real.unsqueeze(1).where(blocks.take(real.where(picked, 0)), EMPTY)
        values, within = entries.reshape(-1).top(count)
        flat = picked.take(within / _BLOCK) * _BLOCK + within - within / _BLOCK * _BLOCK
    else:
        values, flat = graph.concat([table.reshape(-1), np.full(count, EMPTY)]).top(count)
    rows = flat / width
    return values, rows, flat - rows * width


def _ascending(indices: Value, count: int) -> Value:
    return indices.take((indices.cast() * -1.0).top(count)[1])


def _pixels(graph: Builder, layer: Layer) -> Value:
    return graph.value(layer.input).transpose(0, 2, 3, 1).reshape(-1, layer.weights.shape[1])


def _linear(rows: Value, layer: Layer) -> Value:
    """A convolution on rows that hold each pixel's window, position by position."""
    return rows.op("Gemm", layer.weights.transpose(2, 3, 1, 0).reshape(-1, len(layer.bias)), layer.bias)


def expected_distances(sides: Value, box: Layer) -> Value:
    bins = len(box.bias) // 4
    if bins == 1:
        return sides
    steps = np.arange(bins, dtype=np.float32)[:, None]
    return (sides.reshape(-1, bins).op("Softmax", axis=-1) @ steps).reshape(-1, 4)


def _true_at(mask: Value, count: int) -> Value:
    """The places where `mask` holds, and always the first, so that no tensor is ever empty."""
    return mask.op("Or", np.arange(count) == 0).op("NonZero").reshape(-1)


def _row_numbers(places: Value, count: int) -> Value:
    """For each of `count` places, its row among `places`; -1, the last row, for the others."""
    graph = places.graph
    rows = graph.op("Range", 0, places.op("Size"), 1)
    return graph.op("ScatterElements", np.full(count, -1), places, rows)


def _sparse_convolutions(
    stack: Sequence[Layer], reader: Layer, marks: Value, shape: tuple[int, int]
) -> tuple[Value, Value]:
    """The marked pixels, and `reader`'s input at them. Each 3x3 layer needs its input one pixel wider."""
    graph, count = marks.graph, shape[0] * shape[1]
    if not stack:
        at = _true_at(marks > 0.0, count)
        return at, _pixels(graph, reader).take(at)
    layer = stack[0]
    marks = marks.op("Max", (np.arange(count) == 0).astype(np.float32))
    at = (marks > 0.0).op("NonZero").reshape(-1)
    # Outside the frame a window reads place `count`, which is a row of zeros.
    places = np.pad(np.arange(count, dtype=np.int32).reshape(shape), 1, constant_values=count)
    windows = graph.constant(np.lib.stride_tricks.sliding_window_view(places, (3, 3)).reshape(count, 9)).take(
        at
    )
    if len(stack) > 1:
        wider = marks.reshape(1, 1, *shape).op("MaxPool", kernel_shape=[3, 3], pads=[1, 1, 1, 1]).reshape(-1)
        known, inputs = _sparse_convolutions(stack[1:], layer, wider, shape)
        windows = _row_numbers(known, count + 1).take(windows)
    else:
        inputs = _pixels(graph, layer)
    channels = layer.weights.shape[1]
    inputs = graph.concat([inputs, np.zeros((1, channels))])
    x = _linear(inputs.take(windows).reshape(-1, 9 * channels), layer)
    return at, x * x.op("Sigmoid")
