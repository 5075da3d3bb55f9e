"""What this machine is, and on a Jetson how it is set and how much power it draws."""

import math
import os
import platform
import re
import sys
import threading
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from statistics import fmean

from edgecal import __version__

ROOT = Path("/")
_LIBRARIES = (
    "numpy",
    "onnxruntime",
    "onnxruntime-gpu",
    "openvino",
    "tensorrt",
    "tensorrt_rtx_cu12",
    "tensorrt_rtx_cu13",
    "cuda-bindings",
)
_SECONDS_PER_READING = 0.1
# The GPU's clock on Orin, by its two names, and on Thor.
_GPU_CLOCKS = ("*.gpu", "*.ga10b", "gpu-gpc-*")
LOCK_CLOCKS = "For steady timings, run: sudo jetson_clocks"


@dataclass(frozen=True)
class PowerMode:
    number: int
    name: str

    @property
    def speed(self) -> tuple[bool, bool, int]:
        """For ordering names such as 15W, MODE_30W, MAXN and MAXN_SUPER."""
        watts = re.search(r"(\d+)W", self.name)
        return "MAXN" in self.name, "SUPER" in self.name, int(watts[1]) if watts else 0


def describe_machine(root: Path = ROOT) -> dict[str, str]:
    cpu = re.search(r"model name\s*:\s*(.+)", _text(root / "proc/cpuinfo"))
    mode, locked = power_mode(root), clocks_locked(root)
    found = {
        "board": board_name(root),
        "power mode": mode.name if mode else "",
        "clocks": {None: "", True: "locked", False: "not locked"}[locked],
        "cpu": f"{cpu[1] if cpu else platform.machine()}, {os.cpu_count()} cores",
        "python": platform.python_version(),
        "edgecal": __version__,
    }
    found |= {name: installed_version(name) or "" for name in _LIBRARIES}
    return {name: value for name, value in found.items() if value}


def installed_version(package: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=package)), None)


def board_name(root: Path = ROOT) -> str:
    """Empty on a machine without a device tree, such as a PC."""
    return _text(root / "proc/device-tree/model")


def jetson_linux(root: Path = ROOT) -> tuple[int, ...] | None:
    """The version of Jetson Linux, such as (36, 4, 3)."""
    found = re.search(r"R(\d+) .*?REVISION: (\d+(?:\.\d+)*)", _text(root / "etc/nv_tegra_release"))
    return tuple(map(int, [found[1], *found[2].split(".")])) if found else None


def power_modes(root: Path = ROOT) -> list[PowerMode]:
    pattern = r"^\s*<\s*POWER_MODEL\s+ID=(\d+)\s+NAME=([^\s>]+)"
    found = re.findall(pattern, _text(root / "etc/nvpmodel.conf"), re.MULTILINE)
    return [PowerMode(int(number), name) for number, name in found]


def power_mode(root: Path = ROOT) -> PowerMode | None:
    found = re.search(r"pmode:(\d+)", _text(root / "var/lib/nvpmodel/status"))
    if found is None:
        return None
    number = int(found[1])
    return next((x for x in power_modes(root) if x.number == number), PowerMode(number, f"mode {number}"))


def clocks_locked(root: Path = ROOT) -> bool | None:
    """Whether a Jetson's GPU is held at its top speed, as jetson_clocks leaves it; None on other machines."""
    clocks = [clock for name in _GPU_CLOCKS for clock in (root / "sys/class/devfreq").glob(name)]
    limits = [(_text(clock / "min_freq"), _text(clock / "max_freq")) for clock in clocks]
    known = [lowest == highest for lowest, highest in limits if lowest and highest]
    return all(known) if known else None


def memory_mib(root: Path = ROOT) -> dict[str, int]:
    """The kernel's figures by their names, such as MemTotal; none on other systems than Linux."""
    found = re.findall(r"(\w+):\s*(\d+) kB", _text(root / "proc/meminfo"))
    return {name: int(kib) // 1024 for name, kib in found}


def peak_memory_mib() -> float | None:
    """This process's largest resident size so far."""
    if peak := re.search(r"VmHWM:\s*(\d+)", _text(Path("/proc/self/status"))):
        return int(peak[1]) / 1024
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return None


class PowerMeter:
    """Reads the board's power sensors in a thread for as long as its block runs."""

    def __init__(self, root: Path = ROOT) -> None:
        # By rail, the files whose product is in microwatts.
        self._rails: dict[str, list[Path]] = {}
        drivers = root / "sys/bus/i2c/drivers"
        for label in drivers.glob("ina3221/*/hwmon/hwmon*/in[1-3]_label"):
            channel = label.name.removeprefix("in").removesuffix("_label")
            if _text(label) not in ("", "NC"):
                self._rails[_text(label)] = [label.with_name(f"{x}{channel}_input") for x in ("in", "curr")]
        # Thor measures its whole input on a sensor of another kind.
        for total in drivers.glob("ina238/*/hwmon/hwmon*/power1_input"):
            self._rails["VIN"] = [total]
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
            for name, files in self._rails.items():
                if all(factors := [_text(file) for file in files]):
                    self._readings[name].append(math.prod(map(int, factors)) / 1e6)
            if self._done.wait(_SECONDS_PER_READING):
                return


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip("\0\n ")
    except OSError:
        return ""
