"""INT8 as Q/DQ nodes, in the form that each target fuses into integer layers.

TensorRT takes symmetric int8 and float biases; it and OpenVINO quantise only what enters a layer, and
keep the activation function in float. ONNX Runtime needs every tensor around a convolution quantised.
"""

import hashlib
from collections.abc import Collection, Sequence
from functools import cache

import numpy as np
import onnx

from edgecal.exporters.graph.builder import Builder
from edgecal.exporters.graph.editing import Index, copy_node, opset_of, rebuild
from edgecal.exporters.precision.gptq import round_weights
from edgecal.exporters.precision.layers import find_layers
from edgecal.exporters.precision.ranges import Feeds, Observed, Scale, best_scale, observe
from edgecal.runtime.formats.targets import Profile

_MOVES = ("Concat", "Resize", "MaxPool")
# Under this, x * sigmoid(x) rounds to zero, so the range need reach no lower.
_SILU_FLOOR = -6.5
_PIXELS = Scale(1.0, 0, np.uint8)
_SIGMOID = Scale(1 / 255, 0, np.uint8)
_LARGEST_BIAS = 2**30
_ANY_READER = ""


class Quantiser:
    """Learns ranges and rounds weights once, then writes the graph for any choice of layers."""

    def __init__(self, body: onnx.ModelProto, frames: Sequence[Feeds], profile: Profile) -> None:
        self.index, self.profile = Index(body), profile
        self.layers = find_layers(self.index)
        tensors = sorted(self.tensors(self.layers))
        self.scales = {name: scale for name in tensors if (scale := self._known_scale(name))}
        unknown = [name for name in tensors if name not in self.scales]
        observed = observe(body, unknown, self.layers, frames)
        for group in self._groups(unknown):
            self.scales |= dict.fromkeys(group, self._learnt_scale(group, observed))
        self.rounded = {
            name: round_weights(
                layer.weights(self.index),
                self.index.constant(layer.node.input[2]),
                observed.moments.pop(name, None),
            )
            for name, layer in self.layers.items()
        }

    def tensors(self, integer: Collection[str]) -> set[str]:
        """Those that are rounded when the layers in `integer` are."""
        return {name for _, name in self._integer_reads(integer)}

    def digest(self, integer: Collection[str]) -> str:
        """A hash that tells these ranges and weights from any others."""
        digest = hashlib.sha256(self.profile.name.encode())
        for name in sorted(integer):
            digest.update(np.float32(self.scales[self.layers[name].input].step).tobytes())
            digest.update(self.rounded[name].weights.tobytes())
        return digest.hexdigest()

    def apply(self, model: onnx.ModelProto, integer: Collection[str], trial: bool = False) -> onnx.ModelProto:
        """`model`, which holds the body or its later part, with the layers in `integer` in INT8.

        A `trial` gives the same results, in the form that ONNX Runtime runs fastest.
        """
        graph, reads = Builder("edgecal/int8", opset_of(model)), self._integer_reads(integer)
        everywhere = set()
        if self.profile.quantises_every_tensor:
            # ONNX Runtime fuses an operator only if all that read its result take it quantised.
            everywhere = {name for reader, name in reads if self._fuses_backwards(reader)}
        ends = everywhere & {output.name for output in model.graph.output}

        def unrounded(name: str) -> str:
            return f"{name}/float" if name in ends else name

        @cache
        def quantised(name: str) -> str:
            if self.profile.moves_int8 and self._arrives_quantised(name, reads):
                return name
            scale = self.scales[name]
            arguments = (scale.step, scale.dtype(scale.zero))
            if scale is _PIXELS and self.profile.quantises_every_tensor:
                stored = graph.value(self.index.producer[name].input[0])
            else:
                stored = graph.value(unrounded(name)).op("QuantizeLinear", *arguments)
            return stored.op("DequantizeLinear", *arguments).name

        nodes = [onnx.helper.make_node("Identity", [quantised(name)], [name]) for name in sorted(ends)]
        for node in model.graph.node:
            name = node.output[0]
            inputs = [quantised(x) if (name, x) in reads or x in everywhere else x for x in node.input]
            if name in integer:
                inputs[1:] = self._parameters(graph, name, trial)
            nodes.append(copy_node(node, inputs, [unrounded(x) for x in node.output]))
        return rebuild(model, graph, nodes=nodes)

    def _fuses_backwards(self, reader: str) -> bool:
        """A linear layer takes its input from float arithmetic, whose other readers keep it unrounded."""
        return reader not in self.layers or self.layers[reader].is_convolution

    def _parameters(self, graph: Builder, name: str, trial: bool) -> list[str]:
        layer, rounded = self.layers[name], self.rounded[name]
        arguments = (rounded.step, np.zeros(len(rounded.step), np.int8))
        if trial and not self.profile.quantises_every_tensor:
            weights = graph.constant(layer.as_stored(rounded.as_float()))
        elif self.profile.symmetric_int8:
            # TensorRT wants float weights that it quantises itself.
            floats = graph.constant(layer.as_stored(rounded.as_float()))
            stored = floats.op("QuantizeLinear", *arguments, axis=layer.output_axis)
            weights = stored.op("DequantizeLinear", *arguments, axis=layer.output_axis)
        else:
            stored = graph.constant(layer.as_stored(rounded.weights))
            weights = stored.op("DequantizeLinear", *arguments, axis=layer.output_axis)
        if not self.profile.quantises_every_tensor:
            return [weights.name, graph.constant(rounded.bias).name]
        bias_step = rounded.step * np.float32(self.scales[layer.input].step)
        whole = np.clip(np.round(rounded.bias / bias_step), -_LARGEST_BIAS, _LARGEST_BIAS).astype(np.int32)
        return [weights.name, graph.op("DequantizeLinear", whole, bias_step, axis=0).name]

    def _integer_reads(self, integer: Collection[str]) -> set[tuple[str, str]]:
        """Each node, by its output, with each tensor that it must read quantised."""
        reads: set[tuple[str, str]] = set()
        wanted: set[str] = set()
        for node in reversed(self.index.nodes):
            own = self._reads_of(node, integer, node.output[0] in wanted)
            reads.update(own)
            wanted.update(name for reader, name in own if self._fuses_backwards(reader))
        return reads

    def _reads_of(
        self, node: onnx.NodeProto, integer: Collection[str], wanted: bool
    ) -> list[tuple[str, str]]:
        """`wanted` says that the node's result is read quantised."""
        index, name, every_tensor = self.index, node.output[0], self.profile.quantises_every_tensor
        before = index.before_silu(name)
        if every_tensor and before and before in integer and self.layers[before].is_convolution:
            gate = next(x for x in node.input if x != before)
            return [(name, before), (name, gate), (gate, before), (_ANY_READER, name)]
        if name in integer and every_tensor and self.layers[name].is_convolution:
            return [(name, node.input[0]), (_ANY_READER, name)]
        if name in integer:
            return [(name, node.input[0])]
        if wanted and node.op_type in _MOVES:
            return [(name, x) for x in _moved(node) if x in index.producer]
        if wanted and node.op_type == "Add" and set(node.input) <= index.producer.keys():
            # The others fuse the sum into the convolution that feeds it, and need only the shortcut.
            return [(name, x) for x in node.input if every_tensor or len(index.consumers[x]) > 1]
        return []

    def _arrives_quantised(self, name: str, reads: set[tuple[str, str]]) -> bool:
        node = self.index.made_by(name, *_MOVES)
        return node is not None and all(
            (name, x) in reads and self.scales[x] == self.scales[name] for x in _moved(node)
        )

    def _groups(self, names: list[str]) -> list[list[str]]:
        """Tensors that are only moved or joined share a range, so that nothing is rounded twice."""
        groups = {name: [name] for name in names}
        for name in names:
            node = self.index.made_by(name, *_MOVES)
            for source in _moved(node) if node else ():
                if source in groups and groups[source] is not groups[name]:
                    joined = groups[name] + groups[source]
                    groups |= dict.fromkeys(joined, joined)
        return [group for name, group in groups.items() if name == group[0]]

    def _known_scale(self, name: str) -> Scale | None:
        if not self.profile.symmetric_int8 and self.index.made_by(name, "Cast"):
            return _PIXELS
        if self.profile.quantises_every_tensor and self.index.made_by(name, "Sigmoid"):
            return _SIGMOID
        return None

    def _learnt_scale(self, group: list[str], observed: Observed) -> Scale:
        readers = self.index.consumers[group[0]]
        feeds_silu = any(self.index.before_silu(node.output[0]) == group[0] for node in readers)
        lowest = _SILU_FLOOR if feeds_silu and len(readers) == 2 else -np.inf
        return best_scale(*observed.values(group), self.profile.symmetric_int8, lowest)


def _moved(node: onnx.NodeProto) -> Sequence[str]:
    return node.input if node.op_type == "Concat" else node.input[:1]
