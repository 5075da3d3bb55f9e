"""ONNX Runtime, on the CPU or through its CUDA and TensorRT providers."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnxruntime

from edgecal.runtime.common.files import PathLike
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.spec import IMAGE, METADATA_KEY, ModelSpec

_PROVIDERS = {
    "ort-cpu": ["CPUExecutionProvider"],
    "ort-cuda": ["CUDAExecutionProvider"],
    "ort-tensorrt": ["TensorrtExecutionProvider", "CUDAExecutionProvider"],
}


class NotExported(EdgecalError):
    """The file is an ONNX model, but not one of ours."""


def open_session(
    model: PathLike | bytes,
    backend: str = "ort-cpu",
    threads: int | None = None,
    optimise: bool = True,
    profile: Path | None = None,
) -> onnxruntime.InferenceSession:
    providers = _PROVIDERS[backend]
    if providers[0] not in onnxruntime.get_available_providers():
        raise EdgecalError(
            f"This ONNX Runtime has no {providers[0]}. Install onnxruntime-gpu, or use ort-cpu."
        )
    name = "The model" if isinstance(model, bytes) else f"The model {model}"
    if not isinstance(model, bytes) and not Path(model).is_file():
        raise EdgecalError(f"{name} is not a file.")
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = threads or 0
    # Idle workers would otherwise spin between frames, on cores that decoding needs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if profile is not None:
        options.enable_profiling, options.profile_file_prefix = True, str(profile)
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        session = onnxruntime.InferenceSession(model, options, providers=providers)
    except Exception as error:  # ONNX Runtime's errors share no other base class.
        raise EdgecalError(f"{name} is cut short or is not a valid ONNX file: {error}") from error
    if session.get_providers()[0] != providers[0]:
        raise EdgecalError(f"ONNX Runtime could not start {providers[0]}. Check its CUDA libraries.")
    session.disable_fallback()
    return session


def session_spec(session: onnxruntime.InferenceSession, model: PathLike) -> ModelSpec:
    description = session.get_modelmeta().custom_metadata_map.get(METADATA_KEY)
    if description is None:
        raise NotExported(
            f"{model} was not exported by edgecal. Run 'edgecal calibrate' or 'edgecal export'."
        )
    return ModelSpec.decode(description, str(model))


def read_spec(model: PathLike) -> ModelSpec:
    """An exported ONNX file's description, without preparing to run it."""
    return session_spec(open_session(model, threads=1, optimise=False), model)


class OrtBackend:
    def __init__(
        self, model: PathLike, name: str = "ort-cpu", threads: int | None = None, profile: Path | None = None
    ) -> None:
        self.name = name
        self._session = open_session(model, name, threads, profile=profile)
        self.spec = session_spec(self._session, model)
        self._outputs = [output.name for output in self._session.get_outputs()]
        self._inputs: dict[str, np.ndarray] = {}

    def set_inputs(self, values: Mapping[str, np.ndarray]) -> None:
        self._inputs.update(values)

    def run(self, image: np.ndarray) -> Mapping[str, np.ndarray]:
        values = self._session.run(self._outputs, {IMAGE: image, **self._inputs})
        return dict(zip(self._outputs, values, strict=True))

    def close(self) -> None:
        self._session.end_profiling()
        self._session = None
