"""Detections drawn on a frame."""

import colorsys

import cv2
import numpy as np

from edgecal.runtime.detections import Detections

_FONT = cv2.FONT_HERSHEY_SIMPLEX
# The golden ratio spreads any number of classes evenly around the colour wheel.
_HUE_STEP = 0.618
# How many label heights, and half widths, from its box a label may move.
_ROWS_AWAY, _COLUMNS_AWAY = 12, 4

Rectangle = tuple[int, int, int, int]


def draw(pixels: np.ndarray, found: Detections) -> np.ndarray:
    """A copy of the BGR frame with each box, its name and its confidence. No label covers another."""
    canvas = pixels.copy()
    frame_height, frame_width = canvas.shape[:2]
    scale = max(max(frame_height, frame_width) / 1300, 0.4)
    weight = max(round(scale * 2), 1)
    boxes = found.xyxy.round().astype(int)
    colours = [
        [255 * x for x in colorsys.hsv_to_rgb(n * _HUE_STEP % 1, 0.6, 1)] for n in found.class_id.tolist()
    ]
    labels = [
        _fitted(name, confidence, frame_width, scale, weight)
        for name, confidence in zip(found.class_name.tolist(), found.confidence.tolist(), strict=True)
    ]
    measured = [cv2.getTextSize(label, _FONT, scale, weight) for label in labels]
    sizes = [(width, height + below) for (width, height), below in measured]
    places = place_labels(boxes, sizes, (frame_width, frame_height))

    # The most confident go on last, and so on top.
    for row in reversed(range(len(found))):
        x1, y1, x2, y2 = boxes[row].tolist()
        cv2.rectangle(canvas, (x1, y1), (x2, y2), colours[row], weight + 1)
        if place := places[row]:
            # A label that had to move stays tied to its box.
            nearest = (min(max(x1, place[0]), place[2]), min(max(y1, place[1]), place[3]))
            cv2.line(canvas, (x1, y1), nearest, colours[row], weight, cv2.LINE_AA)
    for row, place in enumerate(places):
        if place:
            left, top, right, bottom = place
            cv2.rectangle(canvas, (left, top), (right - 1, bottom - 1), colours[row], -1)
            baseline = (left, bottom - measured[row][1])
            cv2.putText(canvas, labels[row], baseline, _FONT, scale, (0, 0, 0), weight, cv2.LINE_AA)
    return canvas


def place_labels(
    boxes: np.ndarray, sizes: list[tuple[int, int]], frame_size: tuple[int, int]
) -> list[Rectangle | None]:
    """For each label in turn, the free place in the frame nearest its box's corner; None if there is none."""
    steps = np.mgrid[-_COLUMNS_AWAY : _COLUMNS_AWAY + 1, -_ROWS_AWAY : _ROWS_AWAY + 1].reshape(2, -1).T
    taken = np.zeros((0, 4), int)
    places: list[Rectangle | None] = []
    for box, (width, height) in zip(boxes, sizes, strict=True):
        above = box[:2] - (0, height)
        room = np.maximum(np.subtract(frame_size, (width, height)), 0)
        corners = np.clip(above + steps * (width // 2 + 1, height + 1), 0, room)
        options = np.hstack([corners, corners + np.array([width, height])])
        near = taken[_overlap(np.r_[options[:, :2].min(0), options[:, 2:].max(0)][None], taken)[0]]
        free = options[~_overlap(options, near).any(axis=1)]
        if len(free):
            best = free[np.square(free[:, :2] - above).sum(axis=1).argmin()]
            taken = np.vstack([taken, best])
        places.append(tuple(best.tolist()) if len(free) else None)
    return places


def _overlap(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    across = (first[:, None, 0] < second[:, 2]) & (second[:, 0] < first[:, None, 2])
    return across & (first[:, None, 1] < second[:, 3]) & (second[:, 1] < first[:, None, 3])


def _fitted(name: str, confidence: float, frame_width: int, scale: float, weight: int) -> str:
    """A name that is wider than the frame is cut, so that its confidence still shows."""
    label = f"{name} {confidence:.2f}"
    while len(name) > 1 and cv2.getTextSize(label, _FONT, scale, weight)[0][0] > frame_width:
        name = name[: len(name) * 9 // 10]
        label = f"{name}... {confidence:.2f}"
    return label
