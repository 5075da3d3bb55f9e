import contextlib
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
from servers import JPEG, ask, eventually, serving
from support import DEMO_MODEL, edgecal, frame, shifted

from edgecal import sdk
from edgecal.runtime import Calibrator, Detector
from edgecal.runtime.frames.images import decode_image
from edgecal.runtime.server.addresses import listen
from edgecal.runtime.server.listening import MOST_CONNECTIONS


def test_routes_and_refusals(calibrated):
    expected = Detector(calibrated)(decode_image(JPEG, ""), 0.1).to_records()
    form = (
        b'--b\r\nContent-Disposition: form-data; name="image"; filename="a.jpg"\r\n\r\n'
        + JPEG
        + b"\r\n--b--\r\n"
    )
    with serving(calibrated, "--max-bytes", 200_000, "--max-pixels", 200_000) as (port, _):
        assert ask(port, "/detect?threshold=0.1", JPEG)[1]["detections"] == expected
        assert (
            ask(port, "/detect?threshold=0.1", form, content_type="multipart/form-data; boundary=b")[1][
                "detections"
            ]
            == expected
        )
        assert ask(port, "/health")[1]["status"] == "ok" and ask(port, "/model")[1]["classes"][0] == "disc"
        large = cv2.imencode(".png", cv2.resize(frame() * 0, (1000, 1000)))[1].tobytes()
        for status, route, body, headers in (
            (400, "/detect", JPEG[:900], {}),
            (400, "/detect", b"", {}),
            (400, "/detect", b"junk", {"content_type": "multipart/form-data; boundary=b"}),
            (400, "/detect?threshold=nan", JPEG, {}),
            (400, "/detect?classes=unicorn", JPEG, {}),
            (400, "/detect?treshold=0.5", JPEG, {}),
            (413, "/detect", large, {}),
            (413, "/detect", b"", {"content_length": "999999999"}),
            (413, "/detect", iter([JPEG] * (1 + 200_000 // len(JPEG))), {}),
            (403, "/model", None, {"host": "elsewhere.example"}),
            (403, "/detect", JPEG, {"origin": "http://elsewhere.example"}),
        ):
            answer = ask(port, route, body, **headers)
            assert answer[0] == status and answer[1]["error"], route
        metrics = ask(port, "/metrics")[1]
        assert "edgecal_request_seconds_count 2.0" in metrics and "edgecal_drift_alarm 0.0" in metrics


def test_another_address_needs_a_token(calibrated):
    assert "EDGECAL_TOKEN" in edgecal("serve", calibrated, "--host", "0.0.0.0", status=1).stderr
    with serving(calibrated, EDGECAL_TOKEN="sesame") as (port, _):
        assert [ask(port, route)[0] for route in ("/model", "/metrics", "/health")] == [401, 401, 200]
        status, answer = ask(port, "/detect", JPEG, authorization="Bearer wrong")
        assert status == 401 and "wrong" in answer["error"] and "wrong" not in ask(port, "/model")[1]["error"]
        assert ask(port, "/detect", JPEG, authorization="Bearer sesame")[0] == 200


def test_32_clients_with_bad_requests_and_a_swap(calibrated, calibrator, tmp_path):
    old, live, detector = Calibrator.load(calibrator), tmp_path / "live.json", Detector(calibrated)
    old.save(live)
    answers = [detector(decode_image(JPEG, "")).to_records()]
    detector.load_calibrator(shifted(old, 1))
    answers.append(detector(decode_image(JPEG, "")).to_records())
    with serving(calibrated, "--calibrator", live, "--max-queue", 8) as (port, _):

        def client(number):
            if number == 200:
                shifted(old, 1).save(live)
            status, body = ask(port, "/detect", JPEG[:500] if number % 10 == 0 else JPEG)
            assert (status, body) == (503, {"error": "busy"}) or status == (400 if number % 10 == 0 else 200)
            return answers.index(body["detections"]) if status == 200 else None

        with ThreadPoolExecutor(32) as pool:
            assert 0 in list(pool.map(client, range(400)))
        assert eventually(lambda: client(1) == 1)
        live.write_text("{")
        assert eventually(lambda: ask(port, "/health")[1]["calibrator_stale"]) and client(1) == 1


def test_connections_are_accepted_without_nagles_delay():
    with listen("127.0.0.1", 0, None) as listener, socket.create_connection(listener.getsockname()):
        accepted = listener.accept()[0]
    with accepted:
        # What asyncio asks before it sets TCP_NODELAY.
        assert accepted.proto == socket.IPPROTO_TCP


def test_stalled_uploads_and_silent_connections_lock_nobody_out(calibrated):
    start = b"POST /detect HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99999\r\n\r\nsome"
    with serving(calibrated, "--max-queue", 2) as (port, process), contextlib.ExitStack() as held:
        for number in range(MOST_CONNECTIONS + 150):
            held.enter_context(socket.create_connection(("127.0.0.1", port))).sendall(
                start[: number % 3 * 40]
            )
        assert ask(port, "/detect", JPEG)[0] == 200
        assert eventually(
            lambda: len(list(Path(f"/proc/{process.pid}/fd").iterdir())) < MOST_CONNECTIONS + 30
        )


def test_large_images_from_many_clients_fit_in_600_mib(calibrated):
    flat, progressive = np.zeros((8000, 8000, 3), np.uint8), [cv2.IMWRITE_JPEG_PROGRESSIVE, 1]
    padded = JPEG + bytes(30 << 20)
    images = [cv2.imencode(*x)[1].tobytes() for x in ((".png", flat), (".jpg", flat, progressive))]
    with serving(calibrated) as (port, process), ThreadPoolExecutor(32) as pool:
        answers = list(pool.map(lambda body: ask(port, "/detect", body), images * 2 + [padded] * 28))
        peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
    assert {status for status, _ in answers} == {200} and answers[0][1]["size"] == [8000, 8000]
    assert int(peak[1]) / 1024 < 600


def test_a_cut_result_says_so_in_the_answer_and_the_metrics(tmp_path):
    sdk.export(DEMO_MODEL, tmp_path / "model.onnx", survivors=3)
    with serving(tmp_path / "model.onnx") as (port, _):
        assert [ask(port, f"/detect?threshold={x}", JPEG)[1]["truncated"] for x in (0.01, 0.999)] == [
            True,
            False,
        ]
        assert "edgecal_truncated_frames_total 1.0" in ask(port, "/metrics")[1]
