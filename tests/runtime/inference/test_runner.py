"""Batches, crowds, thresholds per class and forks, on the demo's detector."""

import logging
import subprocess
import sys

import cv2
import numpy as np
import pytest
from msgspec.structs import replace
from support import DEMO_MODEL, ROOT, as_rows, assert_same, frame

from edgecal import sdk
from edgecal.runtime import Calibrator, Detector, EdgecalError
from edgecal.runtime.backends import open_backend
from edgecal.runtime.calibration.calibrator import Thresholds

STORED = ROOT / "tests/stored/version-1"


class Counting:
    """A backend that counts its runs, and may spoil an output."""

    def __init__(self, model, spoil=None):
        self.inner, self.spoil, self.runs, self.staged = open_backend(model), spoil, 0, []

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def stage(self, image):
        self.staged.append(image)

    def run(self, image):
        self.runs += 1
        self.last = image
        return (self.spoil or dict)(dict(self.inner.run(image)))


def discs(across):
    pixels = np.full((256, 256, 3), 40, np.uint8)
    for x, y in np.ndindex(across, across):
        centre = [round((n + 0.5) * 256 / across) for n in (x, y)]
        cv2.circle(pixels, centre, 90 // across, (0, 220, 250), -1)
    return pixels


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    path = tmp_path_factory.mktemp("roomy") / "model.onnx"
    sdk.export(DEMO_MODEL, path, candidates=3840, survivors=80)
    return Detector(path)


@pytest.mark.parametrize("target", ["cpu", "tensorrt"])
def test_a_batch_is_one_run_and_its_crowd_is_whole(tmp_path, roomy, target):
    sdk.export(DEMO_MODEL, tmp_path / "model.onnx", target=target, candidates=128, survivors=80, batch=3)
    backend = Counting(tmp_path / "model.onnx")
    detector, blank = Detector(backend), np.zeros((90, 200, 3), np.uint8)
    frames = [frame(0), discs(6), frame(1)[:150], blank]
    found = detector(frames)
    assert len(found[1]) >= 36 and not any(each.truncated for each in found)
    for ours, pixels in zip(found, frames, strict=True):
        assert_same(as_rows(ours), as_rows(roomy(pixels)), scores=1e-4)
    strong = detector.observe(discs(6)).survivors.logit > -1.0986
    assert strong.sum() == len(found[1])

    backend.runs = 0
    assert [len(result.detections) for result in detector.stream([blank for _ in range(5)])] == [0] * 5
    assert backend.runs == 2 and detector([]) == []


def test_a_frozen_batch_runs_distinct_frames(tmp_path, roomy):
    sdk.export(DEMO_MODEL, tmp_path / "model.onnx", frozen=True, batch=2)
    backend, frames = Counting(tmp_path / "model.onnx"), [discs(2), discs(3)]
    for ours, pixels in zip(Detector(backend)(frames), frames, strict=True):
        assert_same(as_rows(ours), as_rows(roomy(pixels)), scores=1e-4)
    assert backend.runs == 1


def test_a_stream_stages_the_array_that_it_runs(calibrated):
    backend = Counting(calibrated)
    for result in Detector(backend).stream([frame(seed) for seed in range(3)]):
        assert backend.last is backend.staged[result.index]


def test_a_model_of_version_1_says_when_it_is_cut():
    detector = Detector(STORED / "model.onnx")
    assert not detector(STORED / "frame.png").truncated
    assert detector(discs(16), 0.001).truncated


def test_a_calibrator_of_version_1_loads_into_a_new_export(tmp_path):
    sdk.export(DEMO_MODEL, tmp_path / "model.onnx", calibrator=STORED / "calibrator.json")
    new, old = (Detector(x / "model.onnx")(STORED / "frame.png", 0.05) for x in (tmp_path, STORED))
    assert_same(as_rows(new), as_rows(old), scores=1e-3)


def test_nan_from_a_model_of_version_1_is_an_error():
    backend = Counting(
        STORED / "model.onnx", lambda outputs: outputs | {"logits": outputs["logits"] * np.nan}
    )
    with pytest.raises(EdgecalError, match="NaN"):
        Detector(backend)(frame())


def test_thresholds_per_class(calibrated):
    detector = Detector(calibrated)
    everything, (first, second) = detector(frame(), 0), detector.class_names[:2]
    f1 = detector.calibrator.thresholds["f1"].values[1]
    for threshold, (own, next_own, others) in (
        ({first: 0.01, second.upper(): 0.9}, (0.01, 0.9, 0.25)),
        (f"{first}=0.01, {second} = f1", (0.01, f1, 0.25)),
        (f"0.02,{first}=0.6", (0.6, 0.02, 0.02)),
    ):
        wanted = np.array([own, next_own, others, others, others, others], np.float32)[everything.class_id]
        assert_same(
            as_rows(detector(frame(), threshold)), as_rows(everything[everything.confidence >= wanted])
        )
    for threshold, reason in (
        ({"sqare": 0.5}, "Did you mean"),
        ({first: 50}, "between 0 and 1"),
        ({first: None}, "must be a number"),
        (f"{first}=0.5,{first}=0.2", "two values"),
        (float("nan"), "between 0 and 1"),
    ):
        with pytest.raises(EdgecalError, match=reason):
            detector(frame(), threshold)


def test_a_pooled_promise_is_not_passed_off_under_a_filter(calibrated, caplog):
    detector = Detector(calibrated)
    promised = Thresholds((0.5,) * 6, "half are found", guaranteed=True)
    detector.load_calibrator(replace(detector.calibrator, thresholds={"pooled": promised}))
    with caplog.at_level(logging.WARNING, "edgecal"):
        detector(frame(), "pooled")
        assert not caplog.messages
        for name in detector.class_names[:2]:
            detector(frame(), "pooled", classes=[name])
    assert len(caplog.messages) == 1 and "does not hold" in caplog.messages[0]


def test_classes_without_labels_are_marked(calibrated, calibrator):
    detector, loaded = Detector(calibrated), Calibrator.load(calibrator)
    detector.load_calibrator(replace(loaded, basis=("estimated", "answers", *("labels" for _ in range(4)))))
    found = detector(frame(), 0, one_label=True)
    assert found.estimated.any() and (found.estimated == (found.class_id == 0)).all()


def test_drift_is_kept_per_source(calibrated):
    detector = Detector(calibrated)
    detector([frame(seed) for seed in range(6)], source=["door", "door", "door", "door", "yard", "yard"])
    assert [detector.drift(name).frames for name in ("door", "yard", "roof")] == [2, 1, 0]
    with pytest.raises(EdgecalError, match="one source for each"):
        detector([frame()], source=["door", "yard"])


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_a_forked_child_can_close_and_exit(calibrated):
    program = f"""
import os, signal, sys, numpy
from edgecal.runtime import Detector
detector, frame = Detector({str(calibrated)!r}, threads=2), numpy.zeros((64, 64, 3), numpy.uint8)
detector(frame)
if (child := os.fork()) == 0:
    signal.alarm(200)
    detector(frame)
    detector.close()
    del detector
    sys.exit(7)
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), len(detector(frame)))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "7 0\n"
