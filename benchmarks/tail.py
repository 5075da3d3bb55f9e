"""Count what the TensorRT tail asks of a GPU: nodes, TopKs and bytes. It needs no GPU, and times nothing.

A node moves the bytes that it reads and writes, except that a view moves none and a Gather or Slice
reads only what it gives. The fused count also leaves out tensors that only elementwise nodes write and
read, since TensorRT joins such nodes into one kernel. Nodes that depend on constants alone are left out.
"""

import argparse
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import onnx
from common import print_table

TAIL, CALIBRATION = "edgecal/tail", "edgecal/tail/calibration"
VIEWS = {"Identity", "Reshape", "Squeeze", "Unsqueeze"}
PICKING = {"Gather", "Slice"}
ELEMENTWISE = {
    *("Abs", "Add", "And", "Cast", "Clip", "Div", "Equal", "Exp", "Greater", "GreaterOrEqual", "HardSigmoid"),
    *(
        "Less",
        "Log",
        "Max",
        "Min",
        "Mul",
        "Not",
        "Or",
        "Reciprocal",
        "Relu",
        "Sigmoid",
        "Sqrt",
        "Sub",
        "Where",
    ),
}


def tensor_bytes(model: onnx.ModelProto) -> dict[str, int]:
    graph = onnx.shape_inference.infer_shapes(model, strict_mode=True, data_prop=True).graph
    sizes = {tensor.name: onnx.numpy_helper.to_array(tensor).nbytes for tensor in graph.initializer}
    for info in (*graph.input, *graph.value_info, *graph.output):
        kind = info.type.tensor_type
        width = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type).itemsize
        sizes[info.name] = width * int(np.prod([side.dim_value for side in kind.shape.dim]))
    return sizes


def running_nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    """Those of the tail that depend on an input."""
    live, nodes = {info.name for info in model.graph.input}, []
    for node in model.graph.node:
        if live.intersection(node.input):
            live.update(node.output)
            nodes.append(node)
    return [node for node in nodes if node.name.startswith(TAIL)]


def count(path: Path) -> Counter[str]:
    model = onnx.load(path)
    sizes, nodes = tensor_bytes(model), running_nodes(model)
    readers = defaultdict(list)
    for node in nodes:
        for name in set(node.input):
            readers[name].append(node.op_type)
    made = [node.output[0] for node in nodes if node.op_type in ELEMENTWISE]
    inside_a_kernel = {name for name in made if set(readers[name]) <= ELEMENTWISE}
    totals = Counter({"nodes": len(nodes), "TopKs": sum(node.op_type == "TopK" for node in nodes)})
    for node in nodes:
        totals["intermediates"] += sum(sizes[name] for name in node.output)
        if node.op_type in VIEWS:
            continue
        touched = {name: sizes[name] for name in (*node.input, *node.output) if name}
        if node.op_type in PICKING:
            touched[node.input[0]] = min(sizes[node.input[0]], sizes[node.output[0]])
        totals["moved"] += sum(touched.values())
        totals["of it for calibration"] += sum(touched.values()) if node.name.startswith(CALIBRATION) else 0
        totals["moved, fused"] += sum(size for name, size in touched.items() if name not in inside_a_kernel)
    return totals


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "models", nargs="+", type=Path, help="exports for tensorrt; the first is the baseline"
    )
    paths = parser.parse_args().models
    counts = [count(path) for path in paths]
    rows = [[name, *(totals[name] for totals in counts)] for name in ("nodes", "TopKs")]
    for name in ("intermediates", "moved", "of it for calibration", "moved, fused"):
        cells = (f"{totals[name] / 1e6:.1f} ({totals[name] / counts[0][name]:.0%})" for totals in counts)
        rows.append([f"{name}, MB", *cells])
    print_table("The tail", ["", *(path.stem for path in paths)], rows)


if __name__ == "__main__":
    main()
