"""OWL-ViT: a small one with random weights on every target, and the published one on two images."""

import json
import os

import numpy as np
import pytest
from checkpoint_files import write_owl
from huggingface_hub import try_to_load_from_cache
from support import as_rows, assert_same, frame

from edgecal import sdk
from edgecal.runtime import Detector, EdgecalError

PUBLISHED = "google/owlvit-base-patch32"


@pytest.fixture(scope="module")
def owl(tmp_path_factory):
    return write_owl(tmp_path_factory.mktemp("owl"))


@pytest.fixture(scope="module")
def detector(owl, tmp_path_factory):
    path = tmp_path_factory.mktemp("exported") / "owl.onnx"
    sdk.export(owl, path, classes="cat,dog")
    return Detector(path)


def test_results_keep_the_plain_names_and_sizes_are_those_in_the_frame(detector):
    pixels = frame()[:100]
    assert detector.spec.identity.template == "a photo of a NAME"
    assert set(detector(pixels, 0).class_name) == {"cat", "dog"}
    found = detector.observe(pixels).survivors
    sides = found.xyxy[:, 2:] - found.xyxy[:, :2]
    assert found.size == pytest.approx(np.sqrt(sides.prod(axis=1)) / max(pixels.shape), abs=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"target": "tensorrt"},
        {"target": "openvino"},
        {"max_prompts": 5},
        {"frozen": True, "batch": 2, "frame_size": frame().shape[:2], "input_format": "float"},
    ],
)
def test_every_kind_of_export_gives_the_same_detections(owl, detector, tmp_path, options):
    sdk.export(owl, tmp_path / "other.onnx", classes="cat,dog", **options)
    expected = as_rows(detector(frame(), 0.3))
    assert len(expected) > 5
    assert_same(as_rows(Detector(tmp_path / "other.onnx")(frame(), 0.3)), expected, scores=1e-4)


@pytest.mark.parametrize("precision", ["fp16", "int8"])
@pytest.mark.parametrize("target", ["cpu", "tensorrt"])
def test_lower_precisions_stay_near(owl, detector, tmp_path, target, precision):
    options = {"target": target, "precision": precision, "images": [frame(i) for i in range(4)]}
    sdk.export(owl, tmp_path / "low.onnx", classes="cat,dog", **options)
    low, full = (x(frame(9), 0).confidence[:20] for x in (Detector(tmp_path / "low.onnx"), detector))
    assert low == pytest.approx(full, abs=0.05)


def test_other_folders_are_refused(tmp_path):
    with pytest.raises(EdgecalError, match=r"has no config\.json"):
        sdk.export(tmp_path, tmp_path / "model.onnx", classes="cat")
    (tmp_path / "config.json").write_text('{"model_type": "owlv2"}')
    with pytest.raises(EdgecalError, match="model_type is 'owlv2'"):
        sdk.export(tmp_path, tmp_path / "model.onnx", classes="cat")


def test_the_published_model_gives_the_recorded_scores_of_transformers(data, tmp_path):
    if not (os.environ.get("CI") or isinstance(try_to_load_from_cache(PUBLISHED, "model.safetensors"), str)):
        pytest.skip(f"{PUBLISHED} (613 MB) is not in the Hugging Face cache")
    labels = json.loads((data / "coco/test.json").read_text())
    recorded = json.loads((data / "detections/coco_owlvit/test_detections.json").read_text())
    names = {category["id"]: category["name"] for category in labels["categories"]}
    sdk.export(PUBLISHED, tmp_path / "owl.onnx", classes="coco")
    detector = Detector(tmp_path / "owl.onnx")
    for image in labels["images"][:2]:
        best = sorted((x for x in recorded if x["image_id"] == image["id"]), key=lambda x: -x["score"])[:3]
        found = detector(data / "coco/images" / image["file_name"], 0)
        assert found.class_name[:3].tolist() == [names[x["category_id"]] for x in best]
        assert found.confidence[:3] == pytest.approx([x["score"] for x in best], abs=1e-3)
        assert found.xyxy[:3, :2] == pytest.approx(np.array([x["bbox"][:2] for x in best]), abs=2)
