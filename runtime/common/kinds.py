"""The kinds of file that edgecal writes, each with the way to recognise an earlier one."""

import mmap
import re
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from edgecal.runtime.common.files import stated_format

# Pictures and videos carry this in a comment, since nothing else tells them from a user's own.
DRAWN_MARK = b"Drawn by edgecal"
_END_BYTES = 4096


@dataclass(frozen=True)
class Kind:
    name: str
    """As it reads after "an earlier"."""
    recognises: Callable[[Path], bool]
    """Whether an existing file is one that edgecal wrote. An OSError or ValueError means that it is not."""

    def includes(self, path: Path) -> bool:
        try:
            return self.recognises(path)
        except (OSError, ValueError):
            return False


def first_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_END_BYTES)


def last_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - _END_BYTES, 0))
        return file.read()


def json_kind(name: str, document: str) -> Kind:
    """A JSON file whose `format` is "edgecal." and `document`."""
    return Kind(name, lambda path: stated_format(path) == f"edgecal.{document}")


def onnx_kind(name: str, document: str) -> Kind:
    """An ONNX file with such a JSON document in its metadata."""

    def recognises(path: Path) -> bool:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            is_text = content[:1] in (b"{", b"[")
            return not is_text and content.rfind(f'{{"format":"edgecal.{document}"'.encode()) >= 0

    return Kind(name, recognises)


def npz_kind(name: str, *arrays: str) -> Kind:
    """An NPZ file that holds all of these arrays."""

    def recognises(path: Path) -> bool:
        try:
            with zipfile.ZipFile(path) as archive:
                return {f"{array}.npy" for array in arrays} <= set(archive.namelist())
        except zipfile.BadZipFile:
            return False

    return Kind(name, recognises)


def _is_results(path: Path) -> bool:
    """The format has no room for a mark, so this goes by our layout: no spaces, and a last line break."""
    start = first_bytes(path)
    first_row = start.partition(b"}")[0]
    is_ours = first_row.startswith(b'[{"') and re.search(rb'"score":[\d.]', first_row) is not None
    return start == b"[]\n" or (is_ours and last_bytes(path).endswith(b"}]\n"))


def _is_report(path: Path) -> bool:
    return first_bytes(path).startswith(REPORT_START.encode())


REPORT_START = (
    '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width"'
)

CALIBRATOR = json_kind("calibrator", "calibrator")
ENSEMBLE = json_kind("ensemble", "ensemble")
ENGINE_DESCRIPTION = json_kind("engine description", "engine")
MODEL = onnx_kind("exported model", "model")
REGRESSOR = onnx_kind("regressor", "regressor")
RUN = npz_kind("run", "info", "survivors.logit")
REFERENCE = npz_kind("reference file", "version", "model", "frame.0")
REPORT = Kind("report", _is_report)
RESULTS = Kind("results file", _is_results)
JSON_LINES = Kind("file of JSON lines", lambda path: first_bytes(path).startswith(b'{"frame":'))
PICTURE = Kind("drawn picture", lambda path: DRAWN_MARK in first_bytes(path))
VIDEO = Kind("drawn video", lambda path: DRAWN_MARK in last_bytes(path))
