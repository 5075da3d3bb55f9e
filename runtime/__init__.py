"""On the device: running an exported model. Nothing here imports a desktop library."""

from typing import TYPE_CHECKING

from edgecal.runtime.lazy import lazy_exports

if TYPE_CHECKING:
    from edgecal.runtime.calibrator import Calibrator as Calibrator
    from edgecal.runtime.detections import Detections as Detections
    from edgecal.runtime.detector import Detector as Detector
    from edgecal.runtime.errors import EdgecalError as EdgecalError
    from edgecal.runtime.run import Run as Run

_MODULES = {
    "Calibrator": "calibrator",
    "Detections": "detections",
    "Detector": "detector",
    "EdgecalError": "errors",
    "Run": "run",
}
__all__ = list(_MODULES)
__getattr__ = lazy_exports(__name__, _MODULES)
