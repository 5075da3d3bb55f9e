"""Box geometry in the graph. Boxes are (n, 4) as x1, y1, x2, y2."""

from dataclasses import dataclass

from edgecal.exporters.graph.builder import Value

# Keeps the IoU of two empty boxes at zero.
TINY_AREA = 1e-9


def areas(boxes: Value) -> Value:
    """As a column, (n, 1)."""
    low, high = boxes.split(2, 2, axis=1)
    width, height = (high - low).split(1, 1, axis=1)
    return width * height


@dataclass(frozen=True)
class Overlaps:
    """Of each of some boxes with each of others, as (rows, columns)."""

    iou: Value
    shared: Value
    column_areas: Value
    """(1, columns)."""

    @classmethod
    def of(cls, rows: Value, columns: Value) -> "Overlaps":
        left, top, right, bottom = rows.split(1, 1, 1, 1, axis=1)
        their_left, their_top, their_right, their_bottom = columns.transpose(1, 0).split(1, 1, 1, 1, axis=0)
        width = (right.op("Min", their_right) - left.op("Max", their_left)).op("Relu")
        shared = width * (bottom.op("Min", their_bottom) - top.op("Max", their_top)).op("Relu")
        theirs = areas(columns).reshape(1, -1) + TINY_AREA
        return cls(shared / ((right - left) * (bottom - top) + theirs - shared), shared, theirs)
