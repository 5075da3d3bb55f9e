"""A sheet of a few images, each with its labels on the left and its detections on the right."""

from collections.abc import Sequence
from contextlib import suppress

import cv2
import numpy as np

from edgecal.runtime.calibration.tables import sigmoid
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.run import Run
from edgecal.runtime.frames.images import load_picture
from edgecal.sdk.datasets.dataset import Dataset
from edgecal.sdk.labelcheck.evidence import Problem
from edgecal.sdk.runs.picture_writers import encode_drawn

_IMAGES = 4
_WIDTH, _TALLEST, _HEADING = 560, 560, 26
_FEWEST_DETECTIONS, _MOST_BOXES = 3, 40
_LABEL_COLOUR, _DETECTION_COLOUR = (80, 255, 80), (0, 190, 255)
_WHITE, _BLACK, _GREY = (255, 255, 255), (0, 0, 0), 70
_FONT, _TEXT_SCALE = cv2.FONT_HERSHEY_SIMPLEX, 0.5
# Well outside any panel, and well inside what OpenCV can draw.
_FAR = 10_000


def draw_sheet(run: Run, problem: Problem, dataset: Dataset | None) -> bytes:
    """As a JPEG. An image that cannot be found through `dataset` shows as its boxes on grey."""
    assert problem.images is not None
    images = list(dict.fromkeys(problem.images.tolist()))[:_IMAGES]
    rows = [_row(run, image, problem.classes, dataset) for image in images]
    return encode_drawn(np.vstack(rows), ".jpg")


def _row(run: Run, image: int, classes: np.ndarray | None, dataset: Dataset | None) -> np.ndarray:
    labels, found, names = run.labels, run.survivors, (*run.info.class_names, "ignored")
    assert labels is not None
    scale = float(min(np.array([_WIDTH, _TALLEST]) / run.image_sizes[image]))
    width, height = np.maximum(run.image_sizes[image] * scale, 1).astype(int).tolist()
    canvas = np.full((height, _WIDTH, 3), _GREY, np.uint8)
    # The boxes alone still show the problem, which matters more than one with this image.
    with suppress(EdgecalError):
        if dataset and (path := dataset.find_image(run.image_names[image])):
            pixels = load_picture(path, _WIDTH).pixels
            canvas[:, :width] = cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA)
    boxes = np.flatnonzero(labels.image == image)[:_MOST_BOXES]
    shown = labels.labelled[found.class_id] if classes is None else np.isin(found.class_id, classes)
    count = _FEWEST_DETECTIONS if classes is not None else max(len(boxes), _FEWEST_DETECTIONS)
    rows = np.flatnonzero((found.image == image) & shown)[:count]
    label_names = [names[class_id] for class_id in labels.class_id[boxes]]
    scored = [f"{names[found.class_id[row]]} {sigmoid(found.logit[row]):.2f}" for row in rows]
    left = _panel(
        canvas, f"Labels: {run.image_names[image]}", labels.xyxy[boxes] * scale, label_names, _LABEL_COLOUR
    )
    return np.hstack(
        [left, _panel(canvas, "Best detections", found.xyxy[rows] * scale, scored, _DETECTION_COLOUR)]
    )


def _panel(
    canvas: np.ndarray, heading: str, boxes: np.ndarray, texts: Sequence[str], colour: tuple[int, int, int]
) -> np.ndarray:
    panel = canvas.copy()
    # The most confident go on last, and so on top.
    for (x1, y1, x2, y2), text in zip(
        np.clip(boxes, -_FAR, _FAR).astype(int).tolist()[::-1], texts[::-1], strict=True
    ):
        (width, height), below = cv2.getTextSize(_printable(text), _FONT, _TEXT_SCALE, 1)
        left, top = max(min(x1, _WIDTH - width), 0), max(y1, 0)
        cv2.rectangle(panel, (x1, y1), (x2, y2), colour, 2)
        cv2.rectangle(panel, (left, top), (left + width, top + height + below), colour, cv2.FILLED)
        cv2.putText(panel, _printable(text), (left, top + height), _FONT, _TEXT_SCALE, _BLACK, 1, cv2.LINE_AA)
    panel = cv2.copyMakeBorder(panel, _HEADING, 0, 0, 4, cv2.BORDER_CONSTANT)
    cv2.putText(panel, _printable(heading), (4, _HEADING - 8), _FONT, _TEXT_SCALE, _WHITE, 1, cv2.LINE_AA)
    return panel


def _printable(text: str) -> str:
    return text.encode("ascii", "replace").decode()
