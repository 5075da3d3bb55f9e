"""Box geometry on the host. Boxes are x1, y1, x2, y2 along the last axis."""

import cv2
import numpy as np


def box_areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def relative_sizes(boxes: np.ndarray, long_side: np.ndarray | float) -> np.ndarray:
    """The size that calibration goes by: the root of the clipped box's area over the frame's long side."""
    return np.sqrt(box_areas(boxes)) / long_side


def paired_iou(first: np.ndarray, second: np.ndarray, crowd: np.ndarray | bool = False) -> np.ndarray:
    """The IoU of boxes that broadcast together. Against a crowd, the share of `first` inside it."""
    sides = np.maximum(
        np.minimum(first[..., 2:], second[..., 2:]) - np.maximum(first[..., :2], second[..., :2]), 0
    )
    shared, own = sides[..., 0] * sides[..., 1], box_areas(first)
    return shared / np.maximum(np.where(crowd, own, own + box_areas(second) - shared), 1e-12)


def greedy_nms(xyxy: np.ndarray, iou: float, class_id: np.ndarray | None = None) -> np.ndarray:
    """The rows to keep, of boxes that come best first. Only boxes of one class suppress each other."""
    corners_and_sizes = np.hstack([xyxy[:, :2], xyxy[:, 2:] - xyxy[:, :2]]).tolist()
    classes = [0] * len(xyxy) if class_id is None else class_id.tolist()
    kept = cv2.dnn.NMSBoxesBatched(corners_and_sizes, list(range(len(xyxy), 0, -1)), classes, 0, iou)
    return np.sort(np.asarray(kept, np.intp).ravel())
