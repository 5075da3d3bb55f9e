"""What exporters and users do to a graph. Each variant of the demo's network must give its detections."""

import json

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from support import DEMO_MODEL, as_rows, assert_same, frame

from edgecal import sdk
from edgecal.exporters.graph.builder import Builder, tensor_info
from edgecal.exporters.graph.editing import Index, attribute, copy_node, rebuild, simplify
from edgecal.exporters.sources.layouts import Grid, decode_maps
from edgecal.runtime import Detector, EdgecalError
from edgecal.runtime.formats.vocabulary import read_classes
from edgecal.sdk.demo.scenes import CLASS_NAMES

ANCHORS = 1344


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    path = tmp_path_factory.mktemp("plain") / "model.onnx"
    sdk.export(DEMO_MODEL, path)
    return Detector(path)


@pytest.fixture
def model():
    return simplify(onnx.load(DEMO_MODEL))


def exported(model, folder, metadata=(), **options):
    helper.set_model_props(model, {"names": str(dict(enumerate(CLASS_NAMES))), **dict(metadata)})
    onnx.save(model, folder / "source.onnx")
    sdk.export(folder / "source.onnx", folder / "model.onnx", **options)
    return Detector(folder / "model.onnx")


def assert_detects_like(detector, plain):
    assert_same(as_rows(detector(frame(), 0.01)), as_rows(plain(frame(), 0.01)))


def with_extra_rows(model, rows):
    """As a segmentation, pose or oriented head adds them: from a convolution of its own."""
    graph, image = Builder("extra"), model.graph.input[0].name
    maps = graph.value(image).op("Conv", np.ones((rows, 3, 4, 4)), strides=(4, 4))
    extra = maps.reshape(1, rows, -1).slice(0, ANCHORS, axis=2)
    return graph, graph.concat([graph.value("output0"), extra], axis=1).name, maps.name


@pytest.mark.parametrize("task", ["segment", "pose"])
def test_masks_and_keypoints_are_left_out(model, plain, tmp_path, task):
    graph, table, prototypes = with_extra_rows(model, 32)
    ends = [table, prototypes] if task == "segment" else [table]
    detector = exported(rebuild(model, graph, outputs=ends), tmp_path, {"task": task})
    assert detector.spec.head == "Ultralytics, folded"
    assert_detects_like(detector, plain)


@pytest.mark.parametrize(
    ("metadata", "options", "reason"),
    [
        ({"task": "obb"}, {"add_padding": True}, "oriented boxes"),
        ({"end2end": "True"}, {}, "NMS-free head.*without nms=False"),
        ({}, {"add_padding": True}, "padding prompt, which this model lacks"),
        ({}, {"classes": CLASS_NAMES[::-1]}, "detects its own classes.*--rename-classes"),
        ({}, {"max_prompts": 8}, "built in, so --max-prompts cannot apply"),
    ],
)
def test_what_the_file_says_of_itself_is_heeded(model, tmp_path, metadata, options, reason):
    with pytest.raises(EdgecalError, match=reason):
        exported(model, tmp_path, metadata, **options)


def test_classes_are_renamed_only_on_purpose(model, tmp_path):
    assert exported(model, tmp_path, classes=list("abcdef"), rename_classes=True).class_names == tuple(
        "abcdef"
    )
    shouted = tuple(name.upper() for name in CLASS_NAMES)
    assert exported(model, tmp_path, classes=shouted).class_names == shouted


def test_a_graph_in_fp16(model, plain, tmp_path):
    scales = {node.input[2] for node in model.graph.node if node.op_type == "Resize"}
    for tensor in model.graph.initializer:
        if tensor.data_type == TensorProto.FLOAT and tensor.name not in scales:
            tensor.CopyFrom(
                numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float16), tensor.name)
            )
    for end in (model.graph.input[0], model.graph.output[0]):
        end.type.tensor_type.elem_type = TensorProto.FLOAT16
    onnx.checker.check_model(model, full_check=True)
    found, expected = exported(model, tmp_path)(frame(), 0.5), plain(frame(), 0.5)
    assert found.confidence == pytest.approx(expected.confidence, abs=0.01) and len(expected)


def test_a_static_batch(model, plain, tmp_path):
    index, graph, nodes = Index(model), Builder("batch"), []
    for node in index.nodes:
        inputs = list(node.input)
        if node.op_type == "Reshape" and index.constant(inputs[1])[0] == 1:
            inputs[1] = graph.constant([4, *index.constant(inputs[1])[1:]]).name
        nodes.append(copy_node(node, inputs, list(node.output)))
    image = tensor_info("images", (4, 3, 256, 256))
    detector = exported(rebuild(model, graph, nodes=nodes, inputs=[image], outputs=["output0"]), tmp_path)
    assert detector.spec.head == "Ultralytics, folded"
    assert_detects_like(detector, plain)


