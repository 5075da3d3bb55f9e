"""Rewrites of the backbone and neck that keep their results."""

from functools import reduce

import numpy as np
import onnx

from edgecal.exporters.graph.builder import Builder, Value
from edgecal.exporters.graph.editing import Index, attribute, attributes, opset_of, rebuild
from edgecal.runtime.formats.identity import Identity
from edgecal.runtime.formats.spec import IMAGE

FRONT = "edgecal/front"


def take_camera_frames(
    model: onnx.ModelProto, identity: Identity, for_cpu: bool, fold: bool
) -> onnx.ModelProto:
    """Make the input a uint8 BGR frame. `fold` moves channel order and scaling into the first weights."""
    index, graph = Index(model), Builder(FRONT, opset_of(model))
    old = model.graph.input[0].name
    frame = graph.input(IMAGE, (1, *identity.input_size, 3), np.uint8)
    # Bytes are cheaper to move than floats, but TensorRT can only cast them.
    planes = frame.transpose(0, 3, 1, 2).cast() if for_cpu else frame.cast().transpose(0, 3, 1, 2)
    order = [2, 1, 0] if identity.preprocessing.channels == "rgb" else [0, 1, 2]
    divisor = identity.preprocessing.divisor
    first = index.only_reader(old, "Conv")
    if first and (convolution := index.plain_conv(first.output[0])):
        _, weights, bias = convolution
        scaled, weights = (planes, weights / np.float32(divisor)) if fold else (planes / divisor, weights)
        replace = {first.output[0]: scaled.op("Conv", weights[:, order], bias, **attributes(first)).name}
    else:
        replace = {old: (planes.take(order, axis=1) / divisor).name}
    return rebuild(model, graph, inputs=model.graph.input[1:], replace=replace)


def split_convolutions(model: onnx.ModelProto) -> onnx.ModelProto:
    """Where a convolution's activated output is cut by channel, make one convolution per piece.

    A cut forces ONNX Runtime out of its blocked layout and back, and copies every value.
    """
    index, graph, replace = Index(model), Builder("edgecal/split", opset_of(model)), {}
    for name, readers in list(index.consumers.items()):
        before = index.before_silu(name)
        convolution = index.plain_conv(before) if before else None
        cuts = [_channel_ranges(index, reader, name) for reader in readers]
        if convolution is None or name in index.outputs or not all(cuts):
            continue
        node, weights, bias = convolution
        pieces: dict[tuple[int, int], Value] = {}
        for output, (start, stop) in (item for cut in cuts for item in cut.items()):
            if (start, stop) not in pieces:
                x = graph.value(node.input[0]).op(
                    "Conv", weights[start:stop], bias[start:stop], **attributes(node)
                )
                pieces[start, stop] = x * x.op("Sigmoid")
            replace[output] = pieces[start, stop].name
    return rebuild(model, graph, replace=replace)


def convolve_before_joining(model: onnx.ModelProto) -> onnx.ModelProto:
    """Where a 1x1 convolution reads joined maps, convolve each and add, which copies nothing."""
    index, graph, replace = Index(model), Builder("edgecal/join", opset_of(model)), {}
    for name in index.producer:
        convolution = index.plain_conv(name)
        join = index.made_by(convolution[0].input[0], "Concat") if convolution else None
        if not (convolution and join) or attribute(join, "axis") != 1:
            continue
        node, weights, bias = convolution
        widths = [sum(index.shape(part)[1:2]) for part in join.input]
        unpadded = not any(attribute(node, "pads", [])) and attribute(node, "strides", [1, 1]) == [1, 1]
        if weights.shape[1:] == (sum(widths), 1, 1) and all(widths) and unpadded:
            pieces = np.split(weights, np.cumsum(widths)[:-1], axis=1)
            terms = [
                _convolved(index, graph, part, piece, bias if place == 0 else None)
                for place, (part, piece) in enumerate(zip(join.input, pieces, strict=True))
            ]
            replace[name] = reduce(lambda total, term: term + total, terms).name
    return rebuild(model, graph, replace=replace)


def _convolved(
    index: Index, graph: Builder, name: str, weights: np.ndarray, bias: np.ndarray | None
) -> Value:
    """A map that was upsampled is convolved while it is still small."""
    parameters, resize = [weights] if bias is None else [weights, bias], index.made_by(name, "Resize")
    if resize and attribute(resize, "mode", b"nearest") == b"nearest":
        by_scales = len(resize.input) == 3 and resize.input[2] in index.constants
        if by_scales and index.shape(resize.input[0])[1:2] == weights.shape[1:2]:
            small = graph.value(resize.input[0]).op("Conv", *parameters)
            return small.op("Resize", None, graph.value(resize.input[2]), **attributes(resize))
    return graph.value(name).op("Conv", *parameters)


def _channel_ranges(index: Index, node: onnx.NodeProto, name: str) -> dict[str, tuple[int, int]]:
    if node.op_type == "Split" and attribute(node, "axis") == 1:
        widths = [index.shape(output)[1:2] for output in node.output]
        if all(width and width[0] for width in widths):
            edges = np.cumsum([0, *(width[0] for width in widths)]).tolist()
            return {output: (edges[i], edges[i + 1]) for i, output in enumerate(node.output)}
    if node.op_type == "Slice" and node.input[0] == name and set(node.input[1:]) <= index.constants.keys():
        start, stop, *rest = (index.constant(x).tolist() for x in node.input[1:])
        if rest in ([[1]], [[1], [1]]):
            return {node.output[0]: (start[0], stop[0])}
    return {}
