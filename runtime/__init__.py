"""On the device: running an exported model. Nothing here imports a desktop library."""

from typing import TYPE_CHECKING

from edgecal.runtime.lazy import lazy_exports

if TYPE_CHECKING:
    from edgecal.runtime.building import build as build
    from edgecal.runtime.calibrator import Calibrator as Calibrator
    from edgecal.runtime.detections import Detections as Detections
    from edgecal.runtime.detector import Detector as Detector
    from edgecal.runtime.ensemble import Ensemble as Ensemble
    from edgecal.runtime.errors import EdgecalError as EdgecalError
    from edgecal.runtime.inspection import inspect as inspect
    from edgecal.runtime.run import Run as Run
    from edgecal.runtime.serving import serve as serve
    from edgecal.runtime.timing import bench as bench
    from edgecal.runtime.verification import verify as verify

_MODULES = {
    "Calibrator": "calibrator",
    "Detections": "detections",
    "Detector": "detector",
    "EdgecalError": "errors",
    "Ensemble": "ensemble",
    "Run": "run",
    "bench": "timing",
    "build": "building",
    "inspect": "inspection",
    "serve": "serving",
    "verify": "verification",
}
__all__ = list(_MODULES)
__getattr__ = lazy_exports(__name__, _MODULES)
