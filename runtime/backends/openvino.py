"""OpenVINO for the network, whose INT8 it runs fastest on a CPU, and ONNX Runtime for the tail."""

import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType

import numpy as np

from edgecal.runtime.backends.ort import open_session
from edgecal.runtime.common.files import PathLike
from edgecal.runtime.errors import EdgecalError, needs_extra
from edgecal.runtime.formats.spec import IMAGE, TEXT, ModelSpec

_CONVERTER = "openvino.tools.ovc"
# The tail's nodes are small, and a larger pool would compete with OpenVINO's own.
_TAIL_THREADS = 2


def _import_openvino() -> ModuleType:
    """Without its model converter, which is optional and reports its import to Intel over the network."""
    blocked = _CONVERTER not in sys.modules
    sys.modules.setdefault(_CONVERTER, None)  # type: ignore[arg-type]
    try:
        with needs_extra("openvino", "Running a model exported for OpenVINO"):
            import openvino
    finally:
        if blocked:
            del sys.modules[_CONVERTER]
    return openvino


class OpenVinoBackend:
    name = "openvino"

    def __init__(self, model: PathLike, spec: ModelSpec, threads: int | None = None) -> None:
        if spec.tail is None:
            raise EdgecalError(f"{model} was exported for {spec.target}. Export it with --target openvino.")
        openvino = _import_openvino()
        self.spec = spec
        self._tail = open_session(spec.tail, threads=min(threads or _TAIL_THREADS, _TAIL_THREADS))
        self._outputs = [output.name for output in self._tail.get_outputs()]
        core = openvino.Core()
        whole = core.read_model(str(Path(model)))
        named = {
            name: port for node in whole.get_ops() for port in node.outputs() for name in port.get_names()
        }
        inputs = {port.get_any_name() for port in whole.inputs}
        self._ends = [tensor.name for tensor in self._tail.get_inputs() if tensor.name not in inputs]
        self._starts = [name for name in (IMAGE, TEXT) if name in inputs]
        starts = [whole.input(name).get_node() for name in self._starts]
        body = openvino.Model([named[name] for name in self._ends], starts)
        settings: dict[str, int | str] = {"INFERENCE_NUM_THREADS": threads or 0}
        # Left to itself, OpenVINO runs float layers in 16 bits on a CPU that has them, at twice the speed.
        if spec.precision == "fp32":
            settings["INFERENCE_PRECISION_HINT"] = "f32"
        self._request = core.compile_model(body, "CPU", settings).create_infer_request()
        self._inputs: dict[str, np.ndarray] = {}

    def set_inputs(self, values: Mapping[str, np.ndarray]) -> None:
        self._inputs.update(values)

    def stage(self, image: np.ndarray) -> None:
        """OpenVINO takes the image as it lies."""

    def run(self, image: np.ndarray) -> Mapping[str, np.ndarray]:
        starts = [image if name == IMAGE else self._inputs[name] for name in self._starts]
        features = self._request.infer(starts, share_inputs=True, share_outputs=True).to_tuple()
        feeds = self._inputs | dict(zip(self._ends, features, strict=True))
        return dict(zip(self._outputs, self._tail.run(self._outputs, feeds), strict=True))

    def close(self) -> None:
        self._request = self._tail = None
