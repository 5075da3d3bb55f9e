"""On the device: running an exported model. Nothing here imports a desktop library."""

from typing import TYPE_CHECKING

from edgecal.runtime.common.lazy import lazy_exports

if TYPE_CHECKING:
    from edgecal.runtime.adaptation.drift import Drift as Drift
    from edgecal.runtime.calibration.calibrator import Calibrator as Calibrator
    from edgecal.runtime.detections import Detections as Detections
    from edgecal.runtime.detector import Detector as Detector
    from edgecal.runtime.diagnostics.doctor import doctor as doctor
    from edgecal.runtime.diagnostics.timing import bench as bench
    from edgecal.runtime.engine.building import build as build
    from edgecal.runtime.engine.verification import verify as verify
    from edgecal.runtime.errors import EdgecalError as EdgecalError
    from edgecal.runtime.errors import Incomplete as Incomplete
    from edgecal.runtime.formats.inspection import inspect as inspect
    from edgecal.runtime.formats.run import Run as Run
    from edgecal.runtime.frames.streaming import StreamResult as StreamResult
    from edgecal.runtime.inference.ensemble import Ensemble as Ensemble
    from edgecal.runtime.inference.ros import to_detection2d_array as to_detection2d_array
    from edgecal.runtime.prompts.encoding import encode as encode
    from edgecal.runtime.prompts.files import Prompts as Prompts
    from edgecal.runtime.server.serving import serve as serve

_MODULES = {
    "Calibrator": "calibration.calibrator",
    "Detections": "detections",
    "Detector": "detector",
    "Drift": "adaptation.drift",
    "EdgecalError": "errors",
    "Ensemble": "inference.ensemble",
    "Incomplete": "errors",
    "Prompts": "prompts.files",
    "Run": "formats.run",
    "StreamResult": "frames.streaming",
    "bench": "diagnostics.timing",
    "build": "engine.building",
    "doctor": "diagnostics.doctor",
    "encode": "prompts.encoding",
    "inspect": "formats.inspection",
    "serve": "server.serving",
    "to_detection2d_array": "inference.ros",
    "verify": "engine.verification",
}
__all__ = list(_MODULES)
__getattr__ = lazy_exports(__name__, _MODULES)
