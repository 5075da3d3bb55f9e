"""Winograd's minimal filtering (Lavin and Gray, 2016) down the columns of a map, in plain operators.

F(4, 3) gives four output rows of a 3x3 convolution from six 1x3 convolutions instead of twelve. A map
travels between layers as four phases, where phase p holds rows p, p + 4, p + 8... The transforms are then
sums of whole phases, and every node stays in the blocked layout of ONNX Runtime's convolutions.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from edgecal.exporters.graph.builder import Builder, Value
from edgecal.exporters.graph.editing import Index, attribute, attributes, opset_of, rebuild

PHASES = 4
# In narrower layers the transforms cost more than the products that they save.
FEWEST_CHANNELS = 48
# In multiplications. A smaller layer's many short steps are spent waiting on the other threads.
LEAST_WORK = 120e6
# On a smaller map the larger weights cost more memory and time to read than they are worth.
_FEWEST_PIXELS = 800
# From a kernel's three rows to its values at 0, 1, -1, 2, -2 and infinity.
_KERNEL_TRANSFORM = np.array(
    [
        [1 / 4, 0, 0],
        [-1 / 6, -1 / 6, -1 / 6],
        [-1 / 6, 1 / 6, -1 / 6],
        [1 / 24, 1 / 12, 1 / 6],
        [1 / 24, -1 / 12, 1 / 6],
        [0, 0, 1],
    ]
)
# Scaled so, the products can be formed and mixed by steps that multiply only one of their two terms.
_KERNEL_SCALES = np.array([[-5], [1], [4], [-3], [48], [-5]])
_POINTWISE = ("Add", "Mul", "Sigmoid", "Relu")


@dataclass(frozen=True)
class _Phase:
    """Every n-th row of a map."""

    value: Value
    channels: int

    def __add__(self, other: "_Phase") -> "_Phase":
        return _Phase(self.value + other.value, self.channels)

    def __sub__(self, other: "_Phase") -> "_Phase":
        return -1 * other + self

    def __rmul__(self, factor: float) -> "_Phase":
        # Unlike Mul and Sub, this keeps the blocked layout and fuses with the sum that follows.
        ones, zeros = np.ones(self.channels), np.zeros(self.channels)
        scaled = self.value.op("BatchNormalization", factor * ones, zeros, zeros, ones, epsilon=0.0)
        return _Phase(scaled, self.channels)

    def filtered(self, taps: Sequence[float], **settings: Sequence[int]) -> "_Phase":
        """Each channel on its own, down the columns."""
        kernel = np.tile(np.reshape(taps, (1, 1, -1, 1)), (self.channels, 1, 1, 1)).astype(np.float32)
        return _Phase(self.value.op("Conv", kernel, group=self.channels, **settings), self.channels)

    def convolved(self, row: np.ndarray, bias: np.ndarray | None = None, stride: int = 1) -> "_Phase":
        """By one row of a kernel: (outputs, inputs, 3)."""
        parameters = [row[:, :, None]] if bias is None else [row[:, :, None], bias]
        return _Phase(self.value.op("Conv", *parameters, pads=[0, 1, 0, 1], strides=[1, stride]), len(row))


def winograd_convolutions(model: onnx.ModelProto, any_size: bool = False) -> onnx.ModelProto:
    """Rewrite the large 3x3 convolutions of a model with fixed shapes, and the layers between them."""
    index, graph = Index(model), Builder("edgecal/winograd", opset_of(model))
    maps, joined = _Maps(index, graph), {}
    for node in index.nodes:
        name = node.output[0]
        if phases := _in_phases(node, maps, any_size):
            maps.phases[name] = phases
            # Those that no whole-map node reads are dropped again.
            joined[name] = _interleaved(phases, index.shape(name)).name
    return rebuild(model, graph, replace=joined)


class _Maps:
    """The maps that exist as phases so far: four of them, or two after a convolution of stride 2."""

    def __init__(self, index: Index, graph: Builder) -> None:
        self.index, self.graph = index, graph
        self.phases: dict[str, list[_Phase]] = {}

    def can_split(self, name: str) -> bool:
        shape = self.index.shape(name)
        is_map = len(shape) == 4 and all(shape[1:]) and name not in self.index.constants
        return is_map and shape[2] % PHASES == 0

    def split(self, name: str) -> list[_Phase]:
        coarse = self.phases.get(name) or [_Phase(self.graph.value(name), self.index.shape(name)[1])]
        step = PHASES // len(coarse)
        if step > 1:
            self.phases[name] = [_every(part, step, first) for first in range(step) for part in coarse]
        return self.phases[name]


def _in_phases(node: onnx.NodeProto, maps: _Maps, any_size: bool) -> list[_Phase] | None:
    """The node's result as phases, or None to leave the node as it is."""
    index, shape = maps.index, maps.index.shape(node.output[0])
    inputs = list(node.input[:1] if node.op_type == "Conv" else node.input)
    if not inputs or not all(map(maps.can_split, inputs)):
        return None
    arrives_split = any(name in maps.phases for name in inputs)
    if convolution := index.plain_conv(node.output[0]):
        _, weights, bias = convolution
        geometry = conv_geometry(node, weights)
        pixels = np.prod(shape[2:])
        is_large = any_size or (
            pixels >= _FEWEST_PIXELS and (arrives_split or weights.size * pixels >= LEAST_WORK)
        )
        if geometry == (3, 1) and is_large and min(weights.shape[:2]) >= FEWEST_CHANNELS:
            return _stride_1(maps.split(inputs[0]), weights, bias)
        if geometry == (3, 2) and is_large and arrives_split:
            return _stride_2(maps.split(inputs[0]), weights, bias)
        row_by_row = geometry == (1, 1)
    elif node.op_type == "Concat":
        row_by_row = attribute(node, "axis") == 1
    else:
        row_by_row = node.op_type in _POINTWISE and all(index.shape(name) == shape for name in inputs)
    if not (row_by_row and arrives_split):
        return None
    parameters = [maps.graph.value(name) for name in node.input[len(inputs) :]]
    return [
        _Phase(
            maps.graph.op(node.op_type, *(x.value for x in parts), *parameters, **attributes(node)), shape[1]
        )
        for parts in zip(*map(maps.split, inputs), strict=True)
    ]


