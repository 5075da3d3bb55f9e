"""Detections drawn on a frame."""

import colorsys

import cv2
import numpy as np

from edgecal.runtime.detections import Detections

_FONT = cv2.FONT_HERSHEY_SIMPLEX


def draw(pixels: np.ndarray, found: Detections) -> np.ndarray:
    """A copy of the BGR frame with each box, its name and its confidence."""
    canvas = pixels.copy()
    scale = max(max(canvas.shape[:2]) / 1300, 0.4)
    weight = max(round(scale * 2), 1)
    # The most confident go on last, and so on top.
    for row in reversed(range(len(found))):
        x1, y1, x2, y2 = found.xyxy[row].round().astype(int).tolist()
        colour = [255 * part for part in colorsys.hsv_to_rgb(found.class_id[row] * 0.618 % 1, 0.6, 1)]
        label = f"{found.class_name[row]} {found.confidence[row]:.2f}"
        (width, height), below = cv2.getTextSize(label, _FONT, scale, weight)
        left, top = max(min(x1, canvas.shape[1] - width), 0), max(y1 - height - below, 0)
        cv2.rectangle(canvas, (x1, y1), (x2, y2), colour, weight + 1)
        cv2.rectangle(canvas, (left, top), (left + width, top + height + below), colour, -1)
        cv2.putText(canvas, label, (left, top + height), _FONT, scale, (0, 0, 0), weight, cv2.LINE_AA)
    return canvas
