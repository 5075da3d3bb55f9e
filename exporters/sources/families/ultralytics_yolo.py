"""Whatever Ultralytics exports: one output with a column per anchor, holding its box and then its scores."""

from collections.abc import Iterator, Sequence

from edgecal.exporters.sources.family import Family, Output, Reading
from edgecal.exporters.sources.layouts import Grid, from_centres
from edgecal.runtime.formats.identity import Preprocessing


def _readings(outputs: Sequence[Output], grid: Grid) -> Iterator[Reading]:
    table = outputs[0].by_anchor(grid.count)
    if len(outputs) == 1 and table and outputs[0].shape[2] == grid.count and table.shape[1] > 4:
        boxes, scores = table.value.slice(0, 4, axis=1), table.value.slice(4, table.shape[1], axis=1)
        # With nms=True it gives corners, and otherwise centres and sizes.
        yield Reading("Ultralytics", scores, boxes)
        yield Reading("Ultralytics", scores, from_centres(boxes))


FAMILY = Family(preprocessing=Preprocessing(), readings=_readings)
