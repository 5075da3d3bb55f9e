import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from support import DEMO_MODEL, random_run

from edgecal import sdk
from edgecal.runtime import Detector, EdgecalError, Run
from edgecal.sdk.runs import collecting
from edgecal.sdk.runs.joining import merge_runs
from edgecal.sdk.scoring.matching import Matcher


def assert_equal_runs(ours, theirs):
    assert list(ours.image_names) == list(theirs.image_names) and np.array_equal(ours.logits, theirs.logits)
    for part in ("survivors", "labels"):
        for name in ("image", "class_id", "xyxy"):
            assert np.array_equal(getattr(getattr(ours, part), name), getattr(getattr(theirs, part), name))


def test_a_killed_job_goes_on_where_it_stopped(tmp_path, calibrated, scenes, run, monkeypatch):
    program = f"""
import os, signal
from edgecal.runtime import Detector
from edgecal.sdk import collect
from edgecal.sdk.runs import collecting
collecting._SECONDS_PER_PART, observe, calls = 0, Detector.observe, iter(range(30))
Detector.observe = lambda *a: os.kill(os.getpid(), signal.SIGKILL) if next(calls, -1) < 0 else observe(*a)
collect({str(calibrated)!r}, {str(scenes)!r}, "run.npz")
"""
    assert subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=False).returncode == -9
    observe, calls = Detector.observe, []
    monkeypatch.setattr(Detector, "observe", lambda *arguments: calls.append(1) or observe(*arguments))
    sdk.collect(calibrated, scenes, tmp_path / "run.npz")
    assert len(calls) == 50 and [path.name for path in tmp_path.iterdir()] == ["run.npz"]
    assert_equal_runs(Run.load(tmp_path / "run.npz"), run)


def test_a_corrupt_image_is_named_and_changed_images_are_done_again(
    tmp_path, calibrated, scenes, monkeypatch
):
    monkeypatch.setattr(collecting, "_SECONDS_PER_PART", 0)
    images = shutil.copytree(scenes.parent / "images", tmp_path / "images")
    good = (images / "00009.jpg").read_bytes()
    (images / "00009.jpg").write_bytes(good[:2000])
    with pytest.raises(EdgecalError, match=r"00009\.jpg.*Finished 9 of 12"):
        sdk.collect(calibrated, images, tmp_path / "run.npz", limit=12)
    assert len(Run.load(tmp_path / "run.npz").image_names) == 9
    for name in ("00009.jpg", "00004.jpg"):
        (images / name).write_bytes(good)
    resumed = sdk.collect(calibrated, images, tmp_path / "run.npz", limit=12)
    assert resumed.labels is None and np.array_equal(
        resumed.logits, sdk.collect(calibrated, images, limit=12).logits
    )


def test_a_failed_calibration_keeps_the_earlier_files_and_its_own_work(
    tmp_path, calibrated, scenes, monkeypatch
):
    shutil.copytree(calibrated.parent, tmp_path, dirs_exist_ok=True)
    earlier = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(EdgecalError, match="recall"):
        sdk.calibrate(DEMO_MODEL, scenes, tmp_path / "model.onnx", want_recall=0.999, nms_iou=0.6)
    assert {path: path.read_bytes() for path in earlier} == earlier
    (tmp_path / "model.run.npz.parts/mine.txt").write_text("mine")
    monkeypatch.setattr(Detector, "observe", None)
    sdk.calibrate(DEMO_MODEL, scenes, tmp_path / "model.onnx", nms_iou=0.6)
    assert [path.name for path in (tmp_path / "model.run.npz.parts").iterdir()] == ["mine.txt"]


@pytest.mark.parametrize("options", [{"threads": 1}, {"backend": "openvino"}, {"precision": "int8"}])
def test_no_option_is_dropped_for_an_open_detector(calibrated, scenes, options):
    with pytest.raises(EdgecalError, match=next(iter(options))):
        sdk.collect(Detector(calibrated), scenes, **options)


def test_shards_merge_into_the_whole_and_strangers_are_refused(calibrated, scenes, run):
    first, second, third = (sdk.collect(calibrated, scenes, shard=(number, 3)) for number in (1, 2, 3))
    assert_equal_runs(merge_runs([third, first, second]), run)
    other = sdk.collect(DEMO_MODEL, scenes, shard=(3, 3), nms_iou=0.5)
    for runs, reason in (
        ([first, second], "shards 1 to 3"),
        ([first, first], "count twice"),
        ([first, second, other], "budget"),
    ):
        with pytest.raises(EdgecalError, match=reason):
            sdk.fit(runs)


def test_a_class_counts_only_where_it_was_labelled():
    first, second = random_run(0), random_run(1)
    second = replace(second, labels=replace(second.labels, labelled=np.array([True, False, True])))
    merged = merge_runs([first, second])
    assert np.array_equal(
        Matcher(merged).judged, (merged.survivors.image < 30) | (merged.survivors.class_id != 1)
    )


def test_a_damaged_run_is_named(tmp_path, run):
    run.save(tmp_path / "run.npz")
    (tmp_path / "cut.npz").write_bytes((tmp_path / "run.npz").read_bytes()[:5000])
    np.savez(tmp_path / "other.npz", x=[1])
    for name, reason in (
        ("cut.npz", "cut short"),
        ("other.npz", "not a whole edgecal run"),
        ("absent.npz", "Cannot read"),
    ):
        with pytest.raises(EdgecalError, match=reason):
            Run.load(tmp_path / name)
