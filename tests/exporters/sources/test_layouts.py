"""The layouts that users bring, rebuilt around the demo's network so that all must give its detections."""

import json

import numpy as np
import onnx
import pytest
from onnx import helper
from support import DEMO_MODEL, as_rows, assert_same, frame

from edgecal import sdk
from edgecal.exporters.graph.builder import Builder, tensor_info
from edgecal.exporters.graph.editing import Index, rebuild, simplify
from edgecal.exporters.sources.layouts import Grid
from edgecal.runtime import Detector, EdgecalError
from edgecal.runtime.formats.vocabulary import read_classes
from edgecal.sdk.demo.scenes import CLASS_NAMES

CENTRES, STRIDES = Grid((256, 256), (8, 16, 32)).anchors()


def variant(ending):
    model, graph = simplify(onnx.load(DEMO_MODEL)), Builder("test")
    index = Index(model)
    joined = index.producer["output0"]
    scores = graph.value(index.producer[joined.input[-1]].input[0]).transpose(0, 2, 1).op("Sigmoid")
    centre, size = (graph.value(name).transpose(0, 2, 1) for name in joined.input[:2])
    boxes = graph.concat([centre - size * 0.5, centre + size * 0.5], axis=2)
    return rebuild(model, graph, outputs=[value.name for value in ending(graph, scores, boxes)])


def distances(boxes):
    return (boxes - np.tile(CENTRES, 2)) * [-1.0, -1.0, 1.0, 1.0] / STRIDES


def maps(graph, scores, boxes):
    rows = graph.concat([graph.value(graph.nodes[0].output[0]), distances(boxes)], axis=2).transpose(0, 2, 1)
    return [
        rows.slice(a, b, axis=2).reshape(1, 10, n, n)
        for a, b, n in ((0, 1024, 32), (1024, 1280, 16), (1280, 1344, 8))
    ]


def plugin(graph, scores, boxes):
    graph.nodes.append(
        helper.make_node("EfficientNMS_TRT", [boxes.name, scores.name], ["num_dets"], domain="TRT")
    )
    return [graph.value("num_dets")]


def batched_plugin(graph, scores, boxes):
    inputs = [boxes.unsqueeze(2).name, scores.name]
    graph.nodes.append(helper.make_node("BatchedNMSDynamic_TRT", inputs, ["num_dets"], domain="TRT"))
    return [graph.value("num_dets")]


LAYOUTS = {
    "official": lambda graph, scores, boxes: [scores, boxes],
    "boxes first": lambda graph, scores, boxes: [boxes, scores],
    "distances": lambda graph, scores, boxes: [scores, distances(boxes)],
    "model only": maps,
    "with NMS": lambda graph, scores, boxes: [
        boxes.op("NonMaxSuppression", scores.transpose(0, 2, 1), [100])
    ],
    "with the plugin": plugin,
    "with the plugin of TensorRT 7": batched_plugin,
}


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    path = tmp_path_factory.mktemp("plain") / "model.onnx"
    sdk.export(DEMO_MODEL, path)
    return as_rows(Detector(path)(frame(), 0.01))


def detections(model, folder, **options):
    onnx.save(model, folder / "source.onnx")
    sdk.export(folder / "source.onnx", folder / "model.onnx", **{"classes": CLASS_NAMES} | options)
    detector = Detector(folder / "model.onnx")
    return detector.spec.head, as_rows(detector(frame(), 0.01))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_official_layouts_are_folded(tmp_path, expected, layout):
    head, found = detections(variant(LAYOUTS[layout]), tmp_path)
    assert head.startswith("YOLO-World") and head.endswith("folded")
    assert ("distances" in head) == (layout == "distances")
    assert_same(found, expected)


def test_a_head_that_is_not_linear_is_left_as_it_is(tmp_path, expected):
    def bent(graph, scores, boxes):
        return [graph.value(graph.nodes[0].output[0]).op("Min", 12.0).op("Max", -9.0).op("Sigmoid"), boxes]

    head, found = detections(variant(bent), tmp_path)
    assert head.endswith("left as it is")
    assert_same(found, expected)


def test_a_text_input_is_frozen_from_a_file(tmp_path, expected):
    model = variant(LAYOUTS["official"])
    index = Index(model)
    name = next(
        x
        for node in index.nodes
        if node.op_type == "Einsum"
        for x in node.input
        if index.constants.get(x) and len(index.constants[x].dims) == 2
    )
    np.save(tmp_path / "text.npy", index.constant(name))
    model.graph.initializer.remove(index.constants[name])
    model.graph.input.append(tensor_info(name, ["classes", 32]))
    with pytest.raises(EdgecalError, match="--text-embeddings"):
        detections(model, tmp_path)
    assert_same(detections(model, tmp_path, text_embeddings=tmp_path / "text.npy")[1], expected)


def test_the_padding_prompt_never_shows(tmp_path, expected):
    hidden = int(expected[0, 5])
    names = [" " if index == hidden else name for index, name in enumerate(CLASS_NAMES)]
    assert_same(
        detections(onnx.load(DEMO_MODEL), tmp_path, classes=names)[1], expected[expected[:, 5] != hidden]
    )


@pytest.mark.parametrize(
    ("ending", "reason"),
    [
        (lambda graph, scores, boxes: [boxes], "without-nms"),
        (lambda graph, scores, boxes: [scores * 50.0, boxes], "without-nms"),
        (
            lambda graph, scores, boxes: [graph.concat([boxes, scores], axis=2).slice(0, 300, axis=1)],
            "leave out nms=False",
        ),
        (
            lambda graph, scores, boxes: [boxes.op("NonMaxSuppression", scores.max(2).unsqueeze(1))],
            "cannot be cut",
        ),
    ],
)
def test_other_outputs_are_refused_with_the_flags_to_use(tmp_path, ending, reason):
    with pytest.raises(EdgecalError, match=reason):
        detections(variant(ending), tmp_path)


def test_external_weights_must_lie_in_the_models_folder(tmp_path):
    (folder := tmp_path / "inner").mkdir()
    onnx.save(
        onnx.load(DEMO_MODEL), folder / "source.onnx", save_as_external_data=True, location="weights.bin"
    )
    sdk.export(folder / "source.onnx", tmp_path / "model.onnx")
    (folder / "weights.bin").rename(tmp_path / "weights.bin")
    for location in ("../weights.bin", str(tmp_path / "weights.bin")):
        model = onnx.load(folder / "source.onnx", load_external_data=False)
        for tensor in filter(lambda x: x.external_data, model.graph.initializer):
            tensor.external_data[0].value = location
        (folder / "moved.onnx").write_bytes(model.SerializeToString())
        with pytest.raises(EdgecalError, match="must lie in the model's folder"):
            sdk.export(folder / "moved.onnx", tmp_path / "other.onnx")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("names.txt", "\ufeffhard hat\r\ncafé \r\n\r\n"),
        ("prompts.json", json.dumps([["hard hat", "helmet"], ["café"]])),
        (
            "labels.json",
            json.dumps({"categories": [{"id": 7, "name": "café"}, {"id": 2, "name": "hard hat"}]}),
        ),
    ],
)
def test_class_files(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert read_classes(tmp_path / name) == read_classes("hard hat, café") == ("hard hat", "café")
