import json
from dataclasses import replace

import cv2
import msgspec
import numpy as np
import pytest
from support import edgecal, frame, random_run, write_coco

from edgecal import sdk
from edgecal.runtime import EdgecalError
from edgecal.runtime.calibration.calibrator import FittedOn
from edgecal.sdk.runs.joining import join_runs, select_images


def test_images_of_the_fit_are_known_one_by_one(tmp_path):
    whole, first = random_run(0, 60), np.arange(60) < 30
    shard = select_images(whole, first)
    calibrator = sdk.fit(shard, method="shared-platt").calibrator
    cases = [
        (select_images(whole, ~first), 0),
        (select_images(whole, np.arange(60) < 10), 10),
        (join_runs([random_run(1), shard]), 30),
        (replace(random_run(2), image_names=shard.image_names), 0),
    ]
    for run, seen in cases:
        report = sdk.evaluate(run, calibrator=calibrator)
        assert report.fitted_images == seen and ("flatter" in str(report.data["notes"])) == (seen > 0)
    labels, results = write_coco(shard, tmp_path)
    assert sdk.evaluate(detections=results, labels=labels, calibrator=calibrator).fitted_images >= 27
    older = msgspec.structs.replace(calibrator, fitted_on=FittedOn(whole.info.dataset))
    assert [sdk.evaluate(run, calibrator=older).fitted_images for run in (whole, random_run(1))] == [None, 0]


def test_renamed_images_are_known_by_their_pixels(run, calibrator):
    moved = replace(run.labels, xyxy=run.labels.xyxy + 1)
    renamed = replace(run, image_names=np.char.add("copy of ", run.image_names), labels=moved)
    assert sdk.evaluate(renamed, calibrator=calibrator).fitted_images == 80


def test_precision_and_recall_per_class_equal_those_of_the_detector(tmp_path, calibrated, calibrator, scenes):
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    threshold = "disc=0.7,star=f1,0.4"
    printed = edgecal("evaluate", calibrated, scenes, "--threshold", threshold, "--json").stdout
    ours = json.loads(printed)["operating_points"][0]["classes"]
    sdk.detect(calibrated, scenes, threshold=threshold, coco=tmp_path / "results.json")
    truth = COCO(str(scenes))
    judge = COCOeval(truth, truth.loadRes(str(tmp_path / "results.json")), "bbox")
    judge.params.areaRng, judge.params.areaRngLbl = [[0, 1e10]], ["all"]
    judge.evaluate()
    for category in truth.cats.values():
        images = [own for own in judge.evalImgs if own and own["category_id"] == category["id"]]
        right = np.concatenate([own["dtMatches"][0] for own in images]) > 0
        objects = sum(len(own["gtIds"]) for own in images)
        found = ours[category["name"]]
        assert (found["precision"], found["recall"]) == pytest.approx((right.mean(), right.sum() / objects))


@pytest.mark.parametrize("dark", [False, True])
def test_unlabelled_footage_is_checked_for_drift(tmp_path, calibrated, calibrator, dark):
    for number in range(60):
        cv2.imwrite(str(tmp_path / f"{number}.png"), frame(number) // (3 if dark else 1))
    result = sdk.evaluate(tmp_path, model=calibrated, html=tmp_path / "report.html")
    assert (result.drifted, result.scenes) == (dark, 60)
    assert ("edgecal review" in (tmp_path / "report.html").read_text()) == dark
    from_run = sdk.evaluate(sdk.collect(calibrated, tmp_path), calibrator=calibrator)
    assert from_run.distance == pytest.approx(result.distance)


def test_what_needs_labels_says_so(run, calibrator):
    unlabelled = replace(select_images(run, np.arange(80) < 10), labels=None)
    assert sdk.evaluate(unlabelled, calibrator=calibrator).drifted is None
    with pytest.raises(EdgecalError, match="--calibrator"):
        sdk.evaluate(unlabelled)
    with pytest.raises(EdgecalError, match="--threshold needs labelled boxes"):
        sdk.evaluate(unlabelled, calibrator=calibrator, threshold=0.5)
    with pytest.raises(EdgecalError, match="has no answers"):
        sdk.fit(run, prior=calibrator)
