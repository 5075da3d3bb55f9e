"""Box geometry in the graph. Boxes are (n, 4) as x1, y1, x2, y2."""

from edgecal.exporters.builder import Value

# Keeps the IoU of two empty boxes at zero.
TINY_AREA = 1e-9


def areas(boxes: Value) -> Value:
    sides = boxes.slice(2, 4, axis=1) - boxes.slice(0, 2, axis=1)
    return sides.take(0, axis=1) * sides.take(1, axis=1)


def intersections(rows: Value, columns: Value) -> Value:
    """The area that each of `rows` shares with each of `columns`, as (rows, columns)."""
    graph = rows.graph
    ours = graph.ops("Split", 4, rows, [1] * 4, axis=1)
    theirs = graph.ops("Split", 4, columns.transpose(1, 0), [1] * 4, axis=0)
    width, height = (
        (ours[axis + 2].op("Min", theirs[axis + 2]) - ours[axis].op("Max", theirs[axis])).op("Relu")
        for axis in (0, 1)
    )
    return width * height


def ious(shared: Value, row_areas: Value, column_areas: Value) -> Value:
    return shared / ((row_areas + TINY_AREA).unsqueeze(1) + column_areas - shared)
