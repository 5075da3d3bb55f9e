"""Turning an exported model into one whose only input is the image."""

import msgspec
import numpy as np
import onnx
from onnx import helper, numpy_helper

from edgecal.exporters.deploy.options import FrozenOptions
from edgecal.exporters.graph.builder import Builder, tensor_info
from edgecal.exporters.graph.editing import Index, copy_node, dimensions, opset_of, rebuild
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats import spec as tensors
from edgecal.runtime.formats.spec import ModelSpec
from edgecal.runtime.inference.inputs import input_values

_KEPT_OUTPUTS = (tensors.DETECTIONS, tensors.COUNT, tensors.SETTLED)


def freeze(
    model: onnx.ModelProto, spec: ModelSpec, options: FrozenOptions
) -> tuple[onnx.ModelProto, ModelSpec]:
    if spec.profile.separate_tail:
        raise EdgecalError("Frozen models are for other runtimes: export one for the cpu or tensorrt target.")
    graph = Builder()
    values = input_values(spec, options.threshold, options.frame_size)
    graph.constants = [numpy_helper.from_array(value, name) for name, value in values.items()]
    image = [info for info in model.graph.input if info.name == tensors.IMAGE]
    outputs = [info for info in model.graph.output if info.name in _KEPT_OUTPUTS]
    model = rebuild(model, graph, inputs=image, outputs=outputs)
    if options.batch > 1:
        model = _in_batches(model, options.batch)
    if options.input_format == "float":
        model = _with_float_input(model, spec)
    return model, msgspec.structs.replace(spec, frozen=True, regressor=None, **vars(options))


def _in_batches(model: onnx.ModelProto, batch: int) -> onnx.ModelProto:
    """The body takes the whole batch at once; each frame gets its own copy of the tail."""
    index, graph = Index(model), Builder("edgecal/batch", opset_of(model))
    tail = [node for node in index.nodes if node.name.startswith(tensors.TAIL_NODES)]
    own = {name for node in tail for name in node.output}
    shared = {name for node in tail for name in node.input if name in index.producer and name not in own}
    body = [
        _any_batch(node, index, graph) for node in index.nodes if not node.name.startswith(tensors.TAIL_NODES)
    ]
    for item in range(batch):
        renamed = {name: f"{name}#{item}" for name in own}
        for name in sorted(shared):
            # A head that was left as it is ends in rows of anchors, without a batch axis.
            rows = index.shape(name)[0]
            renamed[name] = graph.value(name).slice(item * rows, (item + 1) * rows).name
        for node in tail:
            graph.nodes.append(
                copy_node(node, [renamed.get(x, x) for x in node.input], [renamed[x] for x in node.output])
            )
    for info in model.graph.output:
        joined = graph.concat([graph.value(f"{info.name}#{item}") for item in range(batch)])
        dtype = helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type).type
        graph.output(info.name, joined, (batch, *dimensions(info)[1:]), dtype)
    image = tensor_info(tensors.IMAGE, (batch, *dimensions(model.graph.input[0])[1:]), np.uint8)
    return rebuild(model, graph, nodes=body, inputs=[image], outputs=graph.outputs)


def _any_batch(node: onnx.NodeProto, index: Index, graph: Builder) -> onnx.NodeProto:
    """In a Reshape, 0 copies the batch size where exporters wrote 1."""
    if node.op_type != "Reshape" or node.input[1] not in index.constants:
        return node
    first, *rest = index.constant(node.input[1]).tolist()
    if first != 1:
        return node
    return helper.make_node("Reshape", [node.input[0], graph.constant([0, *rest]).name], node.output)


def _with_float_input(model: onnx.ModelProto, spec: ModelSpec) -> onnx.ModelProto:
    graph = Builder("edgecal/float", opset_of(model))
    batch, height, width, _ = dimensions(model.graph.input[0])
    planes = graph.input(tensors.IMAGE, (batch, 3, height, width))
    preprocessing = spec.identity.preprocessing
    bgr = planes.take([2, 1, 0], axis=1) if preprocessing.channels == "rgb" else planes
    frame = (bgr * preprocessing.divisor).transpose(0, 2, 3, 1)
    if not spec.profile.fixed_shapes:
        frame = frame.op("Round").clip(0, 255).cast(np.uint8)
    nodes = [
        copy_node(node, [frame.name], list(node.output)) if tensors.IMAGE in node.input else node
        for node in model.graph.node
    ]
    return rebuild(model, graph, nodes=nodes, inputs=[])
