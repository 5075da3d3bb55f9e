"""FP16, written into the graph as casts so that every runtime builds it the same way."""

import numpy as np
import onnx
from onnx import TensorProto, helper

from edgecal.exporters.graph.builder import Builder
from edgecal.exporters.graph.editing import Index, attribute, copy_node, opset_of, rebuild
from edgecal.exporters.sources.head import network_nodes
from edgecal.runtime.errors import EdgecalError


def to_fp16(body: onnx.ModelProto) -> onnx.ModelProto:
    """The network in half precision. Box decoding, where a source graph has its own, stays FP32."""
    index, graph = Index(body), Builder("edgecal/half", opset_of(body))
    network = network_nodes(index)
    made = {name: f"{name}/half" for node in network for name in node.output}

    def half_input(node: onnx.NodeProto, place: int) -> str:
        name = node.input[place]
        is_weight = name in index.constants and index.constants[name].data_type == TensorProto.FLOAT
        # Resize's scales are float32 at any precision.
        if not is_weight or (node.op_type == "Resize" and place > 0):
            return made.get(name, name)
        if np.abs(index.constant(name)).max(initial=0) > np.finfo(np.float16).max:
            raise EdgecalError(f"The weight {name} does not fit in FP16. Use --precision fp32.")
        return graph.constant(index.constant(name).astype(np.float16)).name

    for node in network:
        inputs, outputs = (
            [half_input(node, i) for i in range(len(node.input))],
            [made[x] for x in node.output],
        )
        if node.op_type == "Cast" and attribute(node, "to") == TensorProto.FLOAT:
            graph.nodes.append(helper.make_node("Cast", inputs, outputs, to=TensorProto.FLOAT16))
        else:
            graph.nodes.append(copy_node(node, inputs, outputs))
    return rebuild(body, graph, replace={name: graph.value(half).cast().name for name, half in made.items()})
