"""COCO results files, decoded in pieces so that millions of rows fit in memory."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, count
from operator import attrgetter
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from edgecal.runtime.common.files import PathLike, decode_json, read_text
from edgecal.runtime.common.outputs import Output
from edgecal.runtime.errors import EdgecalError
from edgecal.sdk.datasets.dataset import Id, id_key

# Few enough that a piece's objects stay in the processor's cache.
_ROWS_PER_PIECE = 2000
_LARGEST_COORDINATE = 1e9


class _Row(msgspec.Struct, gc=False):
    image_id: int | float | str
    category_id: int | float | str
    bbox: tuple[float, float, float, float]
    score: float
    file_name: str | None = None


@dataclass(frozen=True)
class Columns:
    """A results file as it is written, with one row per detection."""

    images: list[tuple[Id, str | None]]
    """Each distinct image id, with the file name that Ultralytics adds."""
    categories: list[Id]
    image: np.ndarray
    """int32 index into `images`."""
    category: np.ndarray
    """int32 index into `categories`."""
    boxes: np.ndarray
    scores: np.ndarray


class ResultsFile:
    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        rows = decode_json(read_text(path, "results file"), list[msgspec.Raw], f"The results file {path}")
        self._count = len(rows)
        starts = range(0, len(rows), _ROWS_PER_PIECE)
        self._texts = {first: b"[%b]" % b",".join(rows[first : first + _ROWS_PER_PIECE]) for first in starts}
        if not rows:
            raise EdgecalError(f"The results file {path} holds no detections.")

    def __len__(self) -> int:
        return self._count

    def columns(self) -> Columns:
        # Each gives a key that it has not seen the next number.
        images: dict[tuple[Any, str | None], int] = defaultdict(count().__next__)
        categories: dict[Any, int] = defaultdict(count().__next__)
        image, category = np.empty(len(self), np.int32), np.empty(len(self), np.int32)
        boxes, scores = np.empty((len(self), 4)), np.empty(len(self))
        for place, rows in self._pieces(list[_Row]):
            image[place] = list(map(images.__getitem__, map(attrgetter("image_id", "file_name"), rows)))
            category[place] = [categories[row.category_id] for row in rows]
            numbers = chain.from_iterable([row.bbox for row in rows])
            boxes[place] = np.fromiter(numbers, np.float64, 4 * len(rows)).reshape(-1, 4)
            scores[place] = [row.score for row in rows]
        if not ((scores >= 0) & (scores <= 1)).all():
            raise EdgecalError(
                f"{self.path} must hold scores from 0 to 1; "
                f"they run from {scores.min():g} to {scores.max():g}."
            )
        if not -_LARGEST_COORDINATE < boxes.min() <= boxes.max() < _LARGEST_COORDINATE:
            raise EdgecalError(
                f"{self.path} has a box of absurd size. Expected [x, y, width, height] in pixels."
            )
        named = [(id_key(id_), name) for id_, name in images]
        return Columns(named, [id_key(id_) for id_ in categories], image, category, boxes, scores)

    def write_with(self, scores: np.ndarray, output: Output) -> None:
        """A copy with new scores. Every other field keeps its very text."""
        with output.open() as file:
            for place, rows in self._pieces(list[dict[str, msgspec.Raw]]):
                for row, score in zip(rows, scores[place].tolist(), strict=True):
                    row["score"] = score
                file.write(b"," if place.start else b"[")
                file.write(msgspec.json.encode(rows)[1:-1])
            file.write(b"]\n")

    def _pieces(self, schema: type[list[Any]]) -> Iterator[tuple[slice, list[Any]]]:
        for first, text in self._texts.items():
            rows = decode_json(text, schema, f"The results file {self.path}, from row {first},")
            yield slice(first, first + len(rows)), rows
