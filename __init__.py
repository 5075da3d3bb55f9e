"""Calibrated YOLO-World detections for the edge: see `runtime`, `exporters` and `sdk`."""

__version__ = "0.1.0"
