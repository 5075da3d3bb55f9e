"""YOLOX: one output with a row per anchor, holding its box, its objectness and its class scores."""

from collections.abc import Iterator, Sequence

from edgecal.exporters.sources.family import Family, Output, Reading
from edgecal.exporters.sources.layouts import Grid, from_centres
from edgecal.runtime.formats.identity import Preprocessing


def _readings(outputs: Sequence[Output], grid: Grid) -> Iterator[Reading]:
    table = outputs[0].by_anchor(grid.count)
    if len(outputs) == 1 and table and outputs[0].shape[2] != grid.count and table.shape[1] > 5:
        rows = table.value
        scores = rows.slice(5, table.shape[1], axis=1) * rows.slice(4, 5, axis=1)
        yield Reading("YOLOX", scores, from_centres(rows.slice(0, 4, axis=1)))
        # By default its exporter leaves out the decoding: offsets within the cell, and log sizes.
        centres, strides = grid.anchors()
        middles = rows.slice(0, 2, axis=1) * strides + (centres - strides / 2)
        sizes = rows.slice(2, 4, axis=1).op("Exp") * strides
        yield Reading("YOLOX", scores, from_centres(rows.graph.concat([middles, sizes], axis=1)))


FAMILY = Family(
    preprocessing=Preprocessing(channels="bgr", divisor=1.0, placement="corner"), readings=_readings
)
