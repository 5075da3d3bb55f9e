"""On the device: running an exported model. Nothing here imports a desktop library."""

from typing import TYPE_CHECKING

from edgecal.runtime.common.lazy import lazy_exports

if TYPE_CHECKING:
    from edgecal.runtime.calibration.calibrator import Calibrator as Calibrator
    from edgecal.runtime.detections import Detections as Detections
    from edgecal.runtime.detector import Detector as Detector
    from edgecal.runtime.diagnostics.timing import bench as bench
    from edgecal.runtime.engine.building import build as build
    from edgecal.runtime.engine.verification import verify as verify
    from edgecal.runtime.errors import EdgecalError as EdgecalError
    from edgecal.runtime.formats.inspection import inspect as inspect
    from edgecal.runtime.formats.run import Run as Run
    from edgecal.runtime.inference.ensemble import Ensemble as Ensemble
    from edgecal.runtime.server.serving import serve as serve

_MODULES = {
    "Calibrator": "calibration.calibrator",
    "Detections": "detections",
    "Detector": "detector",
    "EdgecalError": "errors",
    "Ensemble": "inference.ensemble",
    "Run": "formats.run",
    "bench": "diagnostics.timing",
    "build": "engine.building",
    "inspect": "formats.inspection",
    "serve": "server.serving",
    "verify": "engine.verification",
}
__all__ = list(_MODULES)
__getattr__ = lazy_exports(__name__, _MODULES)
