"""Finding the convolutions of a YOLO head, and folding its class branch into one matrix per level.

Exporters write the contrastive head as MatMul, Einsum or Conv, with batch norm, scale and bias in
any order. Rather than match each spelling, this feeds the branch unit vectors and reads the matrix
off its answers, then checks on random input that the branch really is that linear map.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper

from edgecal.exporters.graph.editing import Index, attribute, rebuild, runner
from edgecal.exporters.sources.layouts import BOXES, SCORES, Layout

# Large and a power of two, so that the bias costs the probed weights no precision.
_PROBE = 1024.0
_SAME_3X3 = {"pads": [1, 1, 1, 1], "strides": [1, 1], "dilations": [1, 1]}


@dataclass(frozen=True)
class Layer:
    """A convolution's input tensor, its weights (outputs, inputs, k, k) and its bias."""

    input: str
    weights: np.ndarray
    bias: np.ndarray


@dataclass(frozen=True)
class Level:
    classes: Layer
    """The whole class branch from its last activation on, as one 1x1 convolution."""
    box: Layer
    """The last 1x1 convolution: four sides of `bins` logits each."""
    box_stack: tuple[Layer, ...]
    """The 3x3 convolutions with SiLU that lead to `box` and nowhere else, last first."""
    folded: bool


def find_head(layout: Layout) -> list[Level] | None:
    """None if the head is of another kind, such as a quantised one or YOLOX's."""
    grid, index = layout.grid, Index(layout.model)
    if grid is None:
        return None
    nodes = index.ancestors([SCORES, BOXES], stop=lambda node: _is_learnt(index, node))
    lasts = [node for node in nodes if _is_learnt(index, node)]
    pairs = [[n for n in lasts if index.shape(n.output[0])[2:] == level] for level in grid.levels]
    if len(lasts) != 2 * len(pairs) or any(len(pair) != 2 for pair in pairs):
        return None
    starts = [[_linear_start(index, node) for node in pair] for pair in pairs]
    probe = index.between(list({name: None for pair in starts for name in pair}), [SCORES, BOXES])
    if len(probe.graph.input) != len(lasts) or not _is_closed(probe):
        return None
    cut = [
        helper.make_node("Identity", n.input, n.output) if n.op_type == "Sigmoid" else n
        for n in probe.graph.node
    ]
    run = runner(rebuild(probe, nodes=cut))
    zeros = {name: np.zeros(index.shape(name), np.float32) for pair in starts for name in pair}
    random = np.random.default_rng(0)
    noise = {name: random.standard_normal(value.shape, np.float32) for name, value in zeros.items()}
    at_zero, at_noise = run(zeros)[SCORES], run(noise)
    with_first = run(zeros | {pair[0]: noise[pair[0]] for pair in starts})[SCORES]

    levels, first = [], 0
    for pair, names, (height, width) in zip(pairs, starts, grid.levels, strict=True):
        rows = slice(first, first := first + height * width)
        scoring = int(np.array_equal(with_first[rows], at_zero[rows]))
        classes = _read_matrix(run, zeros, names[scoring], rows, at_zero[rows.start])
        box = _layer(index, pair[1 - scoring].output[0])
        if box is None or box.input not in noise or len(box.bias) % 4:
            return None
        expected = _apply(classes, noise)
        centres, strides = (column[rows] for column in grid.anchors())
        boxes = np.tile(centres, 2) + _distances(_apply(box, noise)) * [-1, -1, 1, 1] * strides
        if not (
            np.allclose(at_noise[SCORES][rows], expected, atol=1e-4 * np.abs(expected).max())
            and np.allclose(at_noise[BOXES][rows], boxes, atol=0.05)
        ):
            return None
        own = _layer(index, pair[scoring].output[0])
        plain = own is not None and own.weights.shape == classes.weights.shape
        plain = plain and own is not None and np.allclose(own.weights, classes.weights, atol=1e-5)
        levels.append(Level(classes, box, _box_stack(index, box.input), folded=not plain))
    return levels


def network_nodes(body: Index) -> list[onnx.NodeProto]:
    """The learnt part of a body: all of it, less any decoding of scores and boxes."""
    if BOXES not in body.outputs:
        return body.nodes
    learnt = (node for node in body.nodes if _is_learnt(body, node) or node.op_type == "Gemm")
    return body.ancestors(node.output[0] for node in learnt)


def _is_learnt(index: Index, node: onnx.NodeProto) -> bool:
    """Any convolution but the fixed one that takes the expectation over a side's bins."""
    if not node.op_type.startswith(("Conv", "QLinearConv")):
        return False
    behind = index.made_by(node.input[0], "Transpose", "Reshape")
    return not index.made_by(behind.input[0] if behind else node.input[0], "Softmax")


def _linear_start(index: Index, node: onnx.NodeProto) -> str:
    """Step back over 1x1 convolutions and batch norms, since they fold too."""
    name = node.input[0]
    while len(index.consumers[name]) == 1:
        layer = _layer(index, name)
        if not (index.made_by(name, "BatchNormalization") or (layer and layer.weights.shape[2:] == (1, 1))):
            break
        name = index.producer[name].input[0]
    return name


def _is_closed(model: onnx.ModelProto) -> bool:
    graph = model.graph
    known = {
        "",
        *(x.name for x in (*graph.input, *graph.initializer)),
        *(o for n in graph.node for o in n.output),
    }
    operators = {node.op_type for node in graph.node}
    return all(name in known for node in graph.node for name in node.input) and not any(
        "Quant" in operator or operator in ("ConvInteger", "QLinearConv") for operator in operators
    )


def _layer(index: Index, output: str) -> Layer | None:
    found = index.plain_conv(output)
    return Layer(found[0].input[0], found[1], found[2]) if found else None


def _read_matrix(
    run: Callable[..., dict[str, np.ndarray]],
    zeros: dict[str, np.ndarray],
    name: str,
    rows: slice,
    bias: np.ndarray,
) -> Layer:
    channels, pixels = zeros[name].shape[1], rows.stop - rows.start
    columns = []
    for first in range(0, channels, pixels):
        units = _PROBE * np.eye(channels, pixels, -first, np.float32).reshape(zeros[name].shape)
        columns.append(run(zeros | {name: units})[SCORES][rows][: channels - first])
    weights = (np.concatenate(columns) - bias) / _PROBE
    return Layer(name, weights.T[:, :, None, None], bias)


def _apply(layer: Layer, tensors: dict[str, np.ndarray]) -> np.ndarray:
    x = tensors[layer.input][0]
    return x.reshape(len(x), -1).T @ layer.weights[:, :, 0, 0].T + layer.bias


def _distances(side_logits: np.ndarray) -> np.ndarray:
    sides = side_logits.reshape(len(side_logits), 4, -1)
    if sides.shape[2] == 1:
        return side_logits
    weights = np.exp(sides - sides.max(axis=2, keepdims=True))
    return weights @ np.arange(sides.shape[2]) / weights.sum(axis=2)


def _box_stack(index: Index, name: str) -> tuple[Layer, ...]:
    stack: list[Layer] = []
    while len(stack) < 2 and len(index.consumers[name]) == 1 and (before := index.before_silu(name)):
        layer = _layer(index, before)
        if layer is None or layer.weights.shape[2:] != (3, 3):
            break
        if any(attribute(index.producer[before], key, [1, 1]) != value for key, value in _SAME_3X3.items()):
            break
        stack.append(layer)
        name = layer.input
    return tuple(stack)
