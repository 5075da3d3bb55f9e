"""What a benchmark ran on, and on a Jetson how much power it drew."""

import os
import platform
import re
import sys
import threading
from importlib import metadata
from pathlib import Path
from statistics import fmean

from edgecal import __version__

_LIBRARIES = (
    "numpy",
    "onnxruntime",
    "onnxruntime-gpu",
    "openvino",
    "tensorrt",
    "tensorrt_rtx_cu12",
    "cuda-bindings",
)
_SECONDS_PER_READING = 0.1


def describe_machine(root: Path = Path("/")) -> dict[str, str]:
    cpu = re.search(r"model name\s*:\s*(.+)", _text(root / "proc/cpuinfo"))
    found = {
        "board": _text(root / "proc/device-tree/model"),
        "power mode": _power_mode(root),
        "cpu": f"{cpu[1] if cpu else platform.machine()}, {os.cpu_count()} cores",
        "python": platform.python_version(),
        "edgecal": __version__,
    }
    for name in _LIBRARIES:
        found[name] = next((library.version for library in metadata.distributions(name=name)), "")
    return {name: value for name, value in found.items() if value}


def peak_memory_mib() -> float | None:
    """This process's largest resident size so far."""
    if peak := re.search(r"VmHWM:\s*(\d+)", _text(Path("/proc/self/status"))):
        return int(peak[1]) / 1024
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return None


class PowerMeter:
    """Reads the board's INA3221 rails in a thread for as long as its block runs."""

    def __init__(self, root: Path = Path("/")) -> None:
        labels = root.glob("sys/bus/i2c/drivers/ina3221/*/hwmon/hwmon*/in[1-3]_label")
        self._rails = {_text(label): label for label in labels if _text(label) not in ("", "NC")}
        self._readings: dict[str, list[float]] = {name: [] for name in self._rails}
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._read, daemon=True)

    def __enter__(self) -> "PowerMeter":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()

    def watts(self) -> dict[str, float]:
        """By rail. Rails overlap on some boards, so they are not added up."""
        return {name: fmean(values) for name, values in self._readings.items() if values}

    def _read(self) -> None:
        while self._rails:
            for name, label in self._rails.items():
                millivolts, milliamps = (
                    _text(label.with_name(f"{x}{label.name[2]}_input")) for x in ("in", "curr")
                )
                if millivolts and milliamps:
                    self._readings[name].append(int(millivolts) * int(milliamps) / 1e6)
            if self._done.wait(_SECONDS_PER_READING):
                return


def _power_mode(root: Path) -> str:
    mode = re.search(r"pmode:(\d+)", _text(root / "var/lib/nvpmodel/status"))
    if mode is None:
        return ""
    name = re.search(rf"<\s*POWER_MODEL\s+ID={int(mode[1])}\s+NAME=(\S+)", _text(root / "etc/nvpmodel.conf"))
    return name[1] if name else f"mode {int(mode[1])}"


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip("\0\n ")
    except OSError:
        return ""
