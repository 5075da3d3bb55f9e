"""Looking things up in an ONNX graph, and editing it."""

import math
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper
from onnx_ir.passes.common import RemoveUnusedNodesPass

from edgecal.exporters.graph.builder import IR_VERSION, Builder, tensor_info
from edgecal.runtime.backends.ort import load_onnxruntime, open_session

# A constant that shapes depend on, such as a list of split sizes, is no longer than this.
_MOST_SHAPE_VALUES = 1024


class Index:
    """Who makes and who reads each tensor, with its shape and any constant value."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.model = model
        self.nodes = list(model.graph.node)
        self.producer = {name: node for node in self.nodes for name in node.output}
        self.consumers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        for node in self.nodes:
            for name in tensors_read(node):
                self.consumers[name].append(node)
        self.constants = {tensor.name: tensor for tensor in model.graph.initializer}
        self.outputs = [output.name for output in model.graph.output]
        self._shapes: dict[str, tuple[int, ...]] = {}

    def shape(self, name: str) -> tuple[int, ...]:
        """An unknown dimension is 0, and an unknown shape empty."""
        if not self._shapes:
            graph = onnx.shape_inference.infer_shapes(_without_weights(self.model), data_prop=True).graph
            self._shapes = {
                info.name: dimensions(info) for info in (*graph.input, *graph.value_info, *graph.output)
            }
        return self._shapes.get(name, ())

    def constant(self, name: str) -> np.ndarray:
        return numpy_helper.to_array(self.constants[name])

    def made_by(self, name: str, *op_types: str) -> onnx.NodeProto | None:
        node = self.producer.get(name)
        return node if node is not None and node.op_type in op_types else None

    def only_reader(self, name: str, *op_types: str) -> onnx.NodeProto | None:
        readers = self.consumers[name]
        alone = len(readers) == 1 and name not in self.outputs
        return readers[0] if alone and readers[0].op_type in op_types else None

    def ancestors(
        self, names: Iterable[str], stop: Callable[[onnx.NodeProto], bool] = lambda node: False
    ) -> list[onnx.NodeProto]:
        """The nodes behind `names`, in graph order. A node that `stop` accepts is not looked behind."""
        found, pending = set(), list(names)
        while pending:
            node = self.producer.get(pending.pop())
            if node is not None and id(node) not in found:
                found.add(id(node))
                pending.extend(() if stop(node) else tensors_read(node))
        return [node for node in self.nodes if id(node) in found]

    def plain_conv(self, name: str) -> "tuple[onnx.NodeProto, np.ndarray, np.ndarray] | None":
        """The ungrouped convolution with constant weights that makes `name`, with its weights and bias."""
        node = self.made_by(name, "Conv")
        if (
            node is None
            or attribute(node, "group", 1) != 1
            or not set(node.input[1:]) <= self.constants.keys()
        ):
            return None
        weights = self.constant(node.input[1])
        bias = self.constant(node.input[2]) if len(node.input) > 2 else np.zeros(len(weights), weights.dtype)
        return node, weights, bias

    def before_silu(self, name: str) -> str | None:
        """The x for which `name` is x * sigmoid(x)."""
        product = self.made_by(name, "Mul")
        for x, gate in (product.input, product.input[::-1]) if product else ():
            sigmoid = self.made_by(gate, "Sigmoid")
            if sigmoid is not None and sigmoid.input[0] == x:
                return x
        return None

    def between(self, inputs: Sequence[str], outputs: Sequence[str]) -> onnx.ModelProto:
        """The part of the model that computes `outputs` from the float tensors `inputs`."""
        nodes = [node for node in self.nodes if not set(node.output) & set(inputs)]
        infos = [tensor_info(name, self.shape(name)) for name in inputs]
        return rebuild(self.model, nodes=nodes, inputs=infos, outputs=outputs)


def tensors_read(node: onnx.NodeProto) -> list[str]:
    """A node's inputs, and whatever its subgraphs take from outside, as an If's branches may."""
    names = list(node.input)
    for branch in (entry.g for entry in node.attribute if entry.type == onnx.AttributeProto.GRAPH):
        own = {x.name for x in (*branch.input, *branch.initializer)}
        own.update(name for inner in branch.node for name in inner.output)
        wanted = [name for inner in branch.node for name in tensors_read(inner)]
        names += [name for name in wanted + [end.name for end in branch.output] if name not in own]
    return [name for name in dict.fromkeys(names) if name]


def _without_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model with its large constants as inputs: shapes do not depend on their values."""
    small = [x for x in model.graph.initializer if math.prod(x.dims) <= _MOST_SHAPE_VALUES]
    large = [x for x in model.graph.initializer if math.prod(x.dims) > _MOST_SHAPE_VALUES]
    inputs = [
        *model.graph.input,
        *(helper.make_tensor_value_info(x.name, x.data_type, x.dims) for x in large),
    ]
    graph = helper.make_graph(model.graph.node, "edgecal", inputs, model.graph.output, small)
    return helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)


