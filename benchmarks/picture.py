"""The README's picture: one model's boxes on some photos, with raw scores above and confidences below."""

import argparse
from dataclasses import replace

import cv2
import numpy as np

from edgecal.runtime import Detector
from edgecal.runtime.frames.drawing import draw

HEIGHT, THRESHOLD, GAP, TITLE_HEIGHT = 230, 0.4, 6, 34


def titled_row(title: str, pictures: list[np.ndarray]) -> np.ndarray:
    row = np.hstack([np.pad(x, ((TITLE_HEIGHT, 0), (0, GAP), (0, 0)), constant_values=255) for x in pictures])
    return cv2.putText(row, title, (0, 24), cv2.FONT_HERSHEY_SIMPLEX, 0.65, (0, 0, 0), 1, cv2.LINE_AA)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("output")
    parser.add_argument("photos", nargs="+")
    options = parser.parse_args()
    raw, calibrated = [], []
    with Detector(options.model) as detector:
        for path in options.photos:
            photo = cv2.imread(path)
            scale = HEIGHT / len(photo)
            small = cv2.resize(photo, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
            found = detector(photo, THRESHOLD)
            found = replace(found, xyxy=found.xyxy * scale)
            raw.append(draw(small, replace(found, confidence=found.raw_confidence)))
            calibrated.append(draw(small, found))
    rows = [titled_row("Raw scores", raw), titled_row("The same boxes, calibrated", calibrated)]
    cv2.imwrite(options.output, np.vstack(rows)[:, :-GAP], [cv2.IMWRITE_JPEG_QUALITY, 88])
