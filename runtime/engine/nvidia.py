"""NVIDIA's libraries: importing them, and checking every CUDA status."""

from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from edgecal.runtime.errors import EdgecalError, needs_extra


class CudaError(EdgecalError):
    pass


def load_tensorrt() -> ModuleType:
    """TensorRT, or where that is absent its sister TensorRT-RTX, which has the same interface."""
    name = next((name for name in ("tensorrt", "tensorrt_rtx") if find_spec(name)), None)
    if name is None:
        raise EdgecalError(
            "TensorRT is not installed. On a Jetson, make the venv with --system-site-packages; "
            "elsewhere, run: pip install tensorrt"
        )
    try:
        library = import_module(name)
    except ImportError as error:
        raise EdgecalError(f"TensorRT is installed but cannot be loaded: {error}") from error
    if name == "tensorrt" and version_of(library) < (10, 3):
        raise EdgecalError(f"Expected TensorRT 10.3 or newer (JetPack 6.1); found {library.__version__}.")
    return library


def version_of(library: ModuleType) -> tuple[int, ...]:
    return tuple(int(part) for part in library.__version__.split(".")[:2])


def describe(library: ModuleType) -> str:
    return f"{library.__name__} {library.__version__}"


@cache
def logger_of(library: ModuleType) -> Any:
    """TensorRT keeps the first logger that it is given for the life of the process, so there is one."""

    class Logger(library.ILogger):  # type: ignore[name-defined]
        def __init__(self) -> None:
            library.ILogger.__init__(self)
            self._errors: list[str] = []

        def log(self, severity: Any, message: str) -> None:
            if severity in (library.ILogger.Severity.ERROR, library.ILogger.Severity.INTERNAL_ERROR):
                self._errors = [*self._errors[-2:], message]

        def take_errors(self) -> str:
            errors, self._errors = self._errors, []
            return " ".join(errors) or "it gave no reason"

    return Logger()


class Cuda:
    """The CUDA runtime. A call gives its result without the status, and raises unless that is success."""

    def __init__(self) -> None:
        with needs_extra("cuda12", "Running an engine (on CUDA 13, take the 'cuda13' extra instead)"):
            self.api = import_module("cuda.bindings.runtime")

    def __call__(self, function: str, *arguments: Any) -> Any:
        try:
            status, *results = getattr(self.api, function)(*arguments)
        except RuntimeError as error:  # The bindings raise this when they find no driver to load.
            raise CudaError(f"{function} failed: {error}") from error
        if status != self.api.cudaError_t.cudaSuccess:
            raise CudaError(f"{function} failed with {status.name}.")
        return results[0] if results else None

    def gpu(self) -> str | None:
        """The current GPU's name and compute capability, or None if there is no usable one."""
        try:
            if not self("cudaGetDeviceCount"):
                return None
        except CudaError:
            return None
        properties = self("cudaGetDeviceProperties", self("cudaGetDevice"))
        name = properties.name.split(b"\0")[0].decode()
        return f"{name} (compute {properties.major}.{properties.minor})"


def current_gpu() -> str | None:
    """None also where cuda-bindings is absent, since nothing can run an engine then."""
    try:
        return Cuda().gpu()
    except EdgecalError:
        return None
