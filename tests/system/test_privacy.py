"""Nothing leaves the machine. Each check runs in an empty network namespace, with a fresh home folder."""

import os
import subprocess
import sys

import pytest
from support import DEMO_MODEL, edgecal, missing

from edgecal.runtime.common.privacy import _QUIET, without_secrets

ISOLATED = ["unshare", "--map-root-user", "--net"]
# The kernel counts every packet that found no route, which in this namespace is every packet.
PRINT_ATTEMPTS = """
import time
time.sleep(1)
names, values = (line.split() for line in open("/proc/net/snmp").readlines()[:2])
print(values[names.index("OutNoRoutes")])
"""


def traces(tmp_path, program):
    """How many packets the program tried to send, and the files that it left in its home folder."""
    if subprocess.run([*ISOLATED, "true"], check=False).returncode:
        missing("network namespaces are not allowed here")
    home = tmp_path / "home"
    home.mkdir()
    environment = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
    printed = subprocess.check_output(
        [*ISOLATED, sys.executable, "-c", program + PRINT_ATTEMPTS],
        env=environment | {"HOME": str(home)},
        cwd=tmp_path,
        text=True,
    )
    return int(printed.split()[-1]), [path for path in home.rglob("*") if path.is_file()]


def test_an_attempt_would_be_seen(tmp_path):
    program = "import socket; socket.socket().connect_ex(('127.0.0.1', 9))"
    assert traces(tmp_path, program)[0] > 0


def test_exporting_and_detecting_leave_no_trace(tmp_path):
    program = f"""
import numpy
from edgecal import runtime, sdk
for target in ("cpu", "openvino"):
    sdk.export({str(DEMO_MODEL)!r}, "model.onnx", target=target)
    runtime.Detector("model.onnx")(numpy.zeros((64, 64, 3), numpy.uint8))
"""
    assert traces(tmp_path, program) == (0, [])


def test_the_users_own_choice_stands():
    program = f"import os, edgecal; print([os.environ[name] for name in {list(_QUIET)}])"
    chosen = os.environ | dict.fromkeys(_QUIET, "0")
    assert subprocess.check_output([sys.executable, "-c", program], env=chosen, text=True).count("'0'") == 5


@pytest.mark.parametrize(
    ("address", "shown"),
    [
        ("HTTP://user:secret@camera:80/a", "http://camera:80"),
        ("rtsp://user:se/c#r?e@t@camera/a", "rtsp://camera"),
        ("rtsp://camera/user=admin&password=secret", "rtsp://camera"),
        ("http://camera?password=s@ecret", "http://..."),
    ],
)
def test_an_address_is_shown_without_its_password(address, shown):
    assert without_secrets(address) == shown


@pytest.mark.parametrize("start", ["HTTP://", " rtsp://", "rtsp:/", "", "rtspsrc location=rtsp://"])
def test_no_message_repeats_a_password(calibrated, start):
    done = edgecal("detect", calibrated, f"{start}user:secret@127.0.0.1:9/camera", status=1)
    assert "secret" not in done.stderr + done.stdout
