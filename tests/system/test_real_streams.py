"""RTSP from GStreamer's own server on loopback, and a pipeline through Debian's OpenCV."""

import contextlib
import json
import os
import subprocess
import sys

import pytest
from support import missing

from edgecal.runtime import Detector, EdgecalError

DEBIANS_PYTHON = "/usr/bin/python3"
RTSP_SERVER = """
import sys, gi
gi.require_version("GstRtspServer", "1.0")
from gi.repository import GLib, Gst, GstRtspServer
Gst.init(None)
server = GstRtspServer.RTSPServer(address="127.0.0.1", service=sys.argv[1])
camera = GstRtspServer.RTSPMediaFactory()
camera.set_launch(
    "videotestsrc is-live=true ! video/x-raw,format=I420,width=320,height=240 "
    "! jpegenc ! rtpjpegpay name=pay0"
)
server.get_mount_points().add_factory("/camera", camera)
server.attach(None)
print(server.get_bound_port(), flush=True)
GLib.MainLoop().run()
"""


def require(program, packages):
    if not os.access(DEBIANS_PYTHON, os.X_OK) or subprocess.run([DEBIANS_PYTHON, "-c", program]).returncode:
        missing(f"needs Debian's {packages}")


@contextlib.contextmanager
def rtsp_server(port=0):
    require(
        "import gi; gi.require_version('GstRtspServer', '1.0')", "python3-gi and gir1.2-gst-rtsp-server-1.0"
    )
    with subprocess.Popen([DEBIANS_PYTHON, "-c", RTSP_SERVER, str(port)], stdout=subprocess.PIPE) as server:
        try:
            yield int(server.stdout.readline())
        finally:
            server.kill()


def test_rtsp_outlasts_a_restart_of_the_camera_but_not_its_end(calibrated, caplog):
    with rtsp_server() as port:
        results = Detector(calibrated).stream(f"RTSP://me:secret@127.0.0.1:{port}/camera", reconnect=6)
        first = next(results)
    with rtsp_server(port):
        later = next(result for result in results if "is back" in caplog.text)
    with pytest.raises(EdgecalError, match=f"Lost rtsp://127.0.0.1:{port}:"):
        list(results)
    assert first.size == later.size == (320, 240) and later.index > first.index


@pytest.mark.parametrize("live", [False, True])
def test_a_gstreamer_pipeline(calibrated, scenes, tmp_path, live):
    require(
        f"import cv2, sys; assert sys.version_info[:2] == {sys.version_info[:2]}",
        "python3-opencv for this Python",
    )
    # Debian's OpenCV and NumPy come first, as JetPack's do, and the rest from this environment.
    program = f"import sys; sys.path += {sys.path}; from edgecal.cli import main; main()"
    image = scenes.parent / "images/00000.jpg"
    source = (
        "videotestsrc is-live=true"
        if live
        else f"filesrc location={image} ! jpegdec ! imagefreeze num-buffers=7"
    )
    pipeline = f"{source} ! videoconvert ! video/x-raw,format=BGR ! appsink"
    command = [DEBIANS_PYTHON, "-c", program, "detect", calibrated, pipeline, "--limit", "12"]
    lines = [json.loads(line) for line in subprocess.check_output(command, cwd=tmp_path).splitlines()]
    assert len(lines) == (12 if live else 7)
    if not live:
        assert lines[0]["detections"][0]["class_name"] == Detector(calibrated)(image).class_name[0]
