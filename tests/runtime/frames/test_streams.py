import json
import threading
import time
from itertools import takewhile

import numpy as np
import pytest
from cameras import http_camera, write_clip
from support import as_rows, frame

from edgecal import sdk
from edgecal.runtime import Detector, EdgecalError
from edgecal.runtime.frames import capture, sources
from edgecal.runtime.frames.live import in_turns
from edgecal.runtime.frames.sources import Frames, open_source


@pytest.fixture
def clip(tmp_path):
    return write_clip(tmp_path / "clip.avi")


def test_the_iterator_keeps_order_and_raises_in_turn(calibrated, tmp_path):
    detector, frames = Detector(calibrated), [frame(seed) for seed in range(15)]
    results = detector.stream([*frames, tmp_path / "absent.jpg"], 0.1)
    for index, pixels in enumerate(frames):
        result = next(results)
        assert result.index == index and np.array_equal(
            as_rows(result.detections), as_rows(detector(pixels, 0.1))
        )
    with pytest.raises(EdgecalError, match="absent"):
        next(results)


def test_a_generator_may_reuse_its_buffer(calibrated):
    def camera():
        buffer = np.empty((100, 100, 3), np.uint8)
        for seed in range(20):
            buffer[...] = frame(seed)[:100, :100]
            yield buffer

    for result in Detector(calibrated).stream(camera()):
        assert np.array_equal(result.frame, frame(result.index)[:100, :100])


def test_video_in_lines_and_video_out(calibrated, clip, tmp_path):
    report = sdk.detect(calibrated, clip, jsonl=tmp_path / "out.jsonl", draw=tmp_path / "out.mp4")
    lines = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert [line["frame"] for line in lines] == list(range(20))
    assert sum(len(line["detections"]) for line in lines) == report.data["detections"] > 20
    written = open_source(tmp_path / "out.mp4")
    assert written.rate == 12 and len(list(written)) == 20
    assert len(sdk.collect(calibrated, clip, tmp_path / "run.npz").image_names) == 20


@pytest.mark.parametrize("suffix", [".avi", ".mkv", ".mp4", ".ts"])
def test_a_video_that_lacks_only_its_last_bytes_is_not_a_success(tmp_path, suffix):
    clip = write_clip(tmp_path / f"clip{suffix}")
    stamps = [item.timestamp for item in open_source(clip)]
    assert np.diff(stamps) == pytest.approx([1 / 12] * 19, abs=0.002)
    clip.write_bytes(clip.read_bytes()[:-3001])
    with pytest.raises(EdgecalError, match=r"cut short|Cannot open"):
        list(open_source(clip))


def test_a_live_source_gives_the_newest_frame():
    asked, produced = threading.Event(), threading.Event()

    def camera():
        yield "0"
        asked.wait()
        yield from map(str, range(1, 100))
        produced.set()

    source = Frames(camera())
    source.live = True
    frames = in_turns([source])
    assert next(frames).index == 0
    asked.set()
    produced.wait()
    assert [item.index for item in frames] == [99]


@pytest.mark.parametrize("ending", ["drops", "stalls"])
def test_a_stream_is_reconnected_and_its_loss_is_an_error(ending, caplog, monkeypatch):
    monkeypatch.setattr(capture, "LONGEST_WAIT", 1.0)
    seen = []
    with (
        http_camera((60, ending), (60, "drops")) as url,
        pytest.raises(EdgecalError, match="--reconnect") as lost,
    ):
        seen.extend(open_source(url, reconnect=3))
    assert seen[-1].index >= 100 and abs(seen[-1].timestamp - time.time()) < 60
    assert "Reconnecting" in caplog.text and "is back" in caplog.text
    assert "secret" not in caplog.text + str(lost.value) + seen[0].name + seen[0].source


def test_a_csi_camera_by_its_number_is_sent_to_its_own_address(tmp_path, monkeypatch):
    (tmp_path / "video3").mkdir()
    (tmp_path / "video3/name").write_text("vi-output, imx219 9-0010\n")
    monkeypatch.setattr(sources, "_CAMERA_FOLDER", tmp_path)
    with pytest.raises(EdgecalError, match="csi://3"):
        open_source(3)
    assert sources._address_of("csi://3").location.startswith("nvarguscamerasrc sensor-id=3 !")


def test_several_sources_lose_no_frame_and_keep_their_names(calibrated, clip, scenes):
    detector, image = Detector(calibrated), scenes.parent / "images/00000.jpg"
    results = list(detector.stream([clip, image, clip]))
    by_source = {name: [x for x in results if x.source == name] for name in {x.source for x in results}}
    assert {name: len(own) for name, own in by_source.items()} == {
        "clip.avi (1)": 20,
        "00000.jpg": 1,
        "clip.avi (3)": 20,
    }
    for ours, alone in zip(by_source["clip.avi (3)"], detector.stream(clip), strict=True):
        assert (ours.index, ours.timestamp) == (alone.index, alone.timestamp)
        assert np.array_equal(as_rows(ours.detections), as_rows(alone.detections))


def test_a_stalled_camera_holds_no_other_up(calibrated, monkeypatch):
    monkeypatch.setattr(capture, "LONGEST_WAIT", 1.0)
    with http_camera((60, "stalls")) as door, http_camera((3000, "drops")) as yard:
        results = Detector(calibrated).stream({"door": door, "yard": yard})
        names = {result.source for result in takewhile(lambda result: result.index < 150, results)}
        results.close()
    assert names == {"door", "yard"}
