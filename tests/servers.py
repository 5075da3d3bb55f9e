"""Starting `edgecal serve` on loopback, and asking it things."""

import contextlib
import json
import os
import re
import subprocess
import sys
import time
from http.client import HTTPConnection
from typing import NamedTuple

import cv2
from support import frame

JPEG = cv2.imencode(".jpg", frame())[1].tobytes()


class Server(NamedTuple):
    port: int
    process: subprocess.Popen


@contextlib.contextmanager
def serving(model, *options, **environment):
    command = [sys.executable, "-m", "edgecal.cli", "serve", model, "--port", "0", *map(str, options)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | environment) as server:
        try:
            yield Server(int(re.search(r":(\d+)$", server.stderr.readline())[1]), server)
        finally:
            server.terminate()
        assert "Traceback" not in server.stderr.read()


def ask(port, route, body=None, method="POST", **headers):
    with contextlib.closing(HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
        connection.request(
            "GET" if body is None else method,
            route,
            body,
            {k.replace("_", "-"): v for k, v in headers.items()},
        )
        response = connection.getresponse()
        text = response.read().decode()
    return response.status, json.loads(text) if text.startswith("{") else text


def eventually(holds):
    return any(holds() or time.sleep(0.05) for _ in range(200))
