"""The models that the check makes for itself."""

from importlib import resources
from pathlib import Path

import numpy as np
import onnx

from edgecal.exporters.graph.builder import Builder, tensor_info
from edgecal.exporters.graph.editing import Index, rebuild
from edgecal.exporters.options import GraphOptions
from edgecal.exporters.precision.fp16 import to_fp16
from edgecal.exporters.rewrites.network import rewrite_network
from edgecal.exporters.sources.from_checkpoint import read_checkpoint
from edgecal.exporters.sources.from_graph import read_graph
from edgecal.exporters.sources.layouts import BOXES, SCORES
from edgecal.exporters.sources.loading import load_model
from edgecal.exporters.sources.naming import is_checkpoint
from edgecal.runtime.calibration.calibrator import Calibrator
from edgecal.runtime.calibration.tables import Curve, Surface, Tables
from edgecal.runtime.common.files import PathLike
from edgecal.runtime.common.outputs import Outputs
from edgecal.runtime.formats.spec import IMAGE, TAIL_NODES, ModelSpec
from edgecal.sdk.demo.scenes import CLASS_NAMES

# As in sdk/demo/network.py, which needs PyTorch.
_DEMO_HEADS, _DEMO_BOX_CHANNELS = 2, 64


def open_vocabulary_demo(folder: Path) -> tuple[Path, GraphOptions]:
    """The demo's detector with its text embeddings as an input, so that its prompts can change."""
    model = onnx.load_from_string(resources.files("edgecal.sdk.demo").joinpath("detector.onnx").read_bytes())
    index, graph = Index(model), Builder("open")
    text = index.constant("text")
    np.save(folder / "text.npy", text / np.linalg.norm(text, axis=1, keepdims=True))
    opened = {index.consumers["text"][0].output[0]: graph.input("prompts", ["classes", text.shape[1]])}
    # The number of classes is also built into each text gate's heads, and into the head's last split.
    for guide in (node.output[0] for node in index.nodes if node.op_type == "Gemm"):
        opened[index.consumers[guide][0].input[1]] = graph.constant([0, _DEMO_HEADS, -1])
    split = [node for node in index.nodes if node.op_type == "Split"][-1]
    joined, (sides, logits) = graph.value(split.input[0]), split.output
    opened[sides] = joined.slice(0, _DEMO_BOX_CHANNELS, axis=1)
    opened[logits] = joined.slice(_DEMO_BOX_CHANNELS, np.iinfo(np.int32).max, axis=1)
    aliases = {name: value.name for name, value in opened.items()}
    onnx.save(rebuild(model, graph, outputs=index.outputs, replace=aliases), folder / "demo.onnx")
    options = GraphOptions(
        classes=CLASS_NAMES, text_embeddings=folder / "text.npy", max_prompts=len(CLASS_NAMES)
    )
    return folder / "demo.onnx", options


def without_tail(exported: PathLike) -> onnx.ModelProto:
    """An exported model's network alone, up to the maps that its tail reads."""
    model = onnx.shape_inference.infer_shapes(onnx.load(exported))
    index, made = Index(model), {IMAGE}
    for node in index.nodes:
        if not node.name.startswith(TAIL_NODES) and not made.isdisjoint(node.input):
            made.update(node.output)
    read = {name for node in index.nodes if node.name.startswith(TAIL_NODES) for name in node.input}
    return rebuild(model, outputs=[info for info in model.graph.value_info if info.name in made & read])


def with_plain_head(source: PathLike, options: GraphOptions, spec: ModelSpec) -> onnx.ModelProto:
    """The source in FP16, giving every anchor's box and scores, as engines for host-side NMS do."""
    if is_checkpoint(source):
        layout = read_checkpoint(source, options).layout
    else:
        layout = read_graph(load_model(source, Outputs()), str(source), options).layout
    outputs = [tensor_info(SCORES, (layout.anchors, layout.classes)), tensor_info(BOXES, (layout.anchors, 4))]
    network = rewrite_network(rebuild(layout.model, outputs=outputs), spec.identity, spec.profile, "fp16")
    return to_fp16(network)


def made_up_calibrator(spec: ModelSpec) -> Calibrator:
    """Tables that move every score, and use its size and each context feature."""
    small, large = (Curve((-20.0, 0.0, 20.0), (-20.0, lift, 20.0)) for lift in (0.5, 1.5))
    tables = Tables(
        temperature=2.0,
        shared=Surface((0.05, 0.5), (small, large)),
        context={name: Curve((0.0, 1.0), (0.0, 0.2)) for name in spec.context},
    )
    vocabulary = spec.identity.vocabulary
    return Calibrator(method="made up", class_names=vocabulary, identity=spec.identity, tables=tables)
