"""Box geometry in the graph. Boxes are (n, 4) as x1, y1, x2, y2."""

from collections.abc import Sequence
from dataclasses import dataclass

from edgecal.exporters.graph.builder import Value

# Keeps the IoU of two empty boxes at zero.
TINY_AREA = 1e-9


def areas(boxes: Value) -> Value:
    """As a column, (n, 1)."""
    return corner_areas(corners(boxes, axis=1))


def corners(boxes: Value, axis: int) -> list[Value]:
    """x1, y1, x2 and y2, from the `axis` that holds them."""
    return boxes.split(1, 1, 1, 1, axis=axis)


def corner_areas(boxes: Sequence[Value]) -> Value:
    left, top, right, bottom = boxes
    return (right - left) * (bottom - top)


def shared_sides(first: Sequence[Value], second: Sequence[Value]) -> tuple[Value, Value]:
    """The width and height that two sets of `corners` share, broadcast. A gap is negative."""
    left, top, right, bottom = zip(first, second, strict=True)
    op = first[0].graph.op
    return op("Min", *right) - op("Max", *left), op("Min", *bottom) - op("Max", *top)


@dataclass(frozen=True)
class Overlaps:
    """Of each of some boxes with each of others, as (rows, columns)."""

    iou: Value
    shared: Value
    column_areas: Value
    """(1, columns)."""

    @classmethod
    def of(cls, rows: Value, columns: Value, signed: bool = False) -> "Overlaps":
        """With `signed`, boxes that do not touch may come out negative, which saves a pass."""
        ours, theirs = corners(rows, axis=1), corners(columns.transpose(1, 0), axis=0)
        width, height = shared_sides(ours, theirs)
        shared = width.op("Relu") * (height if signed else height.op("Relu"))
        column_areas = corner_areas(theirs) + TINY_AREA
        return cls(shared / (corner_areas(ours) + column_areas - shared), shared, column_areas)
