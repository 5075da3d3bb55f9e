"""NVIDIA's libraries: importing them, and checking every CUDA status."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib import import_module, metadata
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from edgecal.runtime.errors import EdgecalError

_OLD_DRIVER = (
    "cuda-bindings is too new for this driver. On JetPack 6, run: pip install 'cuda-bindings<13'. If that is "
    "what you have, run: pip uninstall -y cuda-bindings && pip install 'cuda-python>=12.6.1,<12.7'"
)
_REMEDIES = {
    "cudaErrorInsufficientDriver": _OLD_DRIVER,
    "cudaErrorCallRequiresNewerDriver": _OLD_DRIVER,
    "cudaErrorSystemDriverMismatch": "The driver was upgraded while in use. Restart the machine.",
    "cudaErrorMemoryAllocation": "The GPU is out of memory. Stop other programs, or use a smaller model.",
}


class CudaError(EdgecalError):
    """A call to CUDA failed."""

    def __init__(self, function: str, status: str) -> None:
        self.status, self.remedy = status, _REMEDIES.get(status)
        advice = self.remedy or "'edgecal doctor' checks the installation."
        super().__init__(f"CUDA's {function} failed with {status}. {advice}")


class NoBindings(EdgecalError):
    """cuda-bindings is not installed."""


@dataclass(frozen=True)
class Gpu:
    name: str
    """With its compute capability, as in "Orin (compute 8.7)"."""
    multiprocessors: int
    """All that tells one size of Orin from another."""

    def __str__(self) -> str:
        return f"{self.name} with {self.multiprocessors} multiprocessors"


def load_tensorrt() -> ModuleType:
    """TensorRT, or where that is absent its sister TensorRT-RTX, which has the same interface."""
    name = next((name for name in ("tensorrt", "tensorrt_rtx") if find_spec(name)), None)
    if name is None:
        raise EdgecalError(
            "TensorRT is not installed. On a Jetson, run 'sudo apt install nvidia-jetpack' and make the venv "
            "with --system-site-packages; elsewhere, run: pip install tensorrt"
        )
    try:
        library = import_module(name)
    except ImportError as error:
        raise EdgecalError(
            f"TensorRT is installed but cannot be loaded: {error}. On a Jetson, use JetPack's own: "
            "pip uninstall -y tensorrt, then sudo apt install nvidia-jetpack"
        ) from error
    if name == "tensorrt" and version_of(library) < (10, 3):
        raise EdgecalError(
            f"Expected TensorRT 10.3 or newer; found {library.__version__}. Upgrade it, or JetPack to 6.1."
        )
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
        try:
            self.api = import_module("cuda.bindings.runtime")
        except ModuleNotFoundError as error:
            raise NoBindings(
                "Running an engine needs cuda-bindings. In edgecal's checkout, run: pip install '.[cuda12]' "
                "on CUDA 12 (JetPack 6), or pip install '.[cuda13]' on CUDA 13 (JetPack 7)"
            ) from error
        except ImportError as error:
            raise EdgecalError(f"cuda-bindings is installed but cannot be loaded: {error}") from error

    def __call__(self, function: str, *arguments: Any) -> Any:
        try:
            status, *results = getattr(self.api, function)(*arguments)
        except RuntimeError as error:  # The bindings raise this when a library will not load.
            raise CudaError(function, str(error)) from error
        if status != self.api.cudaError_t.cudaSuccess:
            raise CudaError(function, status.name)
        return results[0] if results else None

    def driver_version(self) -> tuple[int, int] | None:
        """The newest CUDA that the driver supports, or None if there is no driver."""
        major, rest = divmod(self("cudaDriverGetVersion"), 1000)
        return (major, rest // 10) if major else None

    def gpu(self) -> Gpu | None:
        """The current GPU, or None if there is no driver or no device. Any other failure is raised."""
        if self.driver_version() is None:
            return None
        try:
            self("cudaGetDeviceCount")
        except CudaError as error:
            if error.status == "cudaErrorNoDevice":
                return None
            raise
        found = self("cudaGetDeviceProperties", self("cudaGetDevice"))
        name = found.name.split(b"\0")[0].decode()
        return Gpu(f"{name} (compute {found.major}.{found.minor})", found.multiProcessorCount)


def current_gpu() -> Gpu | None:
    """None also where cuda-bindings is absent, since nothing can run an engine then."""
    try:
        return Cuda().gpu()
    except NoBindings:
        return None


def engine_environment() -> str:
    """The TensorRT packages and the GPU, as far as they can be told without loading TensorRT."""
    names = ("tensorrt", "tensorrt-cu12", "tensorrt-cu13")
    parts = [package.version for name in names for package in metadata.distributions(name=name)]
    with suppress(EdgecalError):
        parts.append(str(current_gpu()))
    return " ".join(parts)
