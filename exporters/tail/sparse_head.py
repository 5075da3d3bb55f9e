"""Candidates for a CPU, with shapes that follow the data: the box branch runs only where there is one."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from edgecal.exporters.graph.builder import Builder, Value
from edgecal.exporters.rewrites.attention import row_maxima
from edgecal.exporters.sources.head import Layer, Level
from edgecal.exporters.sources.layouts import Grid, from_distances
from edgecal.exporters.tail.candidates import (
    BLOCK,
    Candidates,
    convolve_rows,
    expected_distances,
    floor_logit,
    pixel_rows,
)
from edgecal.runtime.formats.identity import Budget
from edgecal.runtime.formats.spec import EMPTY


def from_sparse_head(graph: Builder, levels: Sequence[Level], grid: Grid, budget: Budget) -> Candidates:
    counts, limit = [height * width for height, width in grid.levels], budget.candidates
    firsts, total = np.cumsum([0, *counts]).tolist(), sum(counts)
    layers = [_in_whole_blocks(level.classes) for level in levels]
    features, width = [pixel_rows(graph, layer) for layer in layers], len(layers[0].bias)
    best = [
        row_maxima(rows, partial(convolve_rows, layer=layer), count, width)
        for rows, layer, count in zip(features, layers, counts, strict=True)
    ]
    all_best, floor = graph.concat(best), floor_logit(budget)
    # No candidate lies under the best logit of the last anchor that the budget could reach.
    reach = graph.concat([all_best.take(_where(all_best > floor)), np.full(limit, floor)]).top(
        limit, ordered=False
    )[0]
    # The margin allows for the second product rounding differently from the first.
    bar = -1e-4 - (reach * -1.0).max(0)
    chosen = [_true_at(own > bar, count) for own, count in zip(best, counts, strict=True)]
    logits = [convolve_rows(x.take(at), layer) for x, at, layer in zip(features, chosen, layers, strict=True)]
    values, places = _best_entries(graph.concat(logits).reshape(-1, BLOCK), bar, limit)
    above, rows = values > floor, places / width
    anchors = graph.concat([at + first for at, first in zip(chosen, firsts, strict=False)]).take(rows)

    marks = graph.op("ScatterElements", np.zeros(total, np.float32), anchors, np.ones(limit))
    distances, decoded = [], []
    for level, shape, first, count in zip(levels, grid.levels, firsts, counts, strict=False):
        at, sides = _sparse_convolutions(level.box_stack, level.box, marks.slice(first, first + count), shape)
        distances.append(expected_distances(convolve_rows(sides, level.box), level.box))
        decoded.append(at + first)
    row_of = _row_numbers(graph.concat(decoded), total)
    centres, strides = (graph.constant(column).take(anchors) for column in grid.anchors())
    boxes = from_distances(graph.concat(distances).take(row_of.take(anchors)), centres, strides)
    return Candidates(
        boxes, above.where(places - rows * width, 0), above.where(values, EMPTY), all_best.take(anchors)
    )


def _in_whole_blocks(layer: Layer) -> Layer:
    """With classes added that never score."""
    extra = (0, -len(layer.bias) % BLOCK)
    weights = np.pad(layer.weights, [extra, (0, 0), (0, 0), (0, 0)])
    return Layer(layer.input, weights, np.pad(layer.bias, extra, constant_values=EMPTY))


def _best_entries(blocks: Value, bar: Value, count: int) -> tuple[Value, Value]:
    """The `count` largest entries above `bar` and their flat places, filled up with EMPTY at place 0."""
    graph, picked = blocks.graph, _where(blocks.max(1) > bar)
    entries = blocks.take(picked).reshape(-1)
    kept = _where(entries > bar)
    places = picked.take(kept / BLOCK) * BLOCK + kept.op("Mod", BLOCK)
    values, order = graph.concat([entries.take(kept), np.full(count, EMPTY)]).top(count)
    return values, graph.concat([places, np.zeros(count, np.int64)]).take(order)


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
