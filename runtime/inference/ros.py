"""Detections as the fields of ROS 2's vision_msgs/Detection2DArray, as they have been since Humble."""

from operator import index
from typing import Any

from edgecal.runtime.detections import Detections

_NANOSECONDS = 10**9


def to_detection2d_array(detections: Detections, *, stamp_ns: int = 0, frame_id: str = "") -> dict[str, Any]:
    """Convert one frame's detections. This needs no ROS.

    Args:
        detections: What a `Detector` found.
        stamp_ns: When the frame was taken, in nanoseconds.
        frame_id: The camera's coordinate frame.

    Returns:
        Nested plain values, for `rosidl_runtime_py.set_message_fields` or rosbridge. Each detection has
        one hypothesis, whose `class_id` is the class's name and whose `score` is its confidence.

    Raises:
        TypeError: If `stamp_ns` is not a whole number.
    """
    sec, nanosec = divmod(index(stamp_ns), _NANOSECONDS)

    def header() -> dict[str, Any]:
        return {"stamp": {"sec": sec, "nanosec": nanosec}, "frame_id": frame_id}

    rows = zip(
        detections.xyxy.tolist(), detections.class_name.tolist(), detections.confidence.tolist(), strict=True
    )
    return {
        "header": header(),
        "detections": [
            {
                "header": header(),
                "results": [{"hypothesis": {"class_id": name, "score": score}}],
                "bbox": {
                    "center": {"position": {"x": (x1 + x2) / 2, "y": (y1 + y2) / 2}, "theta": 0.0},
                    "size_x": x2 - x1,
                    "size_y": y2 - y1,
                },
            }
            for (x1, y1, x2, y2), name, score in rows
        ],
    }
