"""The one form that every source graph is given: scores (anchors, classes) and xyxy boxes (anchors, 4)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from edgecal.exporters.graph.builder import Builder, Value
from edgecal.exporters.graph.editing import Index, attribute, attributes, copy_node, opset_of, rebuild
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.identity import Preprocessing

SCORES, BOXES = "edgecal/scores", "edgecal/boxes"
CLASS_LOGITS = "edgecal/logits"


@dataclass(frozen=True)
class Grid:
    """The anchors of a feature pyramid, finest level first and row by row."""

    input_size: tuple[int, int]
    strides: tuple[int, ...]

    @property
    def levels(self) -> list[tuple[int, int]]:
        return [(self.input_size[0] // stride, self.input_size[1] // stride) for stride in self.strides]

    @property
    def count(self) -> int:
        return sum(height * width for height, width in self.levels)

    def anchors(self) -> tuple[np.ndarray, np.ndarray]:
        """Centres (anchors, 2) in pixels, and strides (anchors, 1)."""
        cells = [np.indices(shape)[::-1].reshape(2, -1).T for shape in self.levels]
        strides = np.repeat(self.strides, list(map(len, cells)))[:, None].astype(np.float32)
        return ((np.concatenate(cells) + 0.5) * strides).astype(np.float32), strides


@dataclass(frozen=True)
class Layout:
    name: str
    model: onnx.ModelProto
    """The source graph, from pixels over `preprocessing.divisor` to SCORES and BOXES."""
    grid: Grid | None
    """None if a box may lie anywhere."""
    anchors: int
    classes: int
    preprocessing: Preprocessing
    has_logits: bool = False
    """Whether SCORES is the sigmoid of a tensor named CLASS_LOGITS."""


def from_distances(distances: Value, centres: np.ndarray | Value, strides: np.ndarray | Value) -> Value:
    """Left, top, right and bottom distances in strides, as xyxy."""
    doubled = distances.graph.concat([centres, centres], axis=1)
    return distances * [-1.0, -1.0, 1.0, 1.0] * strides + doubled


def from_centres(boxes: Value) -> Value:
    """Centres and sizes, as xyxy."""
    centre, half = boxes.slice(0, 2, axis=1), boxes.slice(2, 4, axis=1) * 0.5
    return boxes.graph.concat([centre - half, centre + half], axis=1)


def by_anchor(maps: Sequence[Value]) -> Value:
    """Maps of (batch, channels, height, width) as one row per anchor, for any count of channels."""
    columns = maps[0].graph.concat([x.reshape(0, 0, -1) for x in maps], axis=2)
    return columns.transpose(0, 2, 1).op("Flatten", axis=2)


def decode_maps(
    logits: Sequence[Value], sides: Sequence[Value], bins: int, grid: Grid
) -> tuple[Value, Value]:
    """A YOLO head's maps as class logits and boxes. A side is a distance, or logits over `bins` of them."""
    distances = by_anchor(sides)
    if bins > 1:
        chances = distances.reshape(-1, bins).op("Softmax", axis=-1)
        distances = (chances @ np.arange(bins, dtype=np.float32)[:, None]).reshape(-1, 4)
    return by_anchor(logits), from_distances(distances, *grid.anchors())


def standardise(model: onnx.ModelProto, preprocessing: Preprocessing) -> onnx.ModelProto:
    """Put the mean and deviation in front of the model's first input, inside its convolution if possible."""
    mean, deviation = np.reshape([preprocessing.mean, preprocessing.deviation], (2, 1, 3, 1, 1))
    if not mean.any() and (deviation == 1).all():
        return model
    index, graph = Index(model), Builder("edgecal/standardise", opset_of(model))
    image = graph.value(model.graph.input[0].name)
    first = index.only_reader(image.name, "Conv")
    convolution = index.plain_conv(first.output[0]) if first else None
    # Padding is zero after the mean is taken away, so a padded convolution cannot absorb that.
    if first and convolution and not any(attribute(first, "pads", [])) and not attribute(first, "auto_pad"):
        kernel = convolution[1] / deviation
        folded = image.op(
            "Conv", kernel, convolution[2] - (kernel * mean).sum((1, 2, 3)), **attributes(first)
        )
        return rebuild(model, graph, replace={first.output[0]: folded.name})
    standard = ((image - mean) / deviation).name
    nodes = [
        copy_node(node, [standard if x == image.name else x for x in node.input], list(node.output))
        for node in index.nodes
    ]
    return rebuild(model, graph, nodes=nodes)


def require_finite(outputs: Mapping[str, np.ndarray], model: str) -> None:
    if not all(np.isfinite(value).all() for value in outputs.values()):
        raise EdgecalError(
            f"{model} gives NaN or infinity on a test image, so its weights or its export are damaged. "
            "Export it again, in FP32, from a checkpoint that works."
        )
