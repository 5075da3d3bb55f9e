"""Winograd's F(4x4, 3x3) as three matrix products, which OpenVINO runs faster than its own convolution.

Each 4x4 tile of the output takes 36 multiplications for a pair of channels, in place of 144.
"""

import numpy as np
import onnx

from edgecal.exporters.graph.builder import Builder, Value
from edgecal.exporters.graph.editing import Index, opset_of, rebuild
from edgecal.exporters.rewrites.winograd import FEWEST_CHANNELS, LEAST_WORK, conv_geometry

_TILE, _WINDOW = 4, 6
# Where the polynomials are evaluated, besides infinity. These round far less than the usual 0, 1 and 2.
_POINTS = np.array([0, 5 / 8, -5 / 8, 3 / 2, -3 / 2])


def tiled_convolutions(model: onnx.ModelProto, any_size: bool = False) -> onnx.ModelProto:
    """Rewrite the wide 3x3 convolutions with SiLU of a model with fixed shapes and a batch of one."""
    index, graph = Index(model), Builder("edgecal/tiles", opset_of(model))
    # Results as rows of channels in the order of their tiles, which the next layer can gather from.
    tiled: dict[str, Value] = {}
    replace = {}
    for name in index.producer:
        before = index.before_silu(name)
        convolution = index.plain_conv(before) if before else None
        if convolution is None or len(index.shape(name)) != 4:
            continue
        node, weights, bias = convolution
        height, width = index.shape(name)[2:]
        is_large = any_size or weights.size * height * width >= LEAST_WORK
        pays = is_large and min(weights.shape[:2]) >= FEWEST_CHANNELS
        if conv_geometry(node, weights) != (3, 1) or not pays or height % _TILE or width % _TILE:
            continue
        places = np.arange(height * width).reshape(height, width)
        if (rows := tiled.get(node.input[0])) is not None:
            places = (
                places.reshape(_TILE, _TILE, height // _TILE, -1).transpose(2, 0, 3, 1).reshape(height, -1)
            )
        else:
            rows = graph.value(node.input[0]).transpose(0, 2, 3, 1).reshape(-1, weights.shape[1])
        linear = _convolved(rows, places, weights) + bias
        tiled[name] = linear * linear.op("Sigmoid")
        tiles = tiled[name].reshape(_TILE, _TILE, height // _TILE, width // _TILE, -1)
        pixels = tiles.transpose(2, 0, 3, 1, 4).reshape(1, height, width, -1)
        replace[name] = pixels.transpose(0, 3, 1, 2).name
    return rebuild(model, graph, replace=replace)


def _convolved(rows: Value, places: np.ndarray, weights: np.ndarray) -> Value:
    """`places` has each pixel's row. The result's rows go by the place within a tile, then by the tile."""
    graph, (outputs, inputs), points = rows.graph, weights.shape[:2], _WINDOW**2
    # Outside the map a window reads a last row of zeros.
    padded = np.pad(places.astype(np.int32), 1, constant_values=places.size)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (_WINDOW, _WINDOW))[::_TILE, ::_TILE]
    gathered = graph.concat([rows, np.zeros((1, inputs))]).take(windows.reshape(-1, points).T)
    values = graph.op("MatMul", np.linalg.inv(_evaluation(_WINDOW)).T, gathered.reshape(points, -1))
    kernels = _evaluation(3) @ weights.transpose(2, 3, 1, 0).reshape(9, -1)
    products = values.reshape(points, -1, inputs) @ kernels.reshape(points, inputs, outputs)
    return graph.op("MatMul", _evaluation(_TILE).T, products.reshape(points, -1)).reshape(-1, outputs)


def _evaluation(side: int) -> np.ndarray:
    """From a polynomial's `side` x `side` coefficients to its values at every pair of points."""
    one_way = np.vstack([np.vander(_POINTS, side, increasing=True), np.eye(side)[-1]])
    return np.kron(one_way, one_way)
