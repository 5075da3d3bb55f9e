"""Recognising what a detector's outputs mean.

Each layout is a function that adds the nodes which turn those outputs into scores (anchors,
classes) and xyxy boxes (anchors, 4). Shapes narrow the choice. Values settle it: a true reading
puts nearly every anchor inside its own box.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from edgecal.exporters.graph.builder import Builder, Value
from edgecal.exporters.graph.editing import Index, opset_of, rebuild, runner
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.identity import Preprocessing

SCORES, BOXES = "edgecal/scores", "edgecal/boxes"
EXPORT_ADVICE = (
    "Export it without NMS: in Ultralytics, a detection model with nms=False and end2end=False; "
    "in the official YOLO-World repository, with --without-nms."
)
_STRIDE_SETS = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32))
_NMS_OPERATORS = ("NonMaxSuppression", "EfficientNMS_TRT")
_YOLOX = Preprocessing(channels="bgr", divisor=1.0, placement="corner")


@dataclass(frozen=True)
class Grid:
    """The anchors of a feature pyramid, finest level first and row by row."""

    input_size: tuple[int, int]
    strides: tuple[int, ...]

    @property
    def levels(self) -> list[tuple[int, int]]:
        return [(self.input_size[0] // stride, self.input_size[1] // stride) for stride in self.strides]

    def anchors(self) -> tuple[np.ndarray, np.ndarray]:
        """Centres (anchors, 2) in pixels, and strides (anchors, 1)."""
        cells = [np.indices(shape)[::-1].reshape(2, -1).T for shape in self.levels]
        strides = np.repeat(self.strides, list(map(len, cells)))[:, None].astype(np.float32)
        return ((np.concatenate(cells) + 0.5) * strides).astype(np.float32), strides


@dataclass(frozen=True)
class Reading:
    name: str
    scores: Value
    boxes: Value
    preprocessing: Preprocessing = Preprocessing()  # noqa: RUF009


@dataclass(frozen=True)
class Layout:
    name: str
    model: onnx.ModelProto
    """The source graph, ending in SCORES and BOXES."""
    grid: Grid
    classes: int
    preprocessing: Preprocessing


def cut_before_nms(model: onnx.ModelProto) -> onnx.ModelProto:
    """End the graph before any NMS, whose score floor would discard what calibration needs."""
    index = Index(model)
    suppressors = [node for node in index.nodes if node.op_type in _NMS_OPERATORS]
    if not suppressors:
        return model
    nms = suppressors[0]
    head = index.ancestors(nms.input[:2], stop=lambda node: node.op_type == "Conv")
    joins = [
        n
        for n in head
        if n.op_type == "Concat" and len(n.input) == 2 and index.made_by(n.input[1], "Sigmoid")
    ]
    if len(joins) == 1:
        return rebuild(model, outputs=list(joins[0].output))
    scores = index.made_by(nms.input[1], "Transpose")
    name = scores.input[0] if scores else nms.input[1]
    if len(suppressors) == 1 and index.made_by(name, "Sigmoid"):
        return rebuild(model, outputs=[name, nms.input[0]])
    raise EdgecalError(
        f"The model has NMS inside, at a place where it cannot be cut off safely. {EXPORT_ADVICE}"
    )


def recognise(model: onnx.ModelProto, image: np.ndarray) -> Layout:
    """`image` is a float frame for the model's one input, with values from 0 to 1."""
    outputs = runner(model)({model.graph.input[0].name: image})
    for strides in _STRIDE_SETS:
        grid = Grid(image.shape[2:], strides)
        graph = Builder("edgecal/layout", opset_of(model))
        for reading in _readings(graph, {name: value.shape for name, value in outputs.items()}, grid):
            ends = {SCORES: reading.scores.name, BOXES: reading.boxes.name}
            decoded = rebuild(model, graph, outputs=list(ends), replace=ends)
            feeds = {model.graph.input[0].name: image * np.float32(255 / reading.preprocessing.divisor)}
            scores, boxes = runner(decoded)(feeds).values()
            if _plausible(scores, boxes, grid):
                return Layout(reading.name, decoded, grid, scores.shape[1], reading.preprocessing)
    shapes = ", ".join(f"{name} {value.shape}" for name, value in outputs.items())
    raise EdgecalError(
        "Expected a detector with one box and one score per class at every anchor; "
        f"the model's outputs are {shapes}. {EXPORT_ADVICE}"
    )


