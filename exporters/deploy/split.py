"""Cutting the tail off an exported model, for a backend that runs only the network."""

import onnx

from edgecal.exporters.graph.builder import tensor_info
from edgecal.exporters.graph.editing import Index, rebuild
from edgecal.runtime.formats import spec as tensors


def tail_alone(model: onnx.ModelProto) -> onnx.ModelProto:
    """The tail as a model that takes the body's outputs, for a backend that runs the two apart."""
    index = Index(model)
    body = {x for node in index.nodes if not node.name.startswith(tensors.TAIL_NODES) for x in node.output}
    # OpenVINO holds its maps with the channels last, so turning them that way costs it nothing.
    turned = {n.output[0] for name in body for n in index.consumers[name] if n.op_type == "Transpose"} - body
    # As rows, they are the very tensors that its Winograd layers read, and so are not copied.
    body |= turned | {n.output[0] for name in turned for n in index.consumers[name] if n.op_type == "Reshape"}
    tail = [node for node in index.nodes if node.output[0] not in body]
    ends = dict.fromkeys(name for node in tail for name in node.input if name in body)
    inputs = [*(tensor_info(name, index.shape(name)) for name in ends), *model.graph.input]
    return rebuild(model, nodes=tail, inputs=inputs)
