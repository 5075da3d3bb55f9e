import contextlib
import json
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import cv2
from support import DEMO_MODEL, browser, edgecal, frame, shifted

from edgecal import sdk
from edgecal.runtime import Calibrator, Detector
from edgecal.runtime.frames.images import decode_image

JPEG = cv2.imencode(".jpg", frame())[1].tobytes()


@contextlib.contextmanager
def serving(model, *options, **environment):
    command = [sys.executable, "-m", "edgecal.cli", "serve", model, "--port", "0", *map(str, options)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | environment) as server:
        try:
            yield int(re.search(r":(\d+)$", server.stderr.readline())[1])
        finally:
            server.terminate()
        assert "Traceback" not in server.stderr.read()


def ask(port, route, body=None, **headers):
    with contextlib.closing(HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
        connection.request(
            "GET" if body is None else "POST",
            route,
            body,
            {k.replace("_", "-"): v for k, v in headers.items()},
        )
        response = connection.getresponse()
        text = response.read().decode()
    return response.status, json.loads(text) if text.startswith("{") else text


def test_routes_and_refusals(calibrated):
    expected = Detector(calibrated)(decode_image(JPEG, ""), 0.1).to_records()
    form = (
        b'--b\r\nContent-Disposition: form-data; name="image"; filename="a.jpg"\r\n\r\n'
        + JPEG
        + b"\r\n--b--\r\n"
    )
    with serving(calibrated, "--max-bytes", 200_000, "--max-pixels", 200_000) as port:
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
    with serving(calibrated, EDGECAL_TOKEN="sesame") as port:
        assert [ask(port, route)[0] for route in ("/model", "/metrics", "/health")] == [401, 401, 200]
        assert ask(port, "/detect", JPEG, authorization="Bearer wrong")[0] == 401
        assert ask(port, "/detect", JPEG, authorization="Bearer sesame")[0] == 200


def test_32_clients_with_bad_requests_and_a_swap(calibrated, calibrator, tmp_path):
    old, live, detector = Calibrator.load(calibrator), tmp_path / "live.json", Detector(calibrated)
    old.save(live)
    answers = [detector(decode_image(JPEG, "")).to_records()]
    detector.load_calibrator(shifted(old, 1))
    answers.append(detector(decode_image(JPEG, "")).to_records())
    with serving(calibrated, "--calibrator", live, "--max-queue", 8) as port:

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


def eventually(holds):
    return any(holds() or time.sleep(0.05) for _ in range(200))


def test_the_page_in_a_browser(tmp_path):
    names = [f"<b>{index}</b>" for index in range(6)]
    sdk.export(DEMO_MODEL, tmp_path / "model.onnx", classes=names)
    (tmp_path / "a.jpg").write_bytes(JPEG)
    found = Detector(tmp_path / "model.onnx")(tmp_path / "a.jpg", 0.01)
    with serving(tmp_path / "model.onnx") as port, browser(tmp_path) as page:
        page.get(f"http://127.0.0.1:{port}/")
        page.find_element("id", "file").send_keys(str(tmp_path / "a.jpg"))
        assert eventually(
            lambda: page.find_element("id", "status").text == f"{(found.confidence >= 0.25).sum()} detections"
        )
        page.find_element("id", "threshold").send_keys("\ue011")  # Home
        assert len(page.find_elements("css selector", "#rows tr")) == len(found)
        assert page.find_element("css selector", "#rows td").text == found.class_name[0]
