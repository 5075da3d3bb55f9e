"""ONNX Runtime, on the CPU or through its CUDA and TensorRT providers."""

import hashlib
import logging
import sys
from collections.abc import Mapping
from functools import partial
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from edgecal.runtime.backends.optimised import cache_folder, cached_session
from edgecal.runtime.common.files import PathLike, read_bytes
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.metadata import read_spec
from edgecal.runtime.formats.spec import IMAGE

if TYPE_CHECKING:
    from onnxruntime import InferenceSession, SessionOptions

_TENSORRT_PROVIDER, _CUDA_PROVIDER = "TensorrtExecutionProvider", "CUDAExecutionProvider"
_PROVIDERS = {
    "ort-cpu": ["CPUExecutionProvider"],
    "ort-cuda": [_CUDA_PROVIDER],
    "ort-tensorrt": [_TENSORRT_PROVIDER, _CUDA_PROVIDER],
}


def load_onnxruntime() -> ModuleType:
    """The only way that ONNX Runtime is imported: as late as can be, since on some Jetsons that aborts."""
    if "onnxruntime" not in sys.modules:
        from edgecal.runtime.diagnostics.cores import ALL_CORES, onnxruntime_abort

        if reason := onnxruntime_abort():
            raise EdgecalError(
                f"This needs ONNX Runtime, but {reason}. {ALL_CORES}, or do this step on a desktop. "
                "A TensorRT engine from 'edgecal build' runs without ONNX Runtime."
            )
    try:
        return import_module("onnxruntime")
    except ImportError as error:
        raise EdgecalError(
            f"This needs ONNX Runtime, which cannot be loaded ({error}). Run: pip install onnxruntime"
        ) from error


def open_session(
    model: PathLike | bytes,
    backend: str = "ort-cpu",
    threads: int | None = None,
    optimise: bool = True,
    profile: Path | None = None,
) -> "InferenceSession":
    onnxruntime, providers = load_onnxruntime(), _PROVIDERS[backend]
    if providers[0] not in onnxruntime.get_available_providers():
        raise EdgecalError(
            f"This ONNX Runtime has no {providers[0]}. Install onnxruntime-gpu, or use ort-cpu."
        )
    name = "The model" if isinstance(model, bytes) else f"The model {model}"
    if not isinstance(model, bytes) and not Path(model).is_file():
        raise EdgecalError(f"{name} is not a file.")
    new_options, session = partial(_options, threads, optimise, profile), None
    if backend == "ort-cpu" and optimise and profile is None and not isinstance(model, bytes):
        session = cached_session(Path(model), onnxruntime, new_options)
    settings = [_provider_settings(provider, model) for provider in providers]
    try:
        session = session or onnxruntime.InferenceSession(model, new_options(), providers, settings)
    except Exception as error:  # ONNX Runtime's errors share no other base class.
        raise EdgecalError(f"{name} is cut short or is not a valid ONNX file: {error}") from error
    if session.get_providers()[0] != providers[0]:
        raise EdgecalError(f"ONNX Runtime could not start {providers[0]}. Check its CUDA libraries.")
    session.disable_fallback()
    return session


def _options(threads: int | None, optimise: bool, profile: Path | None) -> "SessionOptions":
    onnxruntime = load_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = threads or 0
    # Idle workers would otherwise spin between frames, on cores that decoding needs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # A second plan of the same buffers costs 40 MB at size S, and saves no time.
    options.enable_mem_pattern = False
    if profile is not None:
        options.enable_profiling, options.profile_file_prefix = True, str(profile)
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return options


def _provider_settings(provider: str, model: PathLike | bytes) -> dict[str, str]:
    if provider == _TENSORRT_PROVIDER:
        return _engine_cache(model)
    # TF32 would round the tail's products to ten bits.
    return {"use_tf32": "0"} if provider == _CUDA_PROVIDER else {}


def _engine_cache(model: PathLike | bytes) -> dict[str, str]:
    """The TensorRT provider's settings for keeping its engine, which takes minutes to build.

    The provider knows a model only by its names, and TensorRT's version not at all, so the folder's name
    covers the weights and all that an engine depends on.
    """
    from edgecal.runtime.engine.nvidia import engine_environment

    if (caches := cache_folder("ort-tensorrt")) is None:
        logging.getLogger("edgecal").warning(
            "There is no folder to cache the engine in, so every start builds it again. Set EDGECAL_CACHE."
        )
        return {}
    digest = hashlib.sha256(model if isinstance(model, bytes) else read_bytes(model, "model"))
    digest.update(f"{load_onnxruntime().__version__} {engine_environment()}".encode())
    folder = caches / digest.hexdigest()[:32]
    folder.mkdir(exist_ok=True)
    return {"trt_engine_cache_enable": "True", "trt_engine_cache_path": str(folder)}


class OrtBackend:
    def __init__(
        self, model: PathLike, name: str = "ort-cpu", threads: int | None = None, profile: Path | None = None
    ) -> None:
        self.name, self.spec = name, read_spec(model)
        self._session = open_session(model, name, threads, profile=profile)
        self._outputs = [output.name for output in self._session.get_outputs()]
        self._inputs: dict[str, np.ndarray] = {}

    def set_inputs(self, values: Mapping[str, np.ndarray]) -> None:
        self._inputs.update(values)

    def stage(self, image: np.ndarray) -> None:
        """ONNX Runtime takes the image as it lies."""

    def run(self, image: np.ndarray) -> Mapping[str, np.ndarray]:
        values = self._session.run(self._outputs, {IMAGE: image, **self._inputs})
        return dict(zip(self._outputs, values, strict=True))

    def close(self) -> None:
        self._session.end_profiling()
        self._session = None