def conv_geometry(node: onnx.NodeProto, weights: np.ndarray) -> tuple[int, int] | None:
    """The side and stride of a square kernel that is padded by half its side."""
    side, stride = weights.shape[2], attribute(node, "strides", [1, 1])[0]
    usual = (
        weights.shape[2:] == (side, side)
        and attribute(node, "strides", [1, 1]) == [stride, stride]
        and attribute(node, "pads", [0] * 4) == [side // 2] * 4
        and attribute(node, "dilations", [1, 1]) == [1, 1]
    )
    return (side, stride) if usual else None


def _stride_1(x: Sequence[_Phase], weights: np.ndarray, bias: np.ndarray) -> list[_Phase]:
    """F(4, 3). A tile's six input rows are the last phase of the tile above, its own four, and the next."""
    kernels = np.tensordot(_KERNEL_SCALES * _KERNEL_TRANSFORM, weights, (1, 2)).astype(np.float32)
    at_zero = x[3].filtered([-4 / 5, -1 / 5], pads=[1, 0, 0, 0]) + x[1]
    at_1, at_minus_1 = _lifted(-4 * x[1] + x[3], -4 * x[0] + x[2], 1, -1 / 2)
    at_2, at_minus_2 = _lifted(x[3] - x[1], x[2] - x[0], 2, -1 / 4)
    at_infinity = x[0].filtered([-4 / 5, -1 / 5], pads=[0, 0, 1, 0]) + x[2]
    # Let S1 and D1 be the sum and difference of the products at 1 and -1, and S2 and D2 those at 2 and -2.
    # The product at 1 enters each output once, so it carries the bias.
    s1, d1 = _lifted(at_1.convolved(kernels[1], bias), at_minus_1.convolved(kernels[2]), -1 / 2, 1)
    minus_3_s2, six_d2 = _lifted(at_2.convolved(kernels[3]), at_minus_2.convolved(kernels[4]), 1 / 4, -2)
    d1_plus_2_d2, d1_plus_8_d2 = _lifted(d1, six_d2, 1 / 3, 1)
    s1_plus_4_s2, s1_plus_s2 = _lifted(s1, minus_3_s2, -4 / 3, 1)
    return [
        at_zero.convolved(kernels[0]) + s1_plus_s2,
        d1_plus_2_d2,
        s1_plus_4_s2,
        at_infinity.convolved(kernels[5]) + d1_plus_8_d2,
    ]


def _lifted(a: _Phase, b: _Phase, first: float, second: float) -> tuple[_Phase, _Phase]:
    """Two mixtures of two phases. Each step overwrites its addend, so none allocates or copies."""
    mixed = first * b + a
    return mixed, second * mixed + b


def _stride_2(x: Sequence[_Phase], weights: np.ndarray, bias: np.ndarray) -> list[_Phase]:
    """F(2, 2) on the odd rows, which meet the top and the bottom of the kernel: five products for six."""
    top, middle, bottom = weights.transpose(2, 0, 1, 3)
    shared = x[1].convolved(top + bottom, bias, stride=2)
    above = x[3].filtered([1, 0], pads=[1, 0, 0, 0])
    return [
        (above - x[1]).convolved(top, stride=2) + (x[0].convolved(middle, stride=2) + shared),
        (x[3] - x[1]).convolved(bottom, stride=2) + (x[2].convolved(middle, stride=2) + shared),
    ]


def _every(phase: _Phase, step: int, first: int) -> _Phase:
    if first == 0:
        return phase.filtered([1], strides=[step, 1])
    return phase.filtered([0, 1], strides=[step, 1], dilations=[first, 1])


def _interleaved(phases: Sequence[_Phase], shape: tuple[int, ...]) -> Value:
    """The whole map. With the channels last, leaving and entering the blocked layout do the transposing."""
    _, channels, height, width = shape
    rows = [phase.value.transpose(0, 2, 3, 1).reshape(0, 0, -1) for phase in phases]
    return rows[0].graph.concat(rows, 2).reshape(0, height, width, channels).transpose(0, 3, 1, 2)
