import json

import numpy as np
from support import frame

from edgecal.runtime import Detector
from edgecal.runtime.inference.ros import to_detection2d_array

# vision_msgs 4, as `ros2 interface show` prints it, less the fields that keep their defaults.
HEADER = {"stamp": {"sec": int, "nanosec": int}, "frame_id": str}
CENTRE = {"position": {"x": float, "y": float}, "theta": float}
DETECTION = {
    "header": HEADER,
    "results": [{"hypothesis": {"class_id": str, "score": float}}],
    "bbox": {"center": CENTRE, "size_x": float, "size_y": float},
}


def types(value):
    if isinstance(value, dict):
        return {name: types(x) for name, x in value.items()}
    return list(map(types, value)) if isinstance(value, list) else type(value)


def test_the_fields_have_the_messages_names_types_and_values(calibrated):
    with Detector(calibrated) as detector:
        found = detector(frame())
    fields = to_detection2d_array(found, stamp_ns=np.int64(1_700_000_000_999_999_999), frame_id="camera")
    # ROS refuses NumPy's numbers, and an int where it expects a float.
    assert len(found) and types(fields) == {"header": HEADER, "detections": [DETECTION] * len(found)}
    assert fields["header"] == {"stamp": {"sec": 1_700_000_000, "nanosec": 999_999_999}, "frame_id": "camera"}
    for row, detection in enumerate(json.loads(json.dumps(fields))["detections"]):
        box, hypothesis = detection["bbox"], detection["results"][0]["hypothesis"]
        centre, size = (
            np.array(list(box["center"]["position"].values())),
            np.array([box["size_x"], box["size_y"]]),
        )
        assert np.allclose([*(centre - size / 2), *(centre + size / 2)], found.xyxy[row])
        assert hypothesis == {"class_id": found.class_name[row], "score": found.confidence[row]}
    assert to_detection2d_array(found[:0])["detections"] == []