def test_inner_tensors_may_have_the_names_of_ours(model, plain, tmp_path):
    ours = ["logits", "detections", "count", "image", "content", "thresholds", "edgecal/scores", "/logits"]
    convolutions = [node.output[0] for node in model.graph.node if node.op_type == "Conv"]
    renamed = dict(zip(convolutions, ours, strict=False))
    for node in model.graph.node:
        node.name = "edgecal/tail"
        node.input[:] = [renamed.get(name, name) for name in node.input]
        node.output[:] = [renamed.get(name, name) for name in node.output]
    assert_detects_like(exported(model, tmp_path), plain)


def test_what_only_a_subgraph_reads_is_kept(model, plain, tmp_path):
    graph = Builder("choice")
    doubled, half = graph.value("output0") * 2.0, graph.constant(0.5)

    def branch(name):
        product = helper.make_node("Mul", [doubled.name, half.name], [name])
        return helper.make_graph([product], name, [], [tensor_info(name, (1, 10, ANCHORS))])

    is_bright = graph.value("images").op("ReduceMean", keepdims=0) > 0.5
    chosen = is_bright.op("If", then_branch=branch("bright"), else_branch=branch("dark"))
    assert_detects_like(exported(rebuild(model, graph, outputs=[chosen.name]), tmp_path), plain)


def test_reparameterised_attention_is_recognised_and_can_be_resized(model, plain, tmp_path):
    index, graph, replace = Index(model), Builder("reparameterised"), {}
    for maximum in (node for node in index.nodes if node.op_type == "ReduceMax"):
        product = index.producer[maximum.input[0]]
        assert attribute(product, "equation") == b"bmchw,nmc->bmhwn"
        features, guide = index.producer[product.input[0]].input[0], index.constant(product.input[1])
        prompts, heads, depth = guide.shape
        parts = graph.value(features).split(*[depth] * heads, axis=1)
        matches = [part.op("Conv", guide[:, head, :, None, None]) for head, part in enumerate(parts)]
        by_head = graph.concat(matches, axis=1).reshape(1, heads, prompts, *index.shape(features)[2:])
        replace[maximum.output[0]] = by_head.max(2).name
    model = rebuild(model, graph, replace=replace)
    assert_detects_like(exported(model, tmp_path), plain)
    assert exported(model, tmp_path, input_size=(128, 256)).spec.identity.input_size == (128, 256)


def test_a_head_whose_distances_may_be_negative(tmp_path):
    """YOLO26 has no bins, so most of its boxes can be inside out where there is no object."""
    graph, random, grid = Builder("head"), np.random.default_rng(0), Grid((64, 64), (8, 16, 32))
    image = graph.input("images", (1, 3, 64, 64))
    maps = [(image - 0.5).op("AveragePool", kernel_shape=(n, n), strides=(n, n)) for n in grid.strides]
    logits, sides = (
        [(x * float(n)).op("Tanh").op("Conv", random.normal(size=(n, 3, 1, 1)), np.zeros(n)) for x in maps]
        for n in (6, 4)
    )
    logits, boxes = decode_maps(logits, sides, 1, grid)
    low, high = boxes.split(2, 2, axis=1)
    table = graph.concat([(low + high) * 0.5, high - low, logits.op("Sigmoid")], axis=1)
    graph.output("output0", table.transpose(1, 0).unsqueeze(0), (1, 10, grid.count))
    assert exported(graph.model(), tmp_path).spec.head == "Ultralytics, linear, no fold needed"


def test_nan_is_named(model, tmp_path):
    graph = Builder("nan")
    broken = graph.value("output0") * np.float32("nan")
    with pytest.raises(EdgecalError, match="gives NaN"):
        exported(rebuild(model, graph, outputs=[broken.name]), tmp_path)


def test_the_official_exporters_empty_file_is_named(tmp_path):
    graph = Builder()
    graph.output("num_dets", graph.constant(np.zeros(0)), (0,))
    with pytest.raises(EdgecalError, match=r"has no input.*--without-nms"):
        exported(graph.model(), tmp_path)


ROBOFLOW = [
    {"id": 0, "name": "things", "supercategory": "none"},
    {"id": 1, "name": "no", "supercategory": "things"},
    {"id": 2, "name": "things", "supercategory": "things"},
]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("_annotations.coco.json", json.dumps({"categories": ROBOFLOW})),
        ("data.yaml", "train: ../train/images\nnc: 2\nnames: [no, things]\n"),
        ("data.yml", "names:\n  1: things\n  0: no\n"),
        ("row.txt", "no, things\r\n"),
    ],
)
def test_class_lists_of_labelling_tools(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert read_classes(tmp_path / name) == ("no", "things")
