"""Files from Ultralytics' real exporter through `export`: the head found, and the scores kept."""

import shutil

import cv2
import numpy as np
import peers
from common import arguments, print_table

from edgecal import sdk
from edgecal.runtime import Detector, EdgecalError

CASES = [
    (None, {}),
    (None, {"dynamic": True}),
    (None, {"imgsz": [384, 640]}),
    (None, {"simplify": False, "opset": 12}),
    (None, {"nms": True}),
    (None, {"batch": 4}),
    (None, {"quantize": 16}),
    ("yolov8n.yaml", {}),
    ("yolo11n.yaml", {}),
    ("yolo11n.yaml", {"nms": True, "dynamic": True}),
    ("yoloe-v8n.yaml", {}),
    ("yoloe-11n.yaml", {}),
    ("yoloe-11n-seg.yaml", {}),
    ("yolo11n-seg.yaml", {"nms": True}),
    ("yolo11n.yaml", {"batch": 2}),
    ("yolo26n.yaml", {}),
    ("yolo26n.yaml", {"nms": False}),
    (None, None),
]

if __name__ == "__main__":
    from ultralytics import YOLO

    options, rows = arguments(__doc__).parse_args(), []
    frame = cv2.resize(cv2.imread(str(options.data / "coco/images/000000001000.jpg")), (640, 384))
    for design, flags in CASES:
        source = peers.checkpoint(
            options.data, options.work / f"peers/{design or 'world_n_coco80'}.pt", design=design
        )
        size = (flags or {}).get("imgsz", 640)
        theirs = YOLO(source).predict(frame, conf=0.001, imgsz=size, rect=False)[0].boxes.data.numpy()[0]
        file = (
            source
            if flags is None
            else shutil.move(YOLO(source).export(format="onnx", **flags), options.work / "layout.onnx")
        )
        try:
            sdk.export(file, options.work / "layout-exported.onnx")
            with Detector(options.work / "layout-exported.onnx") as detector:
                ours = detector(frame, 0)
            gaps = abs(ours.confidence[0] - theirs[4]), np.abs(ours.xyxy[0] - theirs[:4]).max()
            outcome = [detector.spec.head, "{:.0e}, {:.0e} px".format(*gaps)]
        except EdgecalError as error:
            outcome = [f"refused: {error}", ""]
        rows.append([design or "the stand-in", "the .pt file" if flags is None else flags, *outcome])
    print_table("Ultralytics' exporter", ["Model", "Flags", "Head", "Best box against PyTorch's"], rows)
