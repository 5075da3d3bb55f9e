"""Making an exported model take several frames in one run."""

import numpy as np
import onnx
from msgspec.structs import replace
from onnx import helper

from edgecal.exporters.deploy.checking import same_detections
from edgecal.exporters.graph.builder import Builder
from edgecal.exporters.graph.editing import Index, copy_node, dimensions, opset_of, rebuild
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats import spec as tensors
from edgecal.runtime.formats.spec import ModelSpec

_PER_FRAME = (tensors.IMAGE, *tensors.PER_FRAME_INPUTS)


def in_batches(model: onnx.ModelProto, spec: ModelSpec, batch: int) -> tuple[onnx.ModelProto, ModelSpec]:
    """Each frame gets its own copy of the tail, behind one network that takes them all.

    A network that cannot be widened to a batch is copied too, and its copies share their weights.
    """
    if spec.batch > 1:
        raise EdgecalError(
            f"This model takes batches of {spec.batch} already. For another size, export the source again."
        )
    batched_spec = replace(spec, batch=batch)
    for share_network in (True, False):
        batched = _copied_per_frame(model, batch, share_network)
        if same_detections(batched, batched_spec, model, spec):
            return batched, batched_spec
    raise EdgecalError(f"This model gives other results in a batch of {batch}. Export it without --batch.")


def _copied_per_frame(model: onnx.ModelProto, batch: int, share_network: bool) -> onnx.ModelProto:
    index, graph = Index(model), Builder(f"{tensors.TAIL_NODES}/batch", opset_of(model))
    varying = set(_PER_FRAME)
    kept, copied = [], []
    for node in index.nodes:
        if varying.isdisjoint(node.input):
            kept.append(node)
            continue
        varying.update(node.output)
        if share_network and not node.name.startswith(tensors.TAIL_NODES):
            kept.append(_widened(node, index, graph, batch))
        else:
            copied.append(node)
    own = {name for node in copied for name in node.output}
    joined = sorted({name for node in copied for name in node.input if name in varying} - own)
    for frame in range(batch):
        renamed = {name: f"{name}#{frame}" for name in own if name}
        for name in joined:
            # Some tensors, such as rows of anchors, have the frames one after another and no batch axis.
            rows = (index.shape(name) or (1,))[0]
            renamed[name] = graph.value(name).slice(frame * rows, (frame + 1) * rows).name
        for node in copied:
            inputs, outputs = ([renamed.get(x, x) for x in names] for names in (node.input, node.output))
            graph.nodes.append(copy := copy_node(node, inputs, outputs))
            copy.name = f"{node.name or outputs[0]}#{frame}"
    for info in model.graph.output:
        whole = graph.concat([graph.value(f"{info.name}#{frame}") for frame in range(batch)])
        dtype = helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type).type
        graph.output(info.name, whole, dimensions(_repeated(info, batch)), dtype)
    # Given this way, even unused inputs stay, and the runtime sets them all.
    graph.inputs = [_repeated(x, batch) if x.name in _PER_FRAME else x for x in model.graph.input]
    return rebuild(model, graph, nodes=kept, inputs=[], outputs=graph.outputs)


def _widened(node: onnx.NodeProto, index: Index, graph: Builder, batch: int) -> onnx.NodeProto:
    """The node for a whole batch, on the assumption that the frames lie along the first axis."""
    inputs = list(node.input)
    if node.op_type == "Reshape" and inputs[1] in index.constants:
        first, *rest = index.constant(inputs[1]).tolist()
        # 0 and -1 follow the input by themselves.
        inputs[1] = graph.constant([first * batch if first > 0 else first, *rest]).name
    elif node.op_type == "Concat":
        for place, name in enumerate(inputs):
            if name in index.constants:  # Such as a transformer's class token.
                inputs[place] = graph.constant(np.concatenate([index.constant(name)] * batch)).name
    widened = copy_node(node, inputs, list(node.output))
    widened.name = node.name
    return widened


def _repeated(info: onnx.ValueInfoProto, batch: int) -> onnx.ValueInfoProto:
    first, *rest = dimensions(info)
    return helper.make_tensor_value_info(info.name, info.type.tensor_type.elem_type, [first * batch, *rest])
