"""FP16, written into the graph as casts so that every runtime builds it the same way."""

from functools import cache

import numpy as np
import onnx
from onnx import TensorProto, helper

from edgecal.exporters.graph.builder import Builder
from edgecal.exporters.graph.editing import Index, attribute, copy_node, opset_of, rebuild
from edgecal.exporters.precision.layers import image_nodes
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.spec import IMAGE


def to_fp16(body: onnx.ModelProto) -> onnx.ModelProto:
    """The network in half precision. Box decoding, and what live prompts alone determine, stay FP32."""
    index, graph = Index(body), Builder("edgecal/half", opset_of(body))
    network = image_nodes(index)
    made = {name: f"{name}/half" for node in network for name in node.output}

    @cache
    def half(name: str) -> str:
        if name in made or name in ("", IMAGE):
            return made.get(name, name)
        if name not in index.constants:
            return graph.value(name).cast(np.float16).name
        if index.constants[name].data_type != TensorProto.FLOAT:
            return name
        if np.abs(index.constant(name)).max(initial=0) > np.finfo(np.float16).max:
            raise EdgecalError(f"The weight {name} is too large for FP16. Use --precision fp32.")
        return graph.constant(index.constant(name).astype(np.float16)).name

    for node in network:
        outputs = [made[name] for name in node.output]
        if node.op_type == "Resize":
            # Its scales are float32 at any precision.
            inputs = [half(node.input[0]), *(made.get(name, name) for name in node.input[1:])]
        else:
            inputs = [half(name) for name in node.input]
        if node.op_type == "Cast" and attribute(node, "to") == TensorProto.FLOAT:
            graph.nodes.append(helper.make_node("Cast", inputs, outputs, to=TensorProto.FLOAT16))
        else:
            graph.nodes.append(copy_node(node, inputs, outputs))
    return rebuild(body, graph, replace={name: graph.value(ours).cast().name for name, ours in made.items()})
