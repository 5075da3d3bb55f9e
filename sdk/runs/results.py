"""COCO results files, read in pieces so that millions of rows fit in memory."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np

from edgecal.exporters.tail.context import survivor_features_model
from edgecal.runtime.calibration.context import ContextReader
from edgecal.runtime.calibration.tables import logit
from edgecal.runtime.common import kinds
from edgecal.runtime.common.files import PathLike, decode_json, read_text
from edgecal.runtime.common.outputs import as_output
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.identity import MAX_CANDIDATES
from edgecal.runtime.formats.run import Run, RunInfo, Survivors
from edgecal.sdk.datasets import load_dataset
from edgecal.sdk.datasets.classes import match_classes
from edgecal.sdk.datasets.dataset import Dataset, Id, id_key
from edgecal.sdk.datasets.options import LabelOptions

_ROWS_PER_PIECE = 100_000


class _Row(msgspec.Struct, gc=False):
    image_id: int | float | str
    category_id: int | float | str
    bbox: tuple[float, float, float, float]
    score: float


@dataclass(frozen=True)
class Results:
    run: Run
    rows: np.ndarray
    """Each of the run's detections' place in the file."""
    dataset: Dataset


def read_results(path: PathLike, labels: PathLike, options: LabelOptions | None = None) -> Results:
    dataset = load_dataset(labels, options or LabelOptions(), find_images=False)
    if not dataset.image_sizes.all():
        raise EdgecalError(
            f"{labels} must give every image's width and height, since box sizes are relative."
        )
    classes = {id_key(id_): number for number, id_ in enumerate(dataset.class_ids)}
    pieces = [_columns(piece, dataset, classes, path) for piece in _pieces(path, list[_Row])]
    if not pieces:
        raise EdgecalError(f"The results file {path} holds no detections.")
    image, class_id, xyxy, score = (np.concatenate(column) for column in zip(*pieces, strict=True))
    del pieces
    unnamed = [f"category {id_}" for id_ in list(classes)[len(dataset.class_ids) :]]
    if "category 0" in unnamed:
        raise EdgecalError(
            f"{path} uses category id 0, which {labels} does not list. "
            "Expected the labels' ids, not class indices."
        )
    names = (*dataset.class_names, *unnamed)
    order = np.lexsort((-score, image))
    image, xyxy = image[order], xyxy[order]
    found = with_features(image, class_id[order], xyxy, logit(score[order]), dataset.image_sizes)
    match = match_classes(dataset.class_names, names)
    info = RunInfo(
        class_names=names, source=dataset.name, dataset=dataset.digest(), notes={"messages": match.notes}
    )
    # Names may repeat within a labels file, so its own numbering stands.
    own = np.where(match.to_model >= 0, np.arange(len(match.to_model)), match.to_model)
    truth = replace(match, to_model=own).relabel(dataset.labels)
    return Results(
        Run(info, np.array(dataset.image_names), dataset.image_sizes, found, truth), order, dataset
    )


def with_features(
    image: np.ndarray, class_id: np.ndarray, xyxy: np.ndarray, logits: np.ndarray, image_sizes: np.ndarray
) -> Survivors:
    """Give sorted detections their size and context, from the very nodes that an exported graph uses."""
    read = ContextReader(survivor_features_model().SerializeToString())
    starts = np.searchsorted(image, np.arange(len(image_sizes) + 1))
    if np.diff(starts).max() > MAX_CANDIDATES:
        raise EdgecalError(
            f"Expected at most {MAX_CANDIDATES} detections per image; one has {np.diff(starts).max()}."
        )
    size = np.zeros(len(image), np.float32)
    context = {name: np.zeros(len(image), np.float32) for name in read.names}
    for first, last, frame in zip(starts, starts[1:], image_sizes, strict=False):
        if last > first:
            rows = slice(first, last)
            size[rows], features = read(xyxy[rows], class_id[rows], logits[rows], frame)
            for name, values in features.items():
                context[name][rows] = values
    return Survivors(image, class_id, xyxy, logits, size, context)


def write_rescored(source: PathLike, scores: np.ndarray, output: PathLike) -> None:
    """Copy a results file with new scores, keeping every row and every other field."""
    with as_output(output, kinds.RESULTS).open() as file:
        for number, piece in enumerate(_pieces(source, list[dict[str, Any]])):
            first = number * _ROWS_PER_PIECE
            for row, score in zip(piece, scores[first : first + len(piece)].tolist(), strict=True):
                row["score"] = score
            file.write((b"," if number else b"[") + msgspec.json.encode(piece)[1:-1])
        file.write(b"]\n")


def _pieces(path: PathLike, schema: type[list[Any]]) -> Iterator[list[Any]]:
    rows = decode_json(read_text(path, "results file"), list[msgspec.Raw], f"The results file {path}")
    for first in range(0, len(rows), _ROWS_PER_PIECE):
        text = b"[" + b",".join(rows[first : first + _ROWS_PER_PIECE]) + b"]"
        yield decode_json(text, schema, f"The results file {path}, from row {first},")


def _columns(
    rows: list[_Row], dataset: Dataset, classes: dict[Id, int], path: PathLike
) -> tuple[np.ndarray, ...]:
    """`classes` grows by any category that the labels do not list."""
    images = {id_key(id_): number for number, id_ in enumerate(dataset.image_ids)}
    image_ids, class_ids = [row.image_id for row in rows], [row.category_id for row in rows]
    try:
        image_of = {id_: images[id_key(id_)] for id_ in dict.fromkeys(image_ids)}
    except KeyError as error:
        raise EdgecalError(
            f"{path} has detections on the image id {error}, which the labels do not list."
        ) from error
    class_of = {id_: classes.setdefault(id_key(id_), len(classes)) for id_ in dict.fromkeys(class_ids)}
    boxes, scores = np.array([row.bbox for row in rows]), np.array([row.score for row in rows])
    if not ((scores >= 0) & (scores <= 1)).all():
        raise EdgecalError(
            f"{path} must hold scores from 0 to 1; they run from {scores.min():g} to {scores.max():g}."
        )
    if not (np.abs(boxes) < 1e9).all():
        raise EdgecalError(f"{path} has a box of absurd size. Expected [x, y, width, height] in pixels.")
    # Clipping a box that lies outside the frame leaves some detectors with a negative side.
    boxes[:, 2:] = boxes[:, :2] + np.maximum(boxes[:, 2:], 0)
    image, class_id = [image_of[id_] for id_ in image_ids], [class_of[id_] for id_ in class_ids]
    return np.array(image, np.int32), np.array(class_id, np.int32), boxes, scores
