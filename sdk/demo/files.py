"""The demo's files. They have everyday names, so only those of an earlier demo may be replaced."""

import json
from collections.abc import Iterable
from pathlib import Path

from edgecal.runtime.common import kinds
from edgecal.runtime.common.kinds import Kind
from edgecal.runtime.common.outputs import Outputs
from edgecal.sdk.demo.scenes import CLASS_NAMES, DESCRIPTION, picture_name

_VOCABULARY = json.dumps(CLASS_NAMES, separators=(",", ":")).encode()
_LARGEST_BYTES = 64 << 20


def check_folder(
    folder: Path, detector: bytes, scenes: Iterable[int], drawn: Iterable[int], overwrite: bool
) -> None:
    """Raise an EdgecalError if the demo would replace a file that no earlier demo wrote."""
    outputs = Outputs(overwrite=overwrite)
    labels = Kind("labels file of the demo", lambda path: DESCRIPTION.encode() in kinds.first_bytes(path))
    had_demo = labels.includes(folder / "scenes/fit.json")
    picture = Kind("picture of the demo", lambda path: had_demo or kinds.PICTURE.includes(path))
    files = {
        "detector.onnx": Kind("detector of the demo", lambda path: _content(path) == detector),
        "calibrated.onnx": _of_the_demo(kinds.MODEL, _VOCABULARY),
        "calibrated.calibrator.json": _of_the_demo(kinds.CALIBRATOR, _VOCABULARY),
        "calibrated.run.npz": _of_the_demo(kinds.RUN, _VOCABULARY),
        "calibrated.report.html": _of_the_demo(kinds.REPORT, b"scenes/fit"),
        "test.run.npz": _of_the_demo(kinds.RUN, _VOCABULARY),
        "scenes/fit.json": labels,
        "scenes/test.json": labels,
        **{f"scenes/images/{picture_name(seed)}": picture for seed in scenes},
        **{f"pictures/{picture_name(seed)}": picture for seed in drawn},
    }
    for name, kind in files.items():
        outputs.claim(folder / name, kind)


def _of_the_demo(kind: Kind, sign: bytes) -> Kind:
    return Kind(f"{kind.name} of the demo", lambda path: kind.recognises(path) and sign in _content(path))


def _content(path: Path) -> bytes:
    return path.read_bytes() if path.stat().st_size < _LARGEST_BYTES else b""
