"""Checking a machine for all that running an engine needs, with the remedy for each problem.

This must work where the installation is broken, so it imports no library until it checks that one.
"""

import platform
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

from edgecal.runtime.common.files import PathLike
from edgecal.runtime.common.reports import Block, Table
from edgecal.runtime.diagnostics import hardware
from edgecal.runtime.diagnostics.cores import ALL_CORES, count_cores, onnxruntime_abort
from edgecal.runtime.engine import nvidia
from edgecal.runtime.errors import EdgecalError

Status = Literal["ok", "advice", "problem"]
# The first Jetson Linux of each JetPack, newest first.
_JETPACKS = {(38, 0): "7", (36, 4): "6.1 or newer", (36, 0): "6.0", (34, 0): "5", (0, 0): "4 or older"}
_OLDEST_SUPPORTED = (36, 4)
_OPENCV_WHEELS = (
    "opencv-python",
    "opencv-python-headless",
    "opencv-contrib-python",
    "opencv-contrib-python-headless",
)
# A rule of thumb: TensorRT's libraries, the default workspace and a small model's weights.
_MIB_TO_BUILD = 3072


@dataclass(frozen=True)
class Finding:
    subject: str
    status: Status
    """A "problem" stops edgecal from working; "advice" concerns speed or a single feature."""
    found: str
    remedy: str | None = None


@dataclass(frozen=True)
class Diagnosis:
    """What `doctor` found."""

    findings: tuple[Finding, ...]

    @property
    def healthy(self) -> bool:
        return all(finding.status != "problem" for finding in self.findings)

    @property
    def data(self) -> dict[str, Any]:
        return {"healthy": self.healthy, "findings": [asdict(finding) for finding in self.findings]}


def doctor(*, root: PathLike = "/") -> Diagnosis:
    """Check the board, JetPack, CUDA, TensorRT, OpenCV, cores, power mode, clocks and memory.

    Args:
        root: Where the system's /proc, /sys, /etc and /var lie, if a container mounts them elsewhere.

    Returns:
        A finding for each, with a remedy where something is wrong. On a machine other than a Jetson,
        the lack of a GPU or of TensorRT is advice and not a problem.

    Raises:
        Nothing for a faulty machine: each fault is a finding.
    """
    system = Path(root)
    board, release = hardware.board_name(system), hardware.jetson_linux(system)
    on_jetson = release is not None or "Jetson" in board
    machine = board or f"{platform.system()} on {platform.machine()}"
    findings = [Finding("Board", "ok", machine if on_jetson else f"{machine}, not a Jetson")]
    if on_jetson:
        findings.append(_jetpack(release))
    findings += [_cuda(on_jetson), _tensorrt(on_jetson), _opencv(on_jetson)]
    findings += [*_cores(system), *_speed_settings(system), *_memory(system)]
    return Diagnosis(tuple(findings))


def render_diagnosis(diagnosis: Diagnosis) -> Iterator[Block]:
    rows = [[finding.subject, finding.status, finding.found] for finding in diagnosis.findings]
    yield Table("This machine", ["", "", ""], rows)
    for finding in diagnosis.findings:
        if finding.remedy:
            yield f"{finding.subject}: {finding.remedy}"
    problems = [finding.subject for finding in diagnosis.findings if finding.status == "problem"]
    yield f"Mend these first: {', '.join(problems)}." if problems else "No problems found."


def _jetpack(release: tuple[int, ...] | None) -> Finding:
    if release is None:
        remedy = "In a container, start it with --runtime nvidia."
        return Finding("JetPack", "advice", "unknown, as /etc/nv_tegra_release is missing", remedy)
    name = next(name for first, name in _JETPACKS.items() if release >= first)
    found = f"{name} (Jetson Linux {'.'.join(map(str, release))})"
    if release < _OLDEST_SUPPORTED:
        return Finding("JetPack", "problem", found, "Install JetPack 6.1 or newer, for TensorRT 10.3.")
    return Finding("JetPack", "ok", found)


