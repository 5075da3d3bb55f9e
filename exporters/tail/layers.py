"""The last layers of a YOLO head, as products on rows of pixels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from edgecal.exporters.graph.builder import Builder, Value
from edgecal.exporters.sources.head import Layer, Level
from edgecal.exporters.sources.layouts import Grid, from_distances
from edgecal.exporters.tail.candidates import ScoreTable
from edgecal.runtime.formats.spec import EMPTY


@dataclass(frozen=True)
class ClassProduct:
    """One level's class branch. With live prompts, the graph computes its weights."""

    weights: np.ndarray | Value
    """(channels, classes)."""
    bias: np.ndarray | Value
    classes: int

    @classmethod
    def of(cls, level: Level) -> "ClassProduct":
        return cls(_as_matrix(level.classes), level.classes.bias, len(level.classes.bias))

    def widened(self, classes: int) -> "ClassProduct":
        """With classes added that never score."""
        extra = classes - self.classes
        if not extra:
            return self
        if isinstance(self.weights, Value) and isinstance(self.bias, Value):
            return ClassProduct(
                self.weights.op("Pad", [0, 0, 0, extra]), self.bias.op("Pad", [0, extra], EMPTY), classes
            )
        weights = np.pad(np.asarray(self.weights), [(0, 0), (0, extra)])
        return ClassProduct(
            weights, np.pad(np.asarray(self.bias), (0, extra), constant_values=EMPTY), classes
        )

    def __call__(self, rows: Value) -> Value:
        return rows.op("Gemm", self.weights, self.bias)


def head_inputs(levels: Sequence[Level], sparse: bool) -> list[str]:
    """The tensors that the candidates are computed from, and so where the body ends."""
    boxes = [(level.box_stack[-1] if sparse and level.box_stack else level.box).input for level in levels]
    return list(dict.fromkeys([*(level.classes.input for level in levels), *boxes]))


def dense_table(
    graph: Builder,
    levels: Sequence[Level],
    products: Sequence[ClassProduct],
    grid: Grid,
    halves: Mapping[str, Value] | None = None,
) -> ScoreTable:
    """Every anchor gets its logits, and only the chosen ones a box.

    `halves` has the head's inputs in FP16, for a class product at that precision. Boxes stay FP32.
    """
    dtype = np.float16 if halves else np.float32

    def columns(layer: Layer) -> Value:
        """(channels, pixels), as the map lies in memory."""
        features = halves[layer.input] if halves else graph.value(layer.input)
        return features.reshape(layer.weights.shape[1], -1)

    def at_precision(x: np.ndarray | Value) -> np.ndarray | Value:
        if isinstance(x, Value):
            return x.cast(dtype) if halves else x
        return x.astype(dtype)

    def boxes_at(anchors: Value) -> Value:
        first, sides = 0, None
        for level, (height, width) in zip(levels, grid.levels, strict=True):
            pixels = (anchors - first).op("Max", 0).op("Min", height * width - 1)
            features = columns(level.box).take(pixels, axis=1)
            features = features.cast() if halves else features
            own = features.op("Gemm", _as_matrix(level.box), level.box.bias, transA=1)
            sides = own if sides is None else (anchors < first).unsqueeze(1).where(sides, own)
            first += height * width
        assert sides is not None
        centres, strides = (graph.constant(column).take(anchors) for column in grid.anchors())
        return from_distances(expected_distances(sides, levels[0].box), centres, strides)

    logits = [
        columns(level.classes).op("Gemm", at_precision(product.weights), at_precision(product.bias), transA=1)
        for level, product in zip(levels, products, strict=True)
    ]
    anchors = sum(height * width for height, width in grid.levels)
    return ScoreTable(graph.concat(logits), anchors, products[0].classes, boxes_at, dtype=dtype)


def dense_outputs(graph: Builder, levels: Sequence[Level], grid: Grid) -> tuple[Value, Value]:
    """The class logits and the box of every anchor."""
    logits, sides = (
        graph.concat([convolve_rows(pixel_rows(graph, layer), layer) for layer in layers])
        for layers in ([level.classes for level in levels], [level.box for level in levels])
    )
    return logits, from_distances(expected_distances(sides, levels[0].box), *grid.anchors())


def pixel_rows(graph: Builder, layer: Layer) -> Value:
    return graph.value(layer.input).transpose(0, 2, 3, 1).reshape(-1, layer.weights.shape[1])


def convolve_rows(rows: Value, layer: Layer) -> Value:
    """A convolution on rows that hold each pixel's window, position by position."""
    return rows.op("Gemm", _as_matrix(layer), layer.bias)


def expected_distances(sides: Value, box: Layer) -> Value:
    bins = len(box.bias) // 4
    if bins == 1:
        return sides
    steps = np.arange(bins, dtype=np.float32)[:, None]
    return (sides.reshape(-1, bins).op("Softmax", axis=-1) @ steps).reshape(-1, 4)


def _as_matrix(layer: Layer) -> np.ndarray:
    return layer.weights.transpose(2, 3, 1, 0).reshape(-1, len(layer.bias))
