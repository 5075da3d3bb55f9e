"""Writing ONNX nodes as expressions."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

OPSET = 17
# The newest that ONNX Runtime 1.19 and TensorRT 10.3 both read.
IR_VERSION = 9


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor in a graph under construction. Python floats become float32 and ints int64."""

    graph: "Builder"
    name: str

    def op(self, op_type: str, *others: Any, **attributes: Any) -> "Value":
        return self.graph.op(op_type, self, *others, **attributes)

    def __add__(self, other: Any) -> "Value":
        return self.op("Add", other)

    def __sub__(self, other: Any) -> "Value":
        return self.op("Sub", other)

    def __rsub__(self, other: Any) -> "Value":
        return self.graph.op("Sub", other, self)

    def __mul__(self, other: Any) -> "Value":
        return self.op("Mul", other)

    def __truediv__(self, other: Any) -> "Value":
        return self.op("Div", other)

    def __matmul__(self, other: Any) -> "Value":
        return self.op("MatMul", other)

    def __gt__(self, other: Any) -> "Value":
        return self.op("Greater", other)

    def __lt__(self, other: Any) -> "Value":
        return self.op("Less", other)

    def __and__(self, other: "Value") -> "Value":
        return self.op("And", other)

    def where(self, if_true: Any, if_false: Any) -> "Value":
        return self.op("Where", if_true, if_false)

    def cast(self, dtype: type = np.float32) -> "Value":
        return self.op("Cast", to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def reshape(self, *shape: int) -> "Value":
        return self.op("Reshape", list(shape))

    def transpose(self, *order: int) -> "Value":
        return self.op("Transpose", perm=order)

    def unsqueeze(self, *axes: int) -> "Value":
        return self.op("Unsqueeze", list(axes))

    def take(self, indices: Any, axis: int = 0) -> "Value":
        return self.op("Gather", indices, axis=axis)

    def slice(self, start: int, stop: int, axis: int = 0) -> "Value":
        return self.op("Slice", [start], [stop], [axis])

    def split(self, *lengths: int, axis: int = 0) -> "list[Value]":
        return self.graph.ops("Split", len(lengths), self, lengths, axis=axis)

    def clip(self, low: float, high: float) -> "Value":
        return self.op("Clip", float(low), float(high))

    def sum(self, axis: int, keepdims: bool = False) -> "Value":
        return self.op("ReduceSum", [axis], keepdims=int(keepdims))

    def max(self, axis: int, keepdims: bool = False) -> "Value":
        if self.graph.opset >= 18:
            return self.op("ReduceMax", [axis], keepdims=int(keepdims))
        return self.op("ReduceMax", axes=[axis], keepdims=int(keepdims))

    def top(self, how_many: "int | Value", ordered: bool = True) -> "list[Value]":
        """The largest values along the last axis, and their indices."""
        k = [how_many] if isinstance(how_many, int) else how_many
        return self.graph.ops("TopK", 2, self, k, axis=-1, sorted=int(ordered))

    def sigmoid(self) -> "Value":
        # ONNX Runtime's Sigmoid is an approximation that reorders small scores.
        return ((self * -1.0).clip(-80, 80).op("Exp") + 1.0).op("Reciprocal")

    def logit(self, margin: float) -> "Value":
        clipped = self.clip(margin, 1 - margin)
        return (clipped / (1.0 - clipped)).op("Log")


class Builder:
    """Collects nodes and constants. `prefix` keeps their names apart from any other graph's."""

    def __init__(self, prefix: str = "edgecal", opset: int = OPSET) -> None:
        self.opset = opset
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self.inputs: list[onnx.ValueInfoProto] = []
        self.outputs: list[onnx.ValueInfoProto] = []
        self.prefix = prefix
        self._names = (f"{self.prefix}/{number}" for number in count())
        self._known: dict[tuple[str, tuple[int, ...], bytes], Value] = {}

    def value(self, name: str) -> Value:
        return Value(self, name)

    def input(self, name: str, shape: Sequence[int | str], dtype: type = np.float32) -> Value:
        self.inputs.append(tensor_info(name, shape, dtype))
        return self.value(name)

    def output(self, name: str, value: Value, shape: Sequence[int | str], dtype: type = np.float32) -> None:
        self.nodes.append(helper.make_node("Identity", [value.name], [name], name=next(self._names)))
        self.outputs.append(tensor_info(name, shape, dtype))

    def constant(self, value: Any) -> Value:
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        key = (array.dtype.str, array.shape, hashlib.sha256(array.tobytes()).digest())
        if key not in self._known:
            self._known[key] = self.value(next(self._names))
            self.constants.append(numpy_helper.from_array(array, self._known[key].name))
        return self._known[key]

    def ops(self, op_type: str, results: int, *inputs: Any, **attributes: Any) -> list[Value]:
        """A node with several results. An input is a Value, None to skip it, or a constant."""
        names = ["" if x is None else (x if isinstance(x, Value) else self.constant(x)).name for x in inputs]
        outputs = [f"{next(self._names)}/{op_type}" for _ in range(results)]
        self.nodes.append(helper.make_node(op_type, names, outputs, name=outputs[0], **attributes))
        return [self.value(name) for name in outputs]

    def op(self, op_type: str, *inputs: Any, **attributes: Any) -> Value:
        return self.ops(op_type, 1, *inputs, **attributes)[0]

    def concat(self, values: Sequence[Any], axis: int = 0) -> Value:
        return self.op("Concat", *values, axis=axis)

    def model(self) -> onnx.ModelProto:
        graph = helper.make_graph(self.nodes, "edgecal", self.inputs, self.outputs)
        opsets = [helper.make_opsetid("", self.opset)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION, producer_name="edgecal")
        for tensor in self.constants:
            model.graph.initializer.add().CopyFrom(tensor)
        return model


def tensor_info(
    name: str, shape: Sequence[int | str] | None, dtype: type = np.float32
) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
