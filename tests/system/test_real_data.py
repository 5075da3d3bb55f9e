"""The main job on real images and models, judged by pycocotools on images that the fit never saw."""

import json

import pytest
from support import edgecal, pycocotools_figures

from edgecal import sdk


def test_calibrate_then_detect(data, tmp_path):
    model, results, test = tmp_path / "calibrated.onnx", tmp_path / "results.json", data / "coco/test.json"
    done = edgecal("calibrate", data / "models/world_n_coco80.onnx", data / "coco/fit.json", "-o", model)
    assert done.stdout.index("Working ECE") < done.stdout.index("Brier")
    edgecal("detect", model, test, "--threshold", 0.001, "--coco", results)
    figures = pycocotools_figures(test, results)
    assert figures["working_ece"] <= 3.0 and figures["ap50"] >= 49.0 and figures["map"] >= 33.1


def test_fit_then_apply_on_another_detectors_results(data, tmp_path):
    folder, calibrator, output = data / "detections/voc_yolov3", tmp_path / "c.json", tmp_path / "out.json"
    sdk.fit(output=calibrator, detections=folder / "fit_detections.json", labels=folder / "fit.json")
    sdk.apply(calibrator, folder / "test_detections.json", folder / "test.json", output)
    figures = pycocotools_figures(folder / "test.json", output)
    assert figures["brier"] <= 4.0 and figures["ap50"] >= 71.35 and figures["map"] >= 33.9


@pytest.mark.parametrize(
    ("model", "dataset", "options"),
    [
        ("world_n_coco80", "home", {"class_map": "sofa=couch,table=dining table"}),
        ("yolox_nano", "coco", {"classes": "coco"}),
        ("yolov8n_int8", "coco", {}),
    ],
)
def test_other_models_and_data_improve_on_held_out_images(data, tmp_path, model, dataset, options):
    labels = data / dataset
    if dataset == "coco":
        whole, labels = json.loads((data / "coco/fit.json").read_text()), tmp_path / "part.json"
        ids = {image["id"] for image in whole["images"][:100]}
        boxes = [box for box in whole["annotations"] if box["image_id"] in ids]
        labels.write_text(json.dumps(whole | {"images": whole["images"][:100], "annotations": boxes}))
        options = options | {"images": data / "coco/images"}
    report = sdk.calibrate(data / f"models/{model}.onnx", labels, tmp_path / "model.onnx", **options)
    before, after = (figures["brier"]["value"] for figures in report.data["figures"].values())
    assert after < before
