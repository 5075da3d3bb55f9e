"""SmoothQuant (Xiao et al., 2022): evening out the channels that enter a transformer's linear layers.

A few of them are many times larger than the rest, and would leave those no steps of a shared range.
"""

from collections.abc import Sequence

import numpy as np
import onnx

from edgecal.exporters.graph.builder import Builder
from edgecal.exporters.graph.editing import Index, attributes, opset_of, rebuild, runner
from edgecal.exporters.precision.layers import find_layers
from edgecal.exporters.precision.ranges import Feeds

# No channel counts as smaller than this share of the largest: it may only have been quiet in these frames.
_LEAST_SHARE = 1e-3


def smoothed(body: onnx.ModelProto, frames: Sequence[Feeds]) -> onnx.ModelProto:
    """The same function, with each linear layer's input channels divided and its weights multiplied."""
    index = Index(body)
    layers = {name: layer for name, layer in find_layers(index).items() if not layer.is_convolution}
    if not layers:
        return body
    run = runner(rebuild(body, outputs=list(dict.fromkeys(layer.input for layer in layers.values()))))
    peaks: dict[str, np.ndarray] = {}
    for feeds in frames:
        for name, found in run(feeds).items():
            peaks[name] = np.maximum(peaks.get(name, 0), np.abs(found).max(axis=0))
    graph, replace = Builder("edgecal/smooth", opset_of(body)), {}
    for name, layer in layers.items():
        weights = layer.weights(index)
        factors = np.sqrt(_floored(peaks[layer.input]) / _floored(np.abs(weights).max(axis=0)))
        norm = index.made_by(layer.input, "LayerNormalization")
        if norm and index.only_reader(layer.input, "Gemm") and set(norm.input[1:]) <= index.constants.keys():
            parameters = [index.constant(x) / factors for x in norm.input[1:]]
            rows = graph.value(norm.input[0]).op("LayerNormalization", *parameters, **attributes(norm))
        else:
            rows = graph.value(layer.input) * (1 / factors)
        bias = graph.value(layer.node.input[2])
        replace[name] = rows.op(
            "Gemm", layer.as_stored(weights * factors), bias, **attributes(layer.node)
        ).name
    return rebuild(body, graph, replace=replace)


def _floored(peaks: np.ndarray) -> np.ndarray:
    return np.maximum(peaks, _LEAST_SHARE * peaks.max() + np.finfo(np.float32).tiny)
