"""Candidates for a CPU, with shapes that follow the data.

There are as many as a crowd needs, and the box branch runs only where there is one. Ties go to the
lower anchor, then to the lower class.
"""

from collections.abc import Sequence

import numpy as np

from edgecal.exporters.graph.builder import Builder, Value
from edgecal.exporters.rewrites.maxima import best_logits, row_maxima
from edgecal.exporters.sources.head import Layer, Level
from edgecal.exporters.sources.layouts import Grid, from_distances
from edgecal.exporters.tail.candidates import (
    BLOCK,
    Candidates,
    Limits,
    ScoreTable,
    all_finite,
    floor_logit,
    in_whole_blocks,
    with_empty_columns,
)
from edgecal.exporters.tail.layers import ClassProduct, convolve_rows, expected_distances, pixel_rows
from edgecal.runtime.formats.spec import EMPTY, MOST_CANDIDATES

# The product on the chosen anchors may round differently from the one on all of them.
_ROUNDING = 1e-4


class _Search:
    """For the best pairs: as many as the budget, or all within reach and the first beyond it."""

    def __init__(self, limits: Limits, anchor_best: Value) -> None:
        self._graph, self._limits, self._floor = anchor_best.graph, limits, floor_logit(limits.budget)
        self._most = self._graph.input(MOST_CANDIDATES, (1,), np.int32).cast(np.int64)
        strongest = self._top(anchor_best.take(_where(anchor_best > self._floor)), self._floor, False)[0]
        self.bar = -_ROUNDING - (strongest * -1.0).max(0)
        """No candidate lies under the best logit of the last anchor that they could reach."""

    def best_pairs(self, logits: Value, width: int) -> tuple[Value, Value, Value]:
        """The logits, rows and classes of the candidates in a table that is `width` wide, in whole blocks."""
        blocks = logits.reshape(-1, BLOCK)
        picked = _where(blocks.max(1) > self.bar)
        entries = blocks.take(picked).reshape(-1)
        kept = _where(entries > self.bar)
        places = picked.take(kept / BLOCK) * BLOCK + kept.op("Mod", BLOCK)
        values, order = self._top(entries.take(kept), EMPTY, True)
        places = self._graph.concat([places, np.zeros(self._limits.budget.candidates, np.int64)]).take(order)
        real = values > self._floor
        return real.where(values, EMPTY), places / width, real.where(places.op("Mod", width), 0)

    def _top(self, values: Value, filler: float, ordered: bool) -> list[Value]:
        least = self._limits.budget.candidates
        within_reach = (values > self._limits.reach).cast(np.int64).sum(0, keepdims=True)
        count = (within_reach + 1).op("Min", self._most).op("Max", least)
        return self._graph.concat([values, np.full(least, filler)]).top(count, ordered)


def table_candidates(table: ScoreTable, limits: Limits) -> Candidates:
    """For a head that is left as it is."""
    best_scores = table.scores.max(1)
    best = table.to_logits(best_scores)
    search, width = _Search(limits, best), in_whole_blocks(table.classes)
    chosen = _true_at(best > search.bar, table.anchors)
    rows = with_empty_columns(table.to_logits(table.scores.take(chosen)), width - table.classes)
    logits, row, classes = search.best_pairs(rows, width)
    anchors = chosen.take(row)
    return Candidates(
        table.boxes_at(anchors), anchors, classes, logits, best.take(anchors), all_finite(best_scores)
    )


def sparse_candidates(
    graph: Builder, levels: Sequence[Level], products: Sequence[ClassProduct], grid: Grid, limits: Limits
) -> Candidates:
    """For a YOLO head."""
    counts, width = [height * width for height, width in grid.levels], in_whole_blocks(products[0].classes)
    firsts = np.cumsum([0, *counts[:-1]]).tolist()
    features = [pixel_rows(graph, level.classes) for level in levels]
    best = [
        _anchor_best(rows, product, count, floor_logit(limits.budget))
        for rows, product, count in zip(features, products, counts, strict=True)
    ]
    all_best = graph.concat(best)
    search = _Search(limits, all_best)
    chosen = [_true_at(own > search.bar, count) for own, count in zip(best, counts, strict=True)]
    tables = [
        product.widened(width)(x.take(at)) for x, at, product in zip(features, chosen, products, strict=True)
    ]
    logits, row, classes = search.best_pairs(graph.concat(tables), width)
    anchors = graph.concat([at + first for at, first in zip(chosen, firsts, strict=True)]).take(row)
    boxes = _sparse_boxes(anchors, levels, grid)
    return Candidates(boxes, anchors, classes, logits, all_best.take(anchors), all_finite(all_best))


def _anchor_best(rows: Value, product: ClassProduct, count: int, floor: float) -> Value:
    """Exact wherever it is above the floor."""
    if isinstance(product.weights, np.ndarray) and isinstance(product.bias, np.ndarray):
        return best_logits(rows, product.weights, product.bias, count, floor)
    return row_maxima(rows, product, count, product.classes)


def _sparse_boxes(anchors: Value, levels: Sequence[Level], grid: Grid) -> Value:
    graph, total = anchors.graph, sum(height * width for height, width in grid.levels)
    ones = graph.op("Expand", 1.0, anchors.op("Shape"))
    marks = graph.op("ScatterElements", np.zeros(total, np.float32), anchors, ones)
    distances, decoded, first = [], [], 0
    for level, shape in zip(levels, grid.levels, strict=True):
        stop = first + shape[0] * shape[1]
        at, sides = _sparse_convolutions(level.box_stack, level.box, marks.slice(first, stop), shape)
        distances.append(expected_distances(convolve_rows(sides, level.box), level.box))
        decoded.append(at + first)
        first = stop
    rows = _row_numbers(graph.concat(decoded), total).take(anchors)
    centres, strides = (graph.constant(column).take(anchors) for column in grid.anchors())
    return from_distances(graph.concat(distances).take(rows), centres, strides)


def _where(mask: Value) -> Value:
    return mask.op("NonZero").reshape(-1)


def _true_at(mask: Value, count: int) -> Value:
    """The places where `mask` holds, and always the first, so that no product is ever empty."""
    return _where(mask.op("Or", np.arange(count) == 0))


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
        return at, pixel_rows(graph, reader).take(at)
    layer = stack[0]
    marks = marks.op("Max", (np.arange(count) == 0).astype(np.float32))
    at = _where(marks > 0.0)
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
        inputs = pixel_rows(graph, layer)
    channels = layer.weights.shape[1]
    inputs = graph.concat([inputs, np.zeros((1, channels))])
    x = convolve_rows(inputs.take(windows).reshape(-1, 9 * channels), layer)
    return at, x * x.op("Sigmoid")
