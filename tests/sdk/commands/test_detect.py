"""`detect` keeps what it has finished, however it ends."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time

import cv2
import msgspec
import numpy as np
import pytest
from cameras import http_camera, write_clip
from support import frame, missing

from edgecal import sdk
from edgecal.runtime import Calibrator, Detector, EdgecalError, Incomplete
from edgecal.runtime.frames.sources import open_source

DETECT = [sys.executable, "-m", "edgecal.cli", "detect"]
EVERY_OUTPUT = ["--jsonl", "out.jsonl", "--coco", "out.json", "--draw", "out.mp4"]


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def assert_outputs_agree(folder):
    lines, rows = lines_of(folder / "out.jsonl"), json.loads((folder / "out.json").read_text())
    assert len(list(open_source(folder / "out.mp4"))) == len(lines) > 0
    assert len(rows) == sum(len(line["detections"]) for line in lines)
    assert not [path for path in folder.iterdir() if path.name.startswith(".")]
    return len(lines)


def stopped(folder, model, source, number, *options):
    """Status and messages of a `detect` that gets the signal once it has written something."""
    command = [*DETECT, model, source, *EVERY_OUTPUT, *options]
    with subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not any(x.stat().st_size > 2000 for x in folder.glob(".*.json")):
            time.sleep(0.01)
        process.send_signal(number)
        return process.wait(), process.stderr.read()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_stopped_video_keeps_its_frames_and_says_how_many(tmp_path, calibrated, number):
    status, said = stopped(tmp_path, calibrated, write_clip(tmp_path / "long.avi", 600), number)
    assert status == 128 + number and f"Finished {assert_outputs_agree(tmp_path)} of 600 frames" in said


def test_stopping_is_a_cameras_normal_end_and_a_restart_adds_to_its_lines(tmp_path, calibrated):
    with http_camera((3000, "drops"), (3000, "drops")) as url:
        assert stopped(tmp_path, calibrated, url, signal.SIGTERM)[0] == 0
        before = assert_outputs_agree(tmp_path)
        with (tmp_path / "out.jsonl").open("a") as file:
            file.write('{"frame":9,"na')
        sdk.detect(calibrated, url, jsonl=tmp_path / "out.jsonl", limit=2)
    assert len(lines_of(tmp_path / "out.jsonl")) == before + 2
    assert "secret" not in (tmp_path / "out.jsonl").read_text()


def test_a_lost_camera_is_not_a_success(tmp_path, calibrated):
    with http_camera((60, "drops")) as url, pytest.raises(Incomplete, match=r"Lost .* of 500 frames"):
        sdk.detect(calibrated, url, coco=tmp_path / "out.json", limit=500, reconnect=0.5)
    assert json.loads((tmp_path / "out.json").read_text())


def test_an_unreadable_image_costs_only_itself_and_no_earlier_result(tmp_path, calibrated, scenes):
    images = shutil.copytree(scenes.parent / "images", tmp_path / "images")
    (images / "stray.xml").write_text("<annotation><filename>00001.jpg</filename></annotation>")
    files = {"jsonl": tmp_path / "out.jsonl", "coco": tmp_path / "out.json"}
    assert sdk.detect(calibrated, images, **files).frames == 80
    (images / "00050.jpg").write_bytes(b"")
    with pytest.raises(Incomplete, match=r"00050.jpg is empty.* 79 of 80 frames.*out.partial.jsonl"):
        sdk.detect(calibrated, images, **files)
    assert (len(lines_of(files["jsonl"])), len(lines_of(tmp_path / "out.partial.jsonl"))) == (80, 79)
    assert len({row["image_id"] for row in json.loads((tmp_path / "out.partial.json").read_text())}) > 70


def test_a_cut_video_keeps_its_frames_but_fails(tmp_path, calibrated):
    clip = write_clip(tmp_path / "clip.avi")
    clip.write_bytes(clip.read_bytes()[: clip.stat().st_size * 9 // 10])
    with pytest.raises(Incomplete, match="cut short"):
        sdk.detect(
            calibrated,
            clip,
            jsonl=tmp_path / "out.jsonl",
            coco=tmp_path / "out.json",
            draw=tmp_path / "out.mp4",
        )
    assert 15 < assert_outputs_agree(tmp_path) < 20


@pytest.mark.parametrize(("size", "options"), [("1500k", EVERY_OUTPUT), ("200k", EVERY_OUTPUT[:4])])
def test_a_full_disk_spares_the_earlier_files_and_leaves_usable_ones(tmp_path, calibrated, size, options):
    isolated = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    if subprocess.run([*isolated, "true"], check=False).returncode:
        missing("mount namespaces are not allowed here")
    disk, kept, clip = tmp_path / "disk", tmp_path / "kept", write_clip(tmp_path / "clip.avi", 300)
    disk.mkdir()
    script = (
        f'mount -t tmpfs -o size={size} none disk && cd disk && "$@" --limit 3 && cp -r . ../earlier '
        '&& "$@"; status=$?; cp -r . ../kept; exit $status'
    )
    command = [*isolated, script, "sh", *DETECT, calibrated, clip, *options]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 1 and "Finished" in done.stderr and done.stdout.count("detections in") == 1
    for earlier in (tmp_path / "earlier").iterdir():
        assert (kept / earlier.name).read_bytes() == earlier.read_bytes()
    assert len(lines_of(kept / "out.partial.jsonl")) > 3 and json.loads(
        (kept / "out.partial.json").read_text()
    )
    if "--draw" in options:
        assert len(list(open_source(kept / "out.partial.mp4"))) > 3


@pytest.mark.parametrize("name", ["drawn", "out.mp4", "out.avi", "out.mkv"])
def test_a_second_run_replaces_its_own_drawings(tmp_path, calibrated, name):
    (tmp_path / "in").mkdir()
    for image in ("a.png", "b.jpg"):
        cv2.imwrite(str(tmp_path / "in" / image), frame())
    for _ in range(2):
        sdk.detect(calibrated, tmp_path / "in", draw=tmp_path / name, coco=tmp_path / "out.json")
    drawn = [cv2.imread(str(x.frame)) if name == "drawn" else x.frame for x in open_source(tmp_path / name)]
    assert len(drawn) == 2 and all(0 < cv2.absdiff(pixels, frame()).mean() < 30 for pixels in drawn)


def test_drawing_stays_in_its_folder(calibrated, tmp_path):
    (tmp_path / "set").mkdir()
    cv2.imwrite(str(tmp_path / "a.png"), frame())
    labels = {"images": [{"id": 1, "file_name": "../a.png"}], "categories": [{"id": 1, "name": "star"}]}
    (tmp_path / "set/labels.json").write_text(json.dumps(labels))
    sdk.detect(calibrated, tmp_path / "set/labels.json", draw=tmp_path / "drawn")
    assert (cv2.imread(str(tmp_path / "drawn/a.png")) != frame()).any()
    assert np.array_equal(cv2.imread(str(tmp_path / "a.png")), frame())


@pytest.mark.parametrize("option", ["jsonl", "coco"])
def test_results_go_through_a_pipe(tmp_path, calibrated, scenes, option):
    pipe, received = tmp_path / "pipe", []
    os.mkfifo(pipe)
    reader = threading.Thread(target=lambda: received.append(pipe.read_bytes()))
    reader.start()
    for path in (pipe, tmp_path / "file"):
        sdk.detect(calibrated, scenes, limit=3, **{option: path})
    reader.join()
    assert pipe.is_fifo() and received == [(tmp_path / "file").read_bytes()]


def test_each_of_several_sources_gets_its_own_video(tmp_path, calibrated):
    clips = [write_clip(tmp_path / "a.avi", 4), write_clip(tmp_path / "b.avi", 7)]
    sdk.detect(calibrated, clips, draw=tmp_path / "out.mp4", jsonl=tmp_path / "out.jsonl")
    assert [open_source(tmp_path / f"out.{number}.mp4").count for number in (1, 2)] == [4, 7]
    assert (
        sorted(line["source"] for line in lines_of(tmp_path / "out.jsonl")) == ["a.avi"] * 4 + ["b.avi"] * 7
    )


def test_an_unverified_calibrator_is_called_so(tmp_path, calibrated, calibrator, scenes, caplog):
    msgspec.structs.replace(Calibrator.load(calibrator), identity=None).save(tmp_path / "loose.json")
    assert not sdk.detect(calibrated, scenes, limit=1).unverified and "unverified" not in caplog.text
    assert sdk.detect(calibrated, scenes, limit=1, calibrator=tmp_path / "loose.json").data["unverified"]
    assert "unverified" in caplog.text


@pytest.mark.parametrize("options", [{"adapt": True}, {"threads": 1}, {"backend": "openvino"}])
def test_detect_drops_no_option_for_an_open_detector(calibrated, scenes, options):
    with pytest.raises(EdgecalError, match=next(iter(options))):
        sdk.detect(Detector(calibrated), scenes, **options)
