"""A leaner form of YOLO-World's text attention.

The neck scales each group of channels by a gate made from the pixel's best match with any prompt.
Exporters write that with five-dimensional tensors and often Einsum, which edge runtimes lack, and
with one pixels-by-prompts matrix that outgrows the cache at large vocabularies.
"""

from dataclasses import dataclass

import numpy as np
import onnx

from edgecal.exporters.graph.builder import Builder, Value
from edgecal.exporters.graph.editing import Index, attribute, opset_of, rebuild, runner
from edgecal.exporters.rewrites.maxima import row_maxima

_RESHAPING = ("Reshape", "Transpose", "Unsqueeze", "Squeeze")
_ARITHMETIC = ("Add", "Div", "Mul")


@dataclass(frozen=True)
class Guide:
    """The prompts as the attention sees them: a constant, or a tensor computed from live prompts."""

    name: str
    shape: tuple[int, ...]
    """Heads, channels per head and prompts."""
    order: tuple[int, ...]
    """The order of the tensor's last three axes that gives that shape."""

    def value(self, graph: Builder) -> Value:
        stored = [self.shape[self.order.index(axis)] for axis in range(3)]
        return graph.value(self.name).reshape(*stored).transpose(*self.order)


@dataclass(frozen=True)
class Attention:
    features: str
    guide: Guide
    steps: list[tuple[str, np.ndarray | None]]
    """From the best match to the gate: operators, with a constant per head where they take one."""
    gated: str
    output: str


def rewrite_attention(model: onnx.ModelProto, input_size: tuple[int, int], for_cpu: bool) -> onnx.ModelProto:
    """Rewrite each text attention for frames of `input_size`, leaving any that is not understood."""
    index = Index(model)
    own_size = index.shape(model.graph.input[0].name)[2:]
    graph, replace = Builder("edgecal/attention", opset_of(model)), {}
    for node in index.nodes:
        found = _match(index, node) if node.op_type == "ReduceMax" else None
        if found and _is_equivalent(index, found):
            _, channels, height, width = index.shape(found.gated)
            size = (height * input_size[0] // own_size[0], width * input_size[1] // own_size[1])
            replace[found.output] = _build(graph, found, channels, size, for_cpu).name
    return rebuild(model, graph, replace=replace)


def _build(
    graph: Builder, attention: Attention, channels: int, size: tuple[int, int], for_cpu: bool
) -> Value:
    heads, depth, prompts = attention.guide.shape
    guide = attention.guide.value(graph)
    features = graph.value(attention.features)
    if for_cpu:
        # Both CPU runtimes hold a pixel's channels side by side already.
        pixels = features.transpose(0, 2, 3, 1).reshape(0, -1, heads, depth).transpose(0, 2, 1, 3)
        gate = row_maxima(pixels, lambda x: x @ guide, size[0] * size[1], heads * prompts)
    else:
        gate = (features.reshape(0, heads, depth, -1).transpose(0, 1, 3, 2) @ guide).max(-1)
    gate = gate.reshape(0, heads, *size)
    for operator, constant in attention.steps:
        gate = gate.op(operator) if constant is None else gate.op(operator, constant.reshape(1, -1, 1, 1))
    if for_cpu:
        # Spread by a convolution, the gate arrives in the blocked layout of ONNX Runtime's convolutions.
        spread = np.repeat(np.eye(heads, dtype=np.float32), channels // heads, axis=0)
        return graph.value(attention.gated) * gate.op("Conv", spread[:, :, None, None])
    by_head = graph.value(attention.gated).reshape(0, heads, -1, *size) * gate.unsqueeze(2)
    return by_head.reshape(0, channels, *size)


def _match(index: Index, maximum: onnx.NodeProto) -> Attention | None:
    product = index.made_by(_before_reshaping(index, maximum.input[0]), "MatMul", "Einsum")
    if product is None or len(product.input) != 2:
        return None
    features = _before_reshaping(index, product.input[0])
    guide = _guide(index, product)
    steps: list[tuple[str, np.ndarray | None]] = []
    name = maximum.output[0]
    while node := index.only_reader(name, *_RESHAPING, *_ARITHMETIC, "Sigmoid"):
        other = next((x for x in node.input if x != name), "")
        name = node.output[0]
        if node.op_type == "Sigmoid":
            steps.append(("Sigmoid", None))
        elif node.op_type in _ARITHMETIC and other in index.constants:
            steps.append((node.op_type, index.constant(other)))
        elif node.op_type == "Mul" and (last := index.only_reader(name, "Reshape")) and guide is not None:
            gated, heads = _before_reshaping(index, other), guide.shape[0]
            ours, theirs = index.shape(features), index.shape(gated)
            fits = len(ours) == 4 and ours[1] == heads * guide.shape[1] and ours[2:] == theirs[2:]
            fits = fits and theirs == index.shape(last.output[0]) and theirs[1] % heads == 0
            per_head = all(constant is None or constant.size in (1, heads) for _, constant in steps)
            return Attention(features, guide, steps, gated, last.output[0]) if fits and per_head else None
    return None


def _guide(index: Index, product: onnx.NodeProto) -> Guide | None:
    name = product.input[1]
    shape = index.constant(name).shape if name in index.constants else index.shape(name)
    if len(shape) < 3 or not all(shape) or np.prod(shape[:-3]) != 1:
        return None
    if product.op_type == "MatMul":
        return Guide(name, shape[-3:], (0, 1, 2))
    pixels, text = attribute(product, "equation").decode().replace(" ", "").split("->")[0].split(",")
    prompt = next((letter for letter in text if letter not in pixels), "")
    order = tuple(text[-3:].find(letter) for letter in (pixels[1], pixels[2], prompt))
    if sorted(order) != [0, 1, 2]:
        return None
    return Guide(name, tuple(shape[-3:][axis] for axis in order), order)


def _before_reshaping(index: Index, name: str) -> str:
    while node := index.made_by(name, *_RESHAPING):
        name = node.input[0]
    return name


def _is_equivalent(index: Index, attention: Attention) -> bool:
    inputs = list(dict.fromkeys([attention.features, attention.gated]))
    if attention.guide.name not in index.constants:
        inputs.append(attention.guide.name)
    original = index.between(inputs, [attention.output])
    graph = Builder("edgecal/trial", opset_of(original))
    _, channels, height, width = index.shape(attention.gated)
    ours = _build(graph, attention, channels, (height, width), for_cpu=False).name
    random = np.random.default_rng(0)
    feeds = {name: random.standard_normal(index.shape(name), np.float32) for name in inputs}
    both = runner(rebuild(original, graph, outputs=[attention.output, ours]))(feeds)
    return np.allclose(both[ours], both[attention.output], atol=1e-3)
