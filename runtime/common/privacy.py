"""Keeping the libraries that edgecal uses from reporting to their makers, and passwords out of messages."""

import os
import re
import sys

# Each library reads its setting when it is imported, so these are set before anything else happens.
_QUIET = {
    "ORT_DISABLE_TELEMETRY": "1",
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # Ultralytics would probe the network, send events and install packages by itself.
    "YOLO_OFFLINE": "true",
    "YOLO_AUTOINSTALL": "false",
}


def silence_libraries() -> None:
    """A setting that the user has made stays as it is."""
    if "onnxruntime" in sys.modules and "ORT_DISABLE_TELEMETRY" not in os.environ:
        # The program imported it first, so it is too late for the setting.
        sys.modules["onnxruntime"].disable_telemetry_events()
    for name, value in _QUIET.items():
        os.environ.setdefault(name, value)


def without_secrets(text: str) -> str:
    """An address as its scheme and host alone: cameras take passwords in the path and the query too."""
    scheme = re.match(r"\s*([a-z][a-z0-9+.-]*):/+", text, re.IGNORECASE)
    rest = text[scheme.end() :] if scheme else text
    before, at, after = rest.rpartition("@")
    if at and re.search(r"[?&;_/]\w+=", before):
        # That "@" may belong to a password in the query, so what follows it cannot be shown either.
        after = "..."
    host = re.split(r"[/?#&;\s]", after, maxsplit=1)[0]
    return f"{scheme[1].lower()}://{host}" if scheme else host
