import json

import cv2
import numpy as np
import pytest
from support import DEMO_MODEL, as_rows, frame, pycocotools_figures, random_run, write_coco

from edgecal import sdk
from edgecal.runtime import EdgecalError, Ensemble
from edgecal.runtime.calibration.tables import Tables
from edgecal.sdk.commands import augmentation
from edgecal.sdk.demo.scenes import write_scenes
from edgecal.sdk.methods import METHODS, box_size
from edgecal.sdk.methods.samples import Fitted
from edgecal.sdk.scoring.matching import Correctness, Matcher
from edgecal.sdk.scoring.thresholds import best_thresholds


def test_apply_keeps_every_row_and_agrees_with_evaluate(tmp_path):
    sdk.fit(random_run(0, 100), tmp_path / "calibrator.json")
    labels, results = write_coco(random_run(1), tmp_path)
    rows = [row | {"track": index} for index, row in enumerate(json.loads(results.read_text()))][::-1]
    results.write_text(json.dumps(rows))
    (tmp_path / "bare.json").write_text(json.dumps(json.loads(labels.read_text()) | {"annotations": []}))
    sdk.apply(tmp_path / "calibrator.json", results, tmp_path / "bare.json", tmp_path / "out.json")
    written = json.loads((tmp_path / "out.json").read_text())
    assert [row | {"score": 0} for row in written] == [row | {"score": 0} for row in rows]
    report = sdk.evaluate(detections=results, labels=labels, calibrator=tmp_path / "calibrator.json").data
    for name, value in pycocotools_figures(labels, tmp_path / "out.json").items():
        assert report["figures"]["calibrated"][name]["value"] == pytest.approx(value, abs=1e-3)
    assert report["changes"]["calibrated"]["brier"]["value"] < 0


def test_a_calibrator_with_graph_features_still_applies_to_a_results_file(tmp_path, run, calibrator):
    labels, results = write_coco(run, tmp_path)
    assert "suppressed" in " ".join(json.loads(calibrator.read_text())["tables"]["context"])
    sdk.apply(calibrator, results, labels, tmp_path / "out.json")
    assert (
        pycocotools_figures(labels, tmp_path / "out.json")["brier"]
        < pycocotools_figures(labels, results)["brier"]
    )


def test_a_worse_fit_gives_way_and_says_so(monkeypatch):
    monkeypatch.setattr(box_size, "fit_box_size", lambda samples: Fitted(Tables(temperature=5.0)))
    fitted = sdk.fit(random_run(0), method="box-size")
    assert fitted.calibrator.tables == Tables() and "gave way" in fitted.report.notes[-1]


def test_too_little_data_and_foreign_options_are_refused():
    with pytest.raises(EdgecalError, match="at least 10 images"):
        sdk.fit(random_run(0, images=4))
    with pytest.raises(EdgecalError, match="takes no --criterion"):
        sdk.fit(random_run(0), criterion="ap")
    assert "overstates" in sdk.fit(random_run(0), training_images=True).report.cautions[0]


def test_the_target_is_stored_and_judged_against():
    fitted = sdk.fit(random_run(0, 200), correct="iou")
    report = sdk.evaluate(random_run(1, 200), calibrator=fitted.calibrator).data
    assert report["correct"] == "iou" and report["figures"]["calibrated"]["ece"]["value"] < 2


def test_compare_has_every_method():
    assert list(sdk.evaluate(random_run(0), compare=True).data["figures"]) == ["raw", *METHODS]


def test_f1_thresholds_are_the_best_there_are():
    run = random_run(0, 100)
    matcher, scores = Matcher(run), 1 / (1 + np.exp(-run.survivors.logit))
    hit, counted = matcher.outcomes(scores, Correctness.parse(0.5))
    for class_id, threshold in enumerate(best_thresholds(matcher, scores, 0.5)["f1"].values):
        own = counted & (run.survivors.class_id == class_id)
        f1 = [
            2 * hit[own & (scores >= x)].sum() / ((own & (scores >= x)).sum() + matcher.objects[class_id])
            for x in (threshold, *scores[own])
        ]
        assert f1[0] == pytest.approx(max(f1))


def test_calibrate_fits_the_input_to_frames_of_one_shape_and_says_so(tmp_path):
    labels = json.loads(write_scenes(tmp_path / "labels.json", range(60)).read_text())
    for image in labels["images"]:
        path = str(tmp_path / "images" / image["file_name"])
        right, below = 720 - image["width"], 405 - image["height"]
        cv2.imwrite(path, cv2.copyMakeBorder(cv2.imread(path), 0, below, 0, right, cv2.BORDER_REPLICATE))
        image |= {"width": 720, "height": 405}
    (tmp_path / "labels.json").write_text(json.dumps(labels))
    done = sdk.calibrate(DEMO_MODEL, tmp_path / "labels.json", tmp_path / "wide.onnx")
    assert done.model.identity.input_size == (160, 256)
    assert any("160x256" in note and "--input-size 256x256" in note for note in done.notes)


def test_test_time_augmentation(tmp_path, scenes):
    sdk.fit_tta(DEMO_MODEL, scenes, tmp_path / "tta.json", scales=[1, 1.5])
    unseen = write_scenes(tmp_path / "unseen/labels.json", range(900, 1000))
    sdk.export(DEMO_MODEL, tmp_path / "raw.onnx")
    figures = []
    for model in ("raw.onnx", "tta.json"):
        sdk.detect(tmp_path / model, unseen, threshold=0.001, coco=tmp_path / "results.json")
        figures.append(pycocotools_figures(unseen, tmp_path / "results.json"))
    assert figures[1]["ap50"] > figures[0]["ap50"] + 1 and figures[1]["working_ece"] < 6
    with Ensemble(tmp_path / "tta.json") as ensemble:
        everything = ensemble(frame(), 0.1)
        assert np.array_equal(
            as_rows(ensemble(frame(), 0.1, classes=["star"])),
            as_rows(everything[everything.class_name == "star"]),
        )


def test_a_failed_tta_leaves_earlier_files_alone(tmp_path, tmp_path_factory, monkeypatch):
    scenes = write_scenes(tmp_path_factory.mktemp("few") / "labels.json", range(20))
    names = ("tta.json", "tta.128x128.onnx", "tta.128x128.run.npz", "tta.256x256.onnx", "tta.256x256.run.npz")
    for name in names:
        (tmp_path / name).write_text("earlier")

    def fail(*arguments):
        raise EdgecalError("The last step failed.")

    monkeypatch.setattr(augmentation, "merge_scales", fail)
    with pytest.raises(EdgecalError, match="last step"):
        sdk.fit_tta(
            DEMO_MODEL, scenes, tmp_path / "tta.json", scales=[0.5, 1], method="platt", overwrite=True
        )
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == dict.fromkeys(names, "earlier")


def test_a_misspelt_keyword_is_a_type_error():
    for call in (sdk.fit, sdk.evaluate):
        with pytest.raises(TypeError, match="methd"):
            call(random_run(0), methd="platt")
