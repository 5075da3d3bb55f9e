"""Every command of the device, in one process: `device_commands.py MODEL LABELS`, in an empty folder.

It prints each command's name once that has worked. It needs only the base install and the `serve` extra.
"""

import json
import os
import socket
import sys
import threading
import time
import urllib.error
import urllib.request
from pathlib import Path

from click.testing import CliRunner

from edgecal.cli import edgecal


def run(*arguments):
    done = CliRunner().invoke(edgecal, list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == 0, done.output
    print(arguments[0], flush=True)
    return done.stdout


def ask(port, picture):
    """Wait for the server, check one answer, and end the process."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/detect", picture, {"Content-Type": "image/jpeg"}
    )
    status = 1
    try:
        for _ in range(1200):
            try:
                answer = json.load(opener.open(request))
                break
            except urllib.error.URLError as error:
                if not isinstance(error.reason, ConnectionRefusedError):
                    raise
                time.sleep(0.1)
        assert answer["detections"]
        print("serve", file=sys.__stdout__, flush=True)
        status = 0
    except Exception as error:
        print(repr(error), file=sys.__stderr__, flush=True)
    finally:
        os._exit(status)


if __name__ == "__main__":
    model, labels = sys.argv[1], Path(sys.argv[2])
    picture = min((labels.parent / "images").iterdir())
    assert json.loads(run("build", model, "-o", "a.engine", "--json"))["verdict"] == "passed"
    assert json.loads(run("verify", model, "a.engine", "--json"))["verdict"] == "passed"
    assert json.loads(run("detect", "a.engine", picture))["detections"]
    run("collect", "a.engine", labels, "--limit", 3, "-o", "run.npz")
    assert json.loads(run("inspect", "a.engine", "--json"))["backend"] == "tensorrt"
    assert json.loads(run("bench", "a.engine", "--frames", 2, "--warmup", 0, "--json"))["start_up_s"] > 0
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    threading.Thread(target=ask, args=[port, picture.read_bytes()], daemon=True).start()
    run("serve", "a.engine", "--port", port)
