"""`detect`'s results as text: JSON lines, and COCO results files."""

import mmap
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import msgspec
import numpy as np

from edgecal.runtime.common.outputs import Output, is_stream, naming_failures
from edgecal.runtime.frames.streaming import StreamResult
from edgecal.sdk.datasets.dataset import Id
from edgecal.sdk.runs.writing import Progress, Write, drafted

_END_OF_LIST = b"]\n"


def printable(name: str) -> str:
    """A file name that is not valid UTF-8 cannot go into JSON as it is."""
    return os.fsencode(name).decode(errors="replace")


@contextmanager
def printed_lines() -> Iterator[Write]:
    def write(result: StreamResult) -> None:
        with naming_failures(Path("the standard output")):
            sys.stdout.buffer.write(_json_line(result))
            sys.stdout.buffer.flush()

    yield write


@contextmanager
def json_lines(output: Output, progress: Progress) -> Iterator[Write]:
    with _opened(output, progress) as file:
        yield lambda result: _add(file, _json_line(result), output)


@contextmanager
def logged_lines(output: Output, progress: Progress, afresh: bool) -> Iterator[Write]:
    """For a live source: written in place, so that a kill loses nothing, and continued after a restart."""
    with naming_failures(output.path):
        output.path.parent.mkdir(parents=True, exist_ok=True)
        if not is_stream(output.path) and output.path.exists():
            os.truncate(output, 0 if afresh else _whole_lines(output.path))
        with output.path.open("ab", buffering=0) as file:
            yield lambda result: _add(file, _json_line(result), output)
    progress.written.append(str(output))


@contextmanager
def coco_results(
    output: Output, progress: Progress, image_ids: Sequence[Id] | None, category_ids: Sequence[Id | None]
) -> Iterator[Write]:
    """Without `image_ids`, a frame's id is its name. A class whose id is None is left out."""
    with _opened(output, progress) as file:
        separator = b""

        def write(result: StreamResult) -> None:
            nonlocal separator
            image = image_ids[result.index] if image_ids else printable(result.name)
            if rows := _coco_rows(result, image, category_ids):
                _add(file, separator + msgspec.json.encode(rows)[1:-1], output, then=_END_OF_LIST)
                separator = b",\n"

        _add(file, b"[", output, then=_END_OF_LIST)
        yield write
        _add(file, _END_OF_LIST, output)


def _json_line(result: StreamResult) -> bytes:
    line = {
        "frame": result.index,
        "name": printable(result.name),
        "source": printable(result.source),
        "timestamp": round(result.timestamp, 4),
        "size": result.size,
        "truncated": result.detections.truncated,
        "detections": result.detections.to_records(),
    }
    return msgspec.json.encode(line) + b"\n"


def _coco_rows(result: StreamResult, image: Id, category_ids: Sequence[Id | None]) -> list[dict[str, object]]:
    found = result.detections
    boxes = np.hstack([found.xyxy[:, :2], found.xyxy[:, 2:] - found.xyxy[:, :2]]).astype(float).round(2)
    scores = found.confidence.astype(float).round(7)
    return [
        {"image_id": image, "category_id": category_ids[index], "bbox": box, "score": score}
        for index, box, score in zip(found.class_id.tolist(), boxes.tolist(), scores.tolist(), strict=True)
        if category_ids[index] is not None
    ]


@contextmanager
def _opened(output: Output, progress: Progress) -> Iterator[BinaryIO]:
    if is_stream(output.path):
        with naming_failures(output.path), output.path.open("ab", buffering=0) as file:
            yield file
        progress.written.append(str(output))
    else:
        with drafted(output, progress) as draft, draft.open("ab", buffering=0) as file:
            yield file


def _add(file: BinaryIO, text: bytes, output: Output, then: bytes = b"") -> None:
    """All of `text` or, on a full disk, none of it. The disk must also have room for `then` after it."""
    with naming_failures(output.path):
        if not file.seekable():
            _write_all(file, text)
            return
        length = file.seek(0, os.SEEK_END)
        try:
            _write_all(file, text + then)
            length += len(text)
        finally:
            if file.tell() > length:
                file.truncate(length)


def _write_all(file: BinaryIO, text: bytes) -> None:
    while text:
        text = text[file.write(text) :]


def _whole_lines(path: Path) -> int:
    """The file's length without a last line that a power cut left unfinished."""
    if path.stat().st_size == 0:
        return 0
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.rfind(b"\n") + 1
