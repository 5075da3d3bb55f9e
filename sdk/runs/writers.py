"""Where `detect` puts its results. Each writer is a context that gives a function of one frame's result."""

import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import cv2
import msgspec
import numpy as np

from edgecal.runtime.common.files import PathLike, atomic_path, check_output, write_bytes
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.frames.drawing import draw
from edgecal.runtime.frames.sources import Frames, Source
from edgecal.runtime.frames.streaming import StreamResult
from edgecal.sdk.datasets.dataset import Id

Writer = Callable[[StreamResult], None]


def printable(name: str) -> str:
    """A file name that is not valid UTF-8 cannot go into JSON as it is."""
    return os.fsencode(name).decode(errors="replace")


@contextmanager
def json_lines(path: PathLike, live: bool) -> Iterator[Writer]:
    """To standard output for "-". A live source writes in place, so that a kill loses nothing."""
    with ExitStack() as stack:
        if str(path) == "-":
            file = sys.stdout.buffer
        else:
            check_output(path)
            file = stack.enter_context(
                (Path(path) if live else stack.enter_context(atomic_path(path))).open("wb")
            )

        def write(result: StreamResult) -> None:
            line = {"frame": result.index, "name": printable(result.name), "size": result.size}
            file.write(msgspec.json.encode(line | {"detections": result.detections.to_records()}) + b"\n")
            file.flush()

        yield write


@contextmanager
def coco_results(
    path: PathLike, image_ids: Sequence[Id] | None, category_ids: Sequence[Id | None]
) -> Iterator[Writer]:
    """Without `image_ids`, a frame's id is its name. A class whose id is None is left out."""
    with atomic_path(path) as scratch, scratch.open("wb") as file:

        def write(result: StreamResult) -> None:
            found = result.detections
            image = image_ids[result.index] if image_ids else printable(result.name)
            boxes = (
                np.hstack([found.xyxy[:, :2], found.xyxy[:, 2:] - found.xyxy[:, :2]]).astype(float).round(2)
            )
            columns = (
                found.class_id.tolist(),
                boxes.tolist(),
                found.confidence.astype(float).round(7).tolist(),
            )
            rows = [
                {"image_id": image, "category_id": category_ids[index], "bbox": box, "score": score}
                for index, box, score in zip(*columns, strict=True)
                if category_ids[index] is not None
            ]
            if rows:
                file.write(b",\n" * (file.tell() > 1) + msgspec.json.encode(rows)[1:-1])

        file.write(b"[")
        yield write
        file.write(b"]\n")


@contextmanager
def pictures(folder: PathLike, source: Source) -> Iterator[Writer]:
    originals = {Path(str(path)).resolve() for path in source.frames} if isinstance(source, Frames) else set()
    used: set[Path] = set()

    def write(result: StreamResult) -> None:
        # A name comes from a labels file, so it may not lead out of the folder.
        parts = [part for part in re.split(r"[/\\:]", result.name) if part.strip(".")]
        path = Path(folder, *parts) if originals else Path(folder, f"{result.index:06}.jpg")
        if path.suffix.lower() not in (".jpg", ".jpeg", ".png") or path in used:
            path = path.with_name(f"{path.name}.{result.index}.jpg")
        if path.resolve() in originals:
            raise EdgecalError(f"Drawing to {path} would replace the image itself. Choose another folder.")
        used.update([path] if originals else [])
        write_bytes(path, cv2.imencode(path.suffix, draw(result.frame, result.detections))[1].tobytes())

    yield write


@contextmanager
def video(path: PathLike, rate: float) -> Iterator[Writer]:
    codec = cv2.VideoWriter.fourcc(*("MJPG" if Path(path).suffix.lower() == ".avi" else "mp4v"))
    with atomic_path(path) as scratch:
        encoder = cv2.VideoWriter()
        size: list[int] = []

        def write(result: StreamResult) -> None:
            if not size:
                size.extend(result.size)
                if not encoder.open(str(scratch), codec, rate, result.size):
                    raise EdgecalError(f"OpenCV cannot write {path}. Name an .mp4 or .avi file.")
            encoder.write(cv2.resize(draw(result.frame, result.detections), size))

        try:
            yield write
        finally:
            encoder.release()
