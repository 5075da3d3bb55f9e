import json
import threading
import time

import cv2
import numpy as np
import pytest
from support import as_rows, frame

from edgecal import sdk
from edgecal.runtime import Detector, EdgecalError
from edgecal.runtime.frames.sources import SourceFrame, newest_only, open_source


@pytest.fixture
def clip(tmp_path):
    writer = cv2.VideoWriter(str(tmp_path / "clip.avi"), cv2.VideoWriter.fourcc(*"MJPG"), 12, (320, 240))
    for seed in range(20):
        writer.write(cv2.resize(frame(seed), (320, 240)))
    writer.release()
    return tmp_path / "clip.avi"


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


def test_a_broken_video_is_an_error_and_writes_nothing(calibrated, clip, tmp_path):
    clip.write_bytes(clip.read_bytes()[: clip.stat().st_size // 3])
    with pytest.raises(EdgecalError, match="cut short"):
        sdk.detect(calibrated, clip, jsonl=tmp_path / "out.jsonl")
    assert list(tmp_path.iterdir()) == [clip]


def test_a_live_source_gives_the_newest_frame():
    asked, produced = threading.Event(), threading.Event()

    def camera():
        yield SourceFrame(0, "", None)
        asked.wait()
        yield from (SourceFrame(index, "", None) for index in range(1, 100))
        produced.set()

    frames = newest_only(camera())
    assert next(frames).index == 0
    asked.set()
    produced.wait()
    assert [item.index for item in frames] == [99]


def test_a_network_stream_is_read_and_its_password_is_kept_out(calibrated, tmp_path):
    from http.server import BaseHTTPRequestHandler, HTTPServer

    class Camera(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
            self.end_headers()
            for seed in range(60):
                picture = cv2.imencode(".jpg", frame(seed % 3)[:160, :160])[1].tobytes()
                self.wfile.write(b"--frame\r\nContent-Type: image/jpeg\r\n\r\n" + picture + b"\r\n")
                time.sleep(0.005)

    with HTTPServer(("127.0.0.1", 0), Camera) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        sdk.detect(
            calibrated,
            f"http://me:secret@127.0.0.1:{server.server_port}/cam",
            jsonl=tmp_path / "live.jsonl",
            limit=1,
        )
    text = (tmp_path / "live.jsonl").read_text()
    assert json.loads(text)["size"] == [160, 160] and "secret" not in text


def test_drawing_stays_in_its_folder_and_spares_the_originals(calibrated, tmp_path):
    (tmp_path / "set").mkdir()
    cv2.imwrite(str(tmp_path / "a.png"), frame())
    labels = {"images": [{"id": 1, "file_name": "../a.png"}], "categories": [{"id": 1, "name": "star"}]}
    (tmp_path / "set/labels.json").write_text(json.dumps(labels))
    sdk.detect(calibrated, tmp_path / "set/labels.json", draw=tmp_path / "drawn")
    assert (cv2.imread(str(tmp_path / "drawn/a.png")) != frame()).any()
    with pytest.raises(EdgecalError, match="replace the image itself"):
        sdk.detect(calibrated, tmp_path / "a.png", draw=tmp_path)
    assert np.array_equal(cv2.imread(str(tmp_path / "a.png")), frame())