def from_distances(distances: Value, centres: np.ndarray | Value, strides: np.ndarray | Value) -> Value:
    """Left, top, right and bottom distances in strides, as xyxy."""
    doubled = distances.graph.concat([centres, centres], axis=1)
    return distances * [-1.0, -1.0, 1.0, 1.0] * strides + doubled


def _readings(graph: Builder, shapes: dict[str, tuple[int, ...]], grid: Grid) -> Iterator[Reading]:
    centres, strides = grid.anchors()
    anchors = len(centres)
    maps = sorted(shapes, key=lambda name: -shapes[name][-1] if shapes[name] else 0)
    if [shapes[name][2:] for name in maps] == grid.levels:
        width = shapes[maps[0]][1]
        rows = graph.concat([graph.value(name).reshape(width, -1) for name in maps], axis=1).transpose(1, 0)
        boxes = from_distances(rows.slice(width - 4, width, axis=1), centres, strides)
        yield Reading("YOLO-World maps", rows.slice(0, width - 4, axis=1).op("Sigmoid"), boxes)
    if not all(len(shape) == 3 and anchors in shape[1:] for shape in shapes.values()):
        return
    tables = [_by_anchor(graph.value(name), shape, anchors) for name, shape in shapes.items()]
    if len(tables) == 2:
        yield from _separate_outputs(tables, centres, strides)
    elif len(tables) == 1 and tables[0][1] > 4:
        rows, width = tables[0]
        place = rows.slice(0, 4, axis=1)
        if next(iter(shapes.values()))[2] == anchors:
            yield Reading("Ultralytics", rows.slice(4, width, axis=1), place)
            yield Reading("Ultralytics", rows.slice(4, width, axis=1), _from_centres(place))
        elif width > 5:
            scores = rows.slice(5, width, axis=1) * rows.slice(4, 5, axis=1)
            middle = place.slice(0, 2, axis=1) * strides + (centres - strides / 2)
            placed = graph.concat([middle, place.slice(2, 4, axis=1).op("Exp") * strides], axis=1)
            yield Reading("YOLOX", scores, _from_centres(place), _YOLOX)
            yield Reading("YOLOX", scores, _from_centres(placed), _YOLOX)


def _separate_outputs(
    tables: Sequence[tuple[Value, int]], centres: np.ndarray, strides: np.ndarray
) -> Iterator[Reading]:
    # With four classes the two outputs have one shape, so both orders get their turn.
    for (scores, _), (place, width) in (tables, tables[::-1]):
        if width == 4:
            yield Reading("YOLO-World", scores, place)
            yield Reading("YOLO-World", scores, _from_centres(place))
            yield Reading("YOLO-World distances", scores, from_distances(place, centres, strides))


def _by_anchor(output: Value, shape: tuple[int, ...], anchors: int) -> tuple[Value, int]:
    table = output.reshape(*shape[1:])
    return (table.transpose(1, 0), shape[1]) if shape[2] == anchors else (table, shape[2])


def _from_centres(boxes: Value) -> Value:
    centre, half = boxes.slice(0, 2, axis=1), boxes.slice(2, 4, axis=1) * 0.5
    return boxes.graph.concat([centre - half, centre + half], axis=1)


def _plausible(scores: np.ndarray, boxes: np.ndarray, grid: Grid) -> bool:
    centres, strides = grid.anchors()
    reach = np.hstack([centres - boxes[:, :2], boxes[:, 2:] - centres])
    # YOLOX may put a box a cell or two from its anchor. No head reaches several frames away.
    near = (reach > -2 * strides).all(axis=1) & (reach < 4 * max(*grid.input_size, 512)).all(axis=1)
    upright = (boxes[:, 2:] >= boxes[:, :2]).all(axis=1)
    return bool((near & upright).mean() > 0.97 and scores.min() >= -1e-6 and scores.max() <= 1 + 1e-6)
