"""CPU cores that a Jetson's power mode switches off, and what that does to ONNX Runtime."""

import platform
import subprocess
import sys
from functools import cache
from pathlib import Path

# Some builds abort on import, and others on opening a model. The example comes with the library.
_TRIAL = """
import resource
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
import onnxruntime, onnxruntime.datasets
example = onnxruntime.datasets.get_example("sigmoid.onnx")
onnxruntime.InferenceSession(example, providers=["CPUExecutionProvider"])
print("opened", flush=True)
"""
ALL_CORES = (
    "Switch to a power mode with all cores on (/etc/nvpmodel.conf lists them; on an AGX Orin: "
    "sudo nvpmodel -m 0)"
)


def count_cores(root: Path = Path("/")) -> tuple[int, int] | None:
    """How many cores are online and how many there are, or None where the system does not say."""
    try:
        online, present = (
            _count((root / "sys/devices/system/cpu" / name).read_text()) for name in ("online", "present")
        )
    except (OSError, ValueError):
        return None
    return online, present


def onnxruntime_abort(root: Path = Path("/")) -> str | None:
    """Why ONNX Runtime would kill this process, or None if it is safe to import.

    Its Arm builds up to at least 1.23 abort when cores are offline. That cannot be caught, and it depends
    on the build and on which cores are off, so on such a machine a child process tries first.
    """
    cores = count_cores(root) if platform.machine() == "aarch64" else None
    if cores is None or cores[0] >= cores[1] or not _trial_aborts():
        return None
    return f"ONNX Runtime crashes on this machine, where only {cores[0]} of {cores[1]} CPU cores are online"


@cache
def _trial_aborts() -> bool:
    trial = subprocess.run([sys.executable, "-c", _TRIAL], capture_output=True, check=False)
    # A Python error ends with status 1, and the real import will report it better.
    return trial.returncode not in (0, 1) and b"opened" not in trial.stdout


def _count(ranges: str) -> int:
    """Of a list such as "0-3,6"."""
    spans = (part.split("-") for part in ranges.strip().split(","))
    return sum(int(span[-1]) - int(span[0]) + 1 for span in spans)
