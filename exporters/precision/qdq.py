"""INT8 as Q/DQ nodes, in the form that each target fuses into integer convolutions.

TensorRT takes symmetric int8 and float biases; it and OpenVINO quantise only what enters a
convolution, and keep the activation function in float. ONNX Runtime needs every tensor quantised.
"""

from collections.abc import Collection, Sequence
from functools import cache

import numpy as np
import onnx

from edgecal.exporters.graph.builder import Builder
from edgecal.exporters.graph.editing import Index, copy_node, opset_of, rebuild
from edgecal.exporters.precision.ranges import Scale, best_scale, observe, round_weights
from edgecal.exporters.sources.head import network_nodes
from edgecal.runtime.formats.targets import Profile

_MOVES = ("Concat", "Resize", "MaxPool")
# Under this, x * sigmoid(x) rounds to zero, so the range need reach no lower.
_SILU_FLOOR = -6.5
_PIXELS = Scale(1.0, 0, np.uint8)
_SIGMOID = Scale(1 / 255, 0, np.uint8)


class Quantiser:
    """Learns ranges and rounds weights once, then writes the graph for any choice of convolutions."""

    def __init__(self, body: onnx.ModelProto, frames: Sequence[np.ndarray], profile: Profile) -> None:
        self.index, self.profile = Index(body), profile
        index = self.index
        self.convolutions = {
            node.output[0]: node
            for node in network_nodes(index)
            if node.op_type == "Conv"
            and len(node.input) == 3
            and set(node.input[1:]) <= index.constants.keys()
        }
        every_input = dict.fromkeys(name for _, name in self._integer_reads(self.convolutions))
        observed = observe(body, list(every_input), list(self.convolutions.values()), frames)
        self.weights = {
            name: round_weights(
                index.constant(node.input[1]), index.constant(node.input[2]), observed.moments.get(name)
            )
            for name, node in self.convolutions.items()
        }
        self.scales: dict[str, Scale] = {}
        for group in self._groups(list(every_input)):
            values, counts = (
                np.concatenate(column) for column in zip(*map(observed.values.get, group), strict=True)
            )
            self.scales |= dict.fromkeys(group, self._scale(group[0], values, counts))

    def apply(self, model: onnx.ModelProto, integer: Collection[str]) -> onnx.ModelProto:
        """`model`, which holds the body, with the convolutions named in `integer` in INT8."""
        graph, reads = Builder("edgecal/int8", opset_of(model)), set(self._integer_reads(integer))

        @cache
        def quantised(name: str) -> str:
            scale = self.scales[name]
            arguments = (scale.step, scale.dtype(scale.zero))
            pixels = (
                self.index.made_by(name, "Cast")
                if scale is _PIXELS and self.profile.quantises_every_tensor
                else None
            )
            stored = (
                graph.value(pixels.input[0]) if pixels else graph.value(name).op("QuantizeLinear", *arguments)
            )
            return stored.op("DequantizeLinear", *arguments).name

        # ONNX Runtime fuses an operator only if all that read its result take it quantised.
        everywhere = {name for _, name in reads} if self.profile.quantises_every_tensor else set()
        nodes = []
        for node in model.graph.node:
            inputs = [
                quantised(x) if (node.output[0], x) in reads or x in everywhere else x for x in node.input
            ]
            if node.output[0] in integer:
                inputs[1:] = self._parameters(graph, node)
            nodes.append(copy_node(node, inputs, list(node.output)))
        for name in everywhere & {output.name for output in model.graph.output}:
            nodes = [copy_node(n, _renamed(n.input, name), _renamed(n.output, name)) for n in nodes]
            last = quantised(name)
            graph.nodes = [copy_node(n, _renamed(n.input, name), list(n.output)) for n in graph.nodes]
            nodes.append(onnx.helper.make_node("Identity", [last], [name]))
        return rebuild(model, graph, nodes=nodes)

    def _parameters(self, graph: Builder, node: onnx.NodeProto) -> list[str]:
        rounded, step, bias = self.weights[node.output[0]]
        zero = np.zeros(len(step), np.int8)
        if self.profile.symmetric_int8:
            # TensorRT wants float weights that it quantises itself.
            stored = graph.op("QuantizeLinear", rounded * step[:, None, None, None], step, zero, axis=0)
        else:
            stored = graph.constant(rounded)
        weights = stored.op("DequantizeLinear", step, zero, axis=0).name
        if not self.profile.quantises_every_tensor:
            return [weights, graph.constant(bias).name]
        bias_step = step * np.float32(self.scales[node.input[0]].step)
        whole = np.clip(np.round(bias / bias_step), -(2**30), 2**30).astype(np.int32)
        return [weights, graph.op("DequantizeLinear", whole, bias_step, axis=0).name]

    def _integer_reads(self, integer: Collection[str]) -> list[tuple[str, str]]:
        """Each node, by its output, with each tensor that it must read quantised."""
        index, reads, wanted = self.index, [], set()
        for node in reversed(index.nodes):
            name = node.output[0]
            before = index.before_silu(name)
            if self.profile.quantises_every_tensor and before and before in integer:
                gate = next(x for x in node.input if x != before)
                reads += [(name, before), (name, gate), (gate, before), ("", name)]
            elif name in integer:
                reads += [(name, node.input[0])] + [("", name)] * (self.profile.quantises_every_tensor)
            elif name in wanted and node.op_type in _MOVES:
                reads += [(name, x) for x in (node.input if node.op_type == "Concat" else node.input[:1])]
            elif name in wanted and node.op_type == "Add" and set(node.input) <= index.producer.keys():
                # The others fuse the sum into the convolution that feeds it, and need only the shortcut.
                shared = [
                    x
                    for x in node.input
                    if self.profile.quantises_every_tensor or len(index.consumers[x]) > 1
                ]
                reads += [(name, x) for x in shared]
            wanted = {x for _, x in reads}
        return reads

    def _groups(self, names: list[str]) -> list[list[str]]:
        """Tensors that are only moved or joined share a range, so that nothing is rounded twice."""
        groups = {name: [name] for name in names}
        for name in names:
            node = self.index.made_by(name, *_MOVES)
            for source in (x for x in node.input if x in groups) if node else ():
                if groups[source] is not groups[name]:
                    joined = groups[name] + groups[source]
                    groups |= dict.fromkeys(joined, joined)
        return list({id(group): group for group in groups.values()}.values())

    def _scale(self, name: str, values: np.ndarray, counts: np.ndarray) -> Scale:
        if not self.profile.symmetric_int8 and self.index.made_by(name, "Cast"):
            return _PIXELS
        if self.profile.quantises_every_tensor and self.index.made_by(name, "Sigmoid"):
            return _SIGMOID
        readers = self.index.consumers[name]
        only_silu = len(readers) == 2 and any(
            self.index.before_silu(node.output[0]) == name for node in readers
        )
        return best_scale(values, counts, self.profile.symmetric_int8, _SILU_FLOOR if only_silu else -np.inf)


def _renamed(names: Sequence[str], name: str) -> list[str]:
    return [f"{name}/float" if x == name else x for x in names]
