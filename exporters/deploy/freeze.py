"""Turning an exported model into one whose only input is the image."""

from collections.abc import Mapping

import numpy as np
import onnx
from msgspec.structs import replace
from onnx import numpy_helper

from edgecal.exporters.deploy.batching import in_batches
from edgecal.exporters.deploy.checking import same_detections
from edgecal.exporters.deploy.options import FrozenOptions
from edgecal.exporters.graph.builder import Builder, Value
from edgecal.exporters.graph.editing import dimensions, opset_of, rebuild
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats import spec as tensors
from edgecal.runtime.formats.spec import ModelSpec
from edgecal.runtime.inference.inputs import input_values

# In this order, as some runtimes go by place.
_KEPT_OUTPUTS = (tensors.DETECTIONS, tensors.COUNT, tensors.SETTLED, tensors.TRUNCATED, tensors.STATUS)


def freeze(
    model: onnx.ModelProto, spec: ModelSpec, options: FrozenOptions
) -> tuple[onnx.ModelProto, ModelSpec]:
    """The model with all that `options` fix built in, checked against what it was."""
    if options.frozen and spec.profile.separate_tail:
        raise EdgecalError("Frozen models are for other runtimes: export one for the cpu or tensorrt target.")
    if options.batch not in (None, spec.batch):
        model, spec = in_batches(model, spec, options.batch)
    if not options.frozen:
        return model, spec
    graph = Builder()
    values = input_values(spec, options.threshold, options.frame_size)
    graph.constants = [numpy_helper.from_array(value, name) for name, value in values.items()]
    image = [info for info in model.graph.input if info.name == tensors.IMAGE]
    outputs = [info for name in _KEPT_OUTPUTS for info in model.graph.output if info.name == name]
    frozen = rebuild(model, graph, inputs=image, outputs=outputs)
    if options.input_format == "float":
        frozen = _with_float_input(frozen, spec)
    frozen_spec = replace(
        spec,
        frozen=True,
        regressor=None,
        frame_size=options.frame_size,
        threshold=dict(options.threshold) if isinstance(options.threshold, Mapping) else options.threshold,
        input_format=options.input_format,
    )
    if not same_detections(frozen, frozen_spec, model, spec):
        raise EdgecalError("The frozen model's scores differ from the original's, so nothing was written.")
    return frozen, frozen_spec


def reading(model: onnx.ModelProto, sources: Mapping[str, Value]) -> list[onnx.NodeProto]:
    """The model's nodes, where those that read a tensor named in `sources` read its value there instead."""
    nodes = []
    for node in model.graph.node:
        nodes.append(copy := onnx.NodeProto())
        copy.CopyFrom(node)
        copy.input[:] = [sources[name].name if name in sources else name for name in node.input]
    return nodes


def _with_float_input(model: onnx.ModelProto, spec: ModelSpec) -> onnx.ModelProto:
    graph = Builder("edgecal/float", opset_of(model))
    batch, height, width, _ = dimensions(model.graph.input[0])
    planes = graph.input(tensors.IMAGE, (batch, 3, height, width))
    preprocessing = spec.identity.preprocessing
    bgr = planes.take([2, 1, 0], axis=1) if preprocessing.channels == "rgb" else planes
    frame = (bgr * preprocessing.divisor).transpose(0, 2, 3, 1)
    # TensorRT has uint8 only at a graph's ends, and its graph begins with a cast anyway.
    if not spec.profile.fixed_shapes:
        frame = frame.op("Round").clip(0, 255).cast(np.uint8)
    return rebuild(model, graph, nodes=reading(model, {tensors.IMAGE: frame}), inputs=[])