def _cuda(on_jetson: bool) -> Finding:
    lacking: Status = "problem" if on_jetson else "advice"
    try:
        cuda = nvidia.Cuda()
        driver, gpu = cuda.driver_version(), cuda.gpu()
        if gpu is not None:
            # Listing the devices works with some mismatched libraries; making a context does not.
            cuda("cudaMemGetInfo")
    except nvidia.NoBindings as error:
        return Finding("CUDA", lacking, "cuda-bindings is not installed", str(error))
    except nvidia.CudaError as error:
        return Finding(
            "CUDA", "problem", f"fails with {error.status}", error.remedy or _gpu_access(on_jetson)
        )
    except EdgecalError as error:
        remedy = "Run: pip install --force-reinstall 'cuda-bindings<13' (on CUDA 13, without the <13)"
        return Finding("CUDA", "problem", str(error), remedy)
    if driver is None or gpu is None:
        return Finding("CUDA", lacking, "no GPU" if driver else "no NVIDIA driver", _gpu_access(on_jetson))
    return Finding("CUDA", "ok", f"{driver[0]}.{driver[1]}, on {gpu}")


def _gpu_access(on_jetson: bool) -> str:
    if not on_jetson:
        return "Only engines need an NVIDIA GPU and its driver. If you have one, see what nvidia-smi says."
    return (
        "Run: sudo apt install nvidia-jetpack && sudo usermod -aG video,render $USER, and log in again. "
        "Start a container with --runtime nvidia."
    )


def _tensorrt(on_jetson: bool) -> Finding:
    try:
        return Finding("TensorRT", "ok", nvidia.describe(nvidia.load_tensorrt()))
    except EdgecalError as error:
        return Finding("TensorRT", "problem" if on_jetson else "advice", "not usable", str(error))


def _opencv(on_jetson: bool) -> Finding:
    try:
        cv2 = import_module("cv2")
        has_gstreamer = cv2.videoio_registry.hasBackend(cv2.CAP_GSTREAMER)
    except (ImportError, AttributeError) as error:
        remedy = "Run: pip install --force-reinstall opencv-python-headless"
        if on_jetson and isinstance(error, ModuleNotFoundError):
            remedy = "Run: sudo apt install nvidia-opencv, and make the venv with --system-site-packages."
        elif on_jetson:
            remedy = "JetPack's OpenCV was built for NumPy 1. Run: pip install 'numpy<2'"
        return Finding("OpenCV", "problem", f"cannot be loaded: {error}", remedy)
    found = f"{cv2.__version__}, {'with' if has_gstreamer else 'without'} GStreamer"
    if has_gstreamer or not on_jetson:
        return Finding("OpenCV", "ok", found)
    wheels = " ".join(filter(hardware.installed_version, _OPENCV_WHEELS))
    remedy = "Run: sudo apt install nvidia-opencv"
    if wheels:
        remedy = f"A wheel hides JetPack's OpenCV. Run: pip uninstall -y {wheels}"
    return Finding("OpenCV", "advice", found, f"CSI cameras need GStreamer. {remedy}")


def _cores(root: Path) -> Iterator[Finding]:
    if (cores := count_cores(root)) is None:
        return
    found = f"{cores[0]} of {cores[1]} online"
    if reason := onnxruntime_abort(root):
        remedy = f"{reason}. Engines do not need it. To run ONNX files or to use verify --images: {ALL_CORES}"
        yield Finding("Cores", "advice", found, remedy)
    else:
        yield Finding("Cores", "ok", found)


def _speed_settings(root: Path) -> Iterator[Finding]:
    if mode := hardware.power_mode(root):
        fastest = max([mode, *hardware.power_modes(root)], key=lambda other: other.speed)
        remedy = (
            f"If the power supply and cooling allow it, {fastest.name} is faster. "
            f"Run: sudo nvpmodel -m {fastest.number}, and then build your engines."
        )
        yield (
            Finding("Power mode", "ok", mode.name)
            if fastest == mode
            else Finding("Power mode", "advice", mode.name, remedy)
        )
    if (locked := hardware.clocks_locked(root)) is not None:
        yield (
            Finding("Clocks", "ok", "locked")
            if locked
            else Finding("Clocks", "advice", "follow the load", hardware.LOCK_CLOCKS)
        )


def _memory(root: Path) -> Iterator[Finding]:
    memory = hardware.memory_mib(root)
    if "MemAvailable" not in memory or "MemTotal" not in memory:
        return
    found = f"{memory['MemAvailable']} of {memory['MemTotal']} MiB free"
    remedy = (
        "A build may run out of memory, and the GPU cannot use swap. Close other programs, stop the desktop "
        "(sudo systemctl isolate multi-user.target), or build with --workspace 256."
    )
    enough = memory["MemAvailable"] >= _MIB_TO_BUILD
    yield Finding("Memory", "ok", found) if enough else Finding("Memory", "advice", found, remedy)
