"""The layers that INT8 can speed up: convolutions, and a transformer's linear layers."""

from dataclasses import dataclass

import numpy as np
import onnx

from edgecal.exporters.graph.editing import Index, attribute
from edgecal.exporters.sources.head import network_nodes
from edgecal.runtime.formats.spec import IMAGE

# Writing and activating one output costs about as much as this many multiplications.
_WORK_PER_OUTPUT = 50


@dataclass(frozen=True)
class Layer:
    node: onnx.NodeProto
    shape: tuple[int, ...]
    """Of the weights, with the output channels first."""
    output_axis: int
    """Where the stored weights have their output channels."""
    work: float
    """In multiplications."""

    @property
    def input(self) -> str:
        return self.node.input[0]

    @property
    def is_convolution(self) -> bool:
        return self.node.op_type == "Conv"

    def weights(self, index: Index) -> np.ndarray:
        return np.moveaxis(index.constant(self.node.input[1]), self.output_axis, 0)

    def as_stored(self, weights: np.ndarray) -> np.ndarray:
        return np.moveaxis(weights, 0, self.output_axis)


def find_layers(index: Index) -> dict[str, Layer]:
    """Those with constant weights and bias, by the name of their output."""
    layers = {}
    for node in image_nodes(index):
        learnt = len(node.input) == 3 and set(node.input[1:]) <= index.constants.keys()
        if not (learnt and (node.op_type == "Conv" or _is_plain_gemm(node))):
            continue
        axis = 0 if node.op_type == "Conv" or attribute(node, "transB", 0) else 1
        shape = list(index.constants[node.input[1]].dims)
        shape.insert(0, shape.pop(axis))
        if list(index.constants[node.input[2]].dims) == shape[:1]:
            outputs = np.prod(index.shape(node.output[0]), dtype=float)
            work = max(outputs, 1) * (np.prod(shape[1:]) + _WORK_PER_OUTPUT)
            layers[node.output[0]] = Layer(node, tuple(shape), axis, float(work))
    return layers


def image_nodes(index: Index) -> list[onnx.NodeProto]:
    """The learnt nodes that see the image, and not only the prompts: those worth a lower precision."""
    seeing = {node.output[0] for node in descendants(index, {IMAGE})}
    return [node for node in network_nodes(index) if node.output[0] in seeing]


def descendants(index: Index, names: set[str]) -> list[onnx.NodeProto]:
    """The nodes whose results depend on `names`, in graph order."""
    reached, nodes = set(names), []
    for node in index.nodes:
        if reached.intersection(node.input):
            reached.update(node.output)
            nodes.append(node)
    return nodes


def _is_plain_gemm(node: onnx.NodeProto) -> bool:
    usual = {"transA": 0, "alpha": 1.0, "beta": 1.0}
    return node.op_type == "Gemm" and all(attribute(node, key, x) == x for key, x in usual.items())