def attribute(node: onnx.NodeProto, name: str, default: Any = None) -> Any:
    return attributes(node).get(name, default)


def attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {entry.name: helper.get_attribute_value(entry) for entry in node.attribute}


def dimensions(info: onnx.ValueInfoProto) -> tuple[int, ...]:
    return tuple(max(dimension.dim_value, 0) for dimension in info.type.tensor_type.shape.dim)


def opset_of(model: onnx.ModelProto) -> int:
    return next(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))


def copy_node(node: onnx.NodeProto, inputs: list[str], outputs: list[str]) -> onnx.NodeProto:
    copy = helper.make_node(node.op_type, inputs, outputs, name=outputs[0], domain=node.domain)
    copy.attribute.extend(node.attribute)
    return copy


def rebuild(
    model: onnx.ModelProto,
    extra: Builder | None = None,
    *,
    nodes: Iterable[onnx.NodeProto] | None = None,
    inputs: Sequence[onnx.ValueInfoProto] | None = None,
    outputs: Sequence[str | onnx.ValueInfoProto] | None = None,
    replace: Mapping[str, str] | None = None,
) -> onnx.ModelProto:
    """A sorted copy of `model` with `extra`'s nodes added and everything unused dropped.

    `replace` gives tensors a new producer: each key becomes an Identity of its value.
    """
    extra, replace = extra or Builder(), replace or {}
    aliases = [helper.make_node("Identity", [new], [old]) for old, new in replace.items()]
    everything = [*(model.graph.node if nodes is None else nodes), *extra.nodes, *aliases]
    wanted = model.graph.output if outputs is None else outputs
    ends = [tensor_info(output, None) if isinstance(output, str) else output for output in wanted]
    kept = _needed_in_order(_last_producers(everything), ends)
    used = {name for node in kept for name in tensors_read(node)}
    constants = [tensor for tensor in (*model.graph.initializer, *extra.constants) if tensor.name in used]
    starts = [info for info in (model.graph.input if inputs is None else inputs) if info.name in used]
    graph = helper.make_graph(kept, "edgecal", starts + extra.inputs, ends)
    domains = {node.domain for node in kept} | {""}
    opsets = [entry for entry in model.opset_import if entry.domain in domains]
    rebuilt = helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION, producer_name="edgecal")
    # Added last, the weights are copied once, and not again with each enclosing message.
    for tensor in constants:
        rebuilt.graph.initializer.add().CopyFrom(tensor)
    return rebuilt


def _last_producers(nodes: Sequence[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """Where several nodes make one tensor, the last one does."""
    maker = {name: node for node in nodes for name in node.output}
    kept = []
    for node in nodes:
        results = [x if not x or maker[x] is node else f"{x}/replaced" for x in node.output]
        if results == node.output:
            kept.append(node)
        elif set(results) & set(node.output):
            kept.append(copy_node(node, list(node.input), results))
    return kept


def _needed_in_order(
    nodes: Sequence[onnx.NodeProto], ends: Sequence[onnx.ValueInfoProto]
) -> list[onnx.NodeProto]:
    made = {name for node in nodes for name in node.output}
    # Weights pass as inputs, so none is copied.
    given = {*(name for node in nodes for name in tensors_read(node)), *(end.name for end in ends)} - made
    inputs = [onnx.ValueInfoProto(name=name) for name in given]
    graph = ir.serde.deserialize_graph(onnx.GraphProto(node=nodes, input=inputs, output=ends))
    originals = dict(zip(graph, nodes, strict=True))
    graph.sort()
    RemoveUnusedNodesPass()(ir.Model(graph, ir_version=IR_VERSION))
    return [originals[node] for node in graph]


def simplify(model: onnx.ModelProto) -> onnx.ModelProto:
    """Fold constants and batch norms, by the rewrites that ONNX Runtime applies on any hardware."""
    onnxruntime = load_onnxruntime()
    with tempfile.TemporaryDirectory() as folder:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(Path(folder, "simple.onnx"))
        onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
        return rebuild(onnx.load(options.optimized_model_filepath))


def runner(model: onnx.ModelProto, optimise: bool = True) -> Callable[..., dict[str, np.ndarray]]:
    """A function from named inputs to named outputs. Inputs that the model lacks are ignored."""
    session = open_session(model.SerializeToString(), optimise=optimise)
    inputs, outputs = [info.name for info in model.graph.input], [info.name for info in model.graph.output]

    def run(feeds: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        return dict(zip(outputs, session.run(outputs, {name: feeds[name] for name in inputs}), strict=True))

    return run
