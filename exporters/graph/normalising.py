"""Giving any ONNX file the plain form that the rest of the export relies on."""

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from edgecal.exporters.graph.builder import Builder, tensor_info
from edgecal.exporters.graph.editing import Index, copy_node, dimensions, opset_of, rebuild

_HALF_TYPES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
# The input that holds a shape, with the batch first.
_SHAPE_INPUTS = {"Reshape": 1, "Expand": 1, "Resize": 3}
_COMBINING = ("Add", "Sub", "Mul", "Div", "Min", "Max", "Where", "MatMul", "Einsum", "Concat")


def normalise(model: onnx.ModelProto) -> onnx.ModelProto:
    """Sorted, in float32, without functions or dead nodes, and with unique names that are none of ours."""
    loaded = ir.from_proto(model)
    ir.passes.Sequential(
        passes.InlinePass(),
        # Old exporters list every weight as an input too.
        passes.RemoveInitializersFromInputsPass(),
        passes.TopologicalSortPass(),
        passes.RemoveUnusedNodesPass(),
    )(loaded)
    for graph in loaded.graphs():
        _to_float32(graph)
        results = [value for node in graph for value in node.outputs]
        for named in (*graph.inputs, *list(graph.initializers.values()), *results, *graph):
            if named.name and ("/" not in named.name or named.name.startswith("edgecal")):
                named.name = f"/{named.name}"
    return ir.to_proto(passes.NameFixPass()(loaded).model)


def own_name(name: str) -> str:
    """A tensor's name as the user's file has it."""
    return name.removeprefix("/")


def _to_float32(graph: ir.Graph) -> None:
    def widened(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        return ir.tensor(tensor.numpy().astype(np.float32), name=tensor.name)

    results = [value for node in graph for value in node.outputs]
    for value in (*graph.inputs, *graph.initializers.values(), *results):
        if value.const_value is not None and value.const_value.dtype in _HALF_TYPES:
            value.const_value = widened(value.const_value)
        if value.dtype in _HALF_TYPES:
            value.dtype = ir.DataType.FLOAT
    for node in graph:
        for name, setting in list(node.attributes.items()):
            if setting.type == ir.AttributeType.TENSOR and setting.value.dtype in _HALF_TYPES:
                node.attributes[name] = ir.AttrTensor(name, widened(setting.value))
            elif node.op_type == "Cast" and name == "to" and setting.value in _HALF_TYPES:
                node.attributes[name] = ir.AttrInt64(name, ir.DataType.FLOAT)


def with_batch_of_one(model: onnx.ModelProto) -> onnx.ModelProto:
    """A simplified model without the batch size of its first input, which exporters copy into constants.

    This goes by appearances, so the caller must compare the results.
    """
    index, graph = Index(model), Builder("edgecal/single", opset_of(model))
    image, *others = model.graph.input
    batch, *frame = dimensions(image)

    def single(node: onnx.NodeProto, place: int, name: str) -> str:
        is_shape = _SHAPE_INPUTS.get(node.op_type) == place
        if name not in index.constants or not (is_shape or node.op_type in _COMBINING):
            return name
        value = index.constant(name)
        if is_shape and len(value) and value[0] % batch == 0:
            return graph.constant([value[0] // batch, *value[1:]]).name
        if value.ndim >= 3 and len(value) == batch and (value == value[0]).all():
            return graph.constant(value[:1]).name
        return name

    nodes = [
        copy_node(node, [single(node, *entry) for entry in enumerate(node.input)], list(node.output))
        for node in index.nodes
    ]
    inputs = [tensor_info(image.name, (1, *frame)), *others]
    return rebuild(model, graph, nodes=nodes, inputs=inputs, outputs=index.outputs)
