"""YOLO-World v2 (Cheng et al., 2024): the official exporter's layouts, and the network from its weights.

Weights go by Ultralytics' names. Every width and depth is read from their shapes.
"""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from edgecal.exporters.graph.builder import Value
from edgecal.exporters.sources.checkpoints.checkpoint import Checkpoint
from edgecal.exporters.sources.checkpoints.weights import Weights
from edgecal.exporters.sources.checkpoints.world_names import is_official, world_weights
from edgecal.exporters.sources.family import Family, Network, Output, Reading
from edgecal.exporters.sources.layouts import Grid, by_anchor, decode_maps, from_centres, from_distances
from edgecal.runtime.formats.identity import Preprocessing

_STRIDES = (8, 16, 32)
_INPUT_SIZE = (640, 640)
_BATCH_NORM_EPSILON = 1e-3
_SIZES_BY_STEM = {16: "N", 32: "S", 48: "M", 64: "L", 80: "X", 96: "XL"}


def _readings(outputs: Sequence[Output], grid: Grid) -> Iterator[Reading]:
    maps = sorted(outputs, key=lambda output: output.shape[2:], reverse=True)
    if [output.shape[2:] for output in maps] == grid.levels:
        width = maps[0].shape[1]
        rows = by_anchor([output.value for output in maps])
        boxes = from_distances(rows.slice(width - 4, width, axis=1), *grid.anchors())
        yield Reading("YOLO-World maps", rows.slice(0, width - 4, axis=1).op("Sigmoid"), boxes)
    if len(outputs) != 2:
        return
    # With four classes the two outputs have one shape, so both orders get their turn.
    for order in (outputs, outputs[::-1]):
        scores, places = (output.by_anchor(grid.count) for output in order)
        if scores and places and places.shape[1] == 4:
            yield Reading("YOLO-World", scores.value, places.value)
            yield Reading("YOLO-World", scores.value, from_centres(places.value))
            yield Reading("YOLO-World distances", scores.value, from_distances(places.value, *grid.anchors()))


def _network(checkpoint: Checkpoint) -> Network | None:
    weights = world_weights(checkpoint)
    if weights is None:
        return None
    size = _SIZES_BY_STEM.get(len(weights["0.conv.weight"]), "")
    return Network(
        name=f"YOLO-World v2 {size}".strip(),
        write=partial(_write, weights),
        weights=weights,
        input_size=checkpoint.ultralytics.input_size or _INPUT_SIZE,
        strides=_STRIDES,
        has_grid=True,
        text_width=len(weights["22.cv4.0.norm.weight"]),
        prompts_interact=True,
        wants_padding=is_official(checkpoint),
    )


