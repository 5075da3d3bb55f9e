"""The ways to run an exported model. Each backend's library is imported only when it is chosen."""

from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

import numpy as np

from edgecal.runtime.common.files import PathLike
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.metadata import read_spec
from edgecal.runtime.formats.spec import ModelSpec

BACKENDS = ("ort-cpu", "ort-cuda", "ort-tensorrt", "openvino", "tensorrt")
ENGINE_SUFFIXES = (".engine", ".plan")


class Backend(Protocol):
    name: str
    spec: ModelSpec

    def set_inputs(self, values: Mapping[str, np.ndarray]) -> None:
        """Set inputs other than the image. Each holds until it is set again."""

    def stage(self, image: np.ndarray) -> None:
        """Get `image` to where it will run, ahead of time. Any thread may call this, also during a run.

        A later `run` of the same array, which must not change meanwhile, then starts at once.
        """

    def run(self, image: np.ndarray) -> Mapping[str, np.ndarray]:
        """Every output by name. The next run may overwrite the arrays."""

    def close(self) -> None: ...


def open_backend(model: PathLike, name: str | None = None, threads: int | None = None) -> Backend:
    """Open `model` on the named backend: by default TensorRT for an engine, else its target's CPU backend."""
    is_engine = Path(model).suffix in ENGINE_SUFFIXES
    if name not in (None, *BACKENDS):
        raise EdgecalError(f"The backend must be one of {', '.join(BACKENDS)}; got {name!r}.")
    if name and is_engine != (name == "tensorrt"):
        raise EdgecalError(
            f"The backend {name} cannot run {model}. 'tensorrt' takes an engine from 'edgecal build'; "
            "the others take the ONNX file."
        )
    if is_engine:
        from edgecal.runtime.backends.tensorrt import TensorRTBackend

        return TensorRTBackend(model)
    spec = read_spec(model)
    if (name := name or spec.profile.backend) == "openvino":
        from edgecal.runtime.backends.openvino import OpenVinoBackend

        return OpenVinoBackend(model, spec, threads)
    from edgecal.runtime.backends.ort import OrtBackend

    return OrtBackend(model, name, threads)
