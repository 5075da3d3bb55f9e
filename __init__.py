"""Calibrated open-vocabulary detections for the edge: see `runtime`, `exporters` and `sdk`."""

from edgecal.runtime.common.privacy import silence_libraries

__version__ = "0.2.0"

silence_libraries()