def _write(weights: Weights, image: Value, text: Value, size: tuple[int, int]) -> tuple[Value, Value]:
    graph, grid = image.graph, Grid(size, _STRIDES)
    fine, middle, coarse = grid.levels

    def layer(number: int) -> Weights:
        return weights.under(f"{number}.")

    def stage(x: Value, number: int) -> Value:
        block = layer(number + 1)
        return _join(_branches(_convolve(x, layer(number), stride=2), block, residual=True), block)

    def merge(first: Value, second: Value, number: int, cells: tuple[int, int]) -> Value:
        branches = _branches(graph.concat([first, second], axis=1), layer(number), residual=False)
        attended = _attend(branches[-1], text, layer(number).under("attn."), cells)
        return _join([*branches, attended], layer(number))

    p3 = stage(stage(_convolve(image, layer(0), stride=2), 1), 3)
    p4 = stage(p3, 5)
    p5 = _pool(stage(p4, 7), layer(9))
    top_down = merge(_upsample(p5), p4, 12, middle)
    maps = [merge(_upsample(top_down), p3, 15, fine)]
    maps.append(merge(_convolve(maps[-1], layer(16), stride=2), top_down, 18, middle))
    maps.append(merge(_convolve(maps[-1], layer(19), stride=2), p5, 21, coarse))

    head, unit_text = layer(22), text.op("LpNormalization", axis=1)
    logits = [_class_logits(x, unit_text, head, level) for level, x in enumerate(maps)]
    sides = [_side_logits(x, head.under(f"cv2.{level}.")) for level, x in enumerate(maps)]
    return decode_maps(logits, sides, len(head["cv2.0.2.bias"]) // 4, grid)


def _scale_and_shift(norm: Weights) -> tuple[np.ndarray, np.ndarray]:
    scale = norm["weight"] / np.sqrt(norm["running_var"] + _BATCH_NORM_EPSILON)
    return scale, norm["bias"] - norm["running_mean"] * scale


def _convolve(x: Value, unit: Weights, stride: int = 1, activate: bool = True) -> Value:
    """A convolution with its batch norm, which a checkpoint may have merged in already, and SiLU."""
    kernel = unit["conv.weight"]
    if "conv.bias" in unit:
        bias = unit["conv.bias"]
    else:
        scale, bias = _scale_and_shift(unit.under("bn."))
        kernel = kernel * scale[:, None, None, None]
    margin = kernel.shape[-1] // 2
    x = x.op("Conv", kernel, bias, strides=(stride, stride), pads=(margin, margin, margin, margin))
    return x * x.op("Sigmoid") if activate else x


def _branches(x: Value, block: Weights, residual: bool) -> list[Value]:
    """A C2f block before its last convolution: two halves, and each bottleneck's result."""
    half = len(block["cv1.conv.weight"]) // 2
    branches = _convolve(x, block.under("cv1.")).split(half, half, axis=1)
    for bottleneck in block.numbered("m."):
        result = _convolve(_convolve(branches[-1], bottleneck.under("cv1.")), bottleneck.under("cv2."))
        branches.append(branches[-1] + result if residual else result)
    return branches


def _join(branches: list[Value], block: Weights) -> Value:
    return _convolve(branches[0].graph.concat(branches, axis=1), block.under("cv2."))


def _pool(x: Value, block: Weights) -> Value:
    """SPPF: the map beside its maxima over three ever wider windows."""
    branches = [_convolve(x, block.under("cv1."))]
    for _ in range(3):
        branches.append(branches[-1].op("MaxPool", kernel_shape=(5, 5), pads=(2, 2, 2, 2)))
    return _join(branches, block)


def _upsample(x: Value) -> Value:
    settings = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return x.op("Resize", None, [1.0, 1.0, 2.0, 2.0], mode="nearest", **settings)


def _attend(x: Value, text: Value, attention: Weights, cells: tuple[int, int]) -> Value:
    """Each group of channels, scaled by the pixel's best match with any prompt."""
    heads, channels = len(attention["bias"]), len(attention["gl.bias"])
    depth = channels // heads
    guide = text.op("Gemm", attention["gl.weight"].T, attention["gl.bias"])
    pixels = x.reshape(0, heads, depth, -1).transpose(0, 1, 3, 2)
    best = (pixels @ guide.reshape(-1, heads, depth).transpose(1, 2, 0)).max(-1).reshape(0, heads, *cells)
    gate = (best / depth**0.5 + attention["bias"].reshape(1, heads, 1, 1)).op("Sigmoid")
    projected = _convolve(x, attention.under("proj_conv."), activate=False)
    return (projected.reshape(0, heads, depth, *cells) * gate.unsqueeze(2)).reshape(0, channels, *cells)


def _stem(x: Value, branch: Weights) -> Value:
    return _convolve(_convolve(x, branch.under("0.")), branch.under("1."))


def _side_logits(x: Value, branch: Weights) -> Value:
    return _stem(x, branch).op("Conv", branch["2.weight"], branch["2.bias"])


def _class_logits(x: Value, text: Value, head: Weights, level: int) -> Value:
    """Embedding, batch norm, product with the text, scale and bias are linear: one convolution does all."""
    branch, contrast = head.under(f"cv3.{level}."), head.under(f"cv4.{level}.")
    scale, shift = _scale_and_shift(contrast.under("norm."))
    gain = np.exp(contrast["logit_scale"])
    embedding = gain * scale[:, None] * branch["2.weight"][:, :, 0, 0]
    offset = gain * (scale * branch["2.bias"] + shift)
    bias = (text @ offset[:, None]).reshape(-1) + contrast["bias"].reshape(1)
    return _stem(x, branch).op("Conv", (text @ embedding).unsqueeze(2, 3), bias)


FAMILY = Family(preprocessing=Preprocessing(), readings=_readings, network=_network)
