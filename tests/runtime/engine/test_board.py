"""`doctor` and the board's sensors, on made-up system folders."""

import sys
from types import SimpleNamespace

import pytest
from fake_gpu import Status
from gpu_fixtures import gpu_fixture  # noqa: F401

from edgecal.runtime.diagnostics import cores, hardware
from edgecal.runtime.diagnostics.doctor import doctor, render_diagnosis

CLOCK = "sys/class/devfreq/17000000.gpu"
ORIN = {
    "proc/device-tree/model": "NVIDIA Jetson AGX Orin Developer Kit\0",
    "proc/meminfo": "MemTotal:       31270000 kB\nMemAvailable:   29000000 kB\n",
    "etc/nv_tegra_release": "# R36 (release), REVISION: 4.3, GCID: 1, BOARD: generic, EABI: aarch64\n",
    "etc/nvpmodel.conf": (
        "# < POWER_MODEL ID=9 NAME=MAXN_SUPER >\n< POWER_MODEL ID=0 NAME=MAXN >\n"
        "< POWER_MODEL ID=2 NAME=MODE_30W >\n< POWER_MODEL ID=3 NAME=MODE_50W >\n"
    ),
    "var/lib/nvpmodel/status": "pmode:0000",
    "sys/devices/system/cpu/online": "0-11\n",
    "sys/devices/system/cpu/present": "0-11\n",
    f"{CLOCK}/min_freq": "1300500000\n",
    f"{CLOCK}/max_freq": "1300500000\n",
}


def system(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.fixture
def jetpack(gpu, monkeypatch):
    """An Arm machine with JetPack's OpenCV, on which ONNX Runtime aborts if cores are offline."""
    registry = SimpleNamespace(hasBackend=lambda backend: True)
    opencv = SimpleNamespace(__version__="4.8.0", CAP_GSTREAMER=1800, videoio_registry=registry)
    monkeypatch.setitem(sys.modules, "cv2", opencv)
    monkeypatch.setattr(cores.platform, "machine", lambda: "aarch64")
    monkeypatch.setattr(cores, "_trial_aborts", lambda: True)
    return opencv


def complaints(diagnosis):
    return {x.subject: (x.status, x.remedy) for x in diagnosis.findings if x.status != "ok"}


def test_a_well_set_board_has_nothing_to_mend(jetpack, tmp_path):
    diagnosis = doctor(root=system(tmp_path, ORIN))
    found = {finding.subject: finding.found for finding in diagnosis.findings}
    assert " ".join(found) == "Board JetPack CUDA TensorRT OpenCV Cores Power mode Clocks Memory"
    assert found["CUDA"] == "12.6, on Orin (compute 8.7) with 8 multiprocessors"
    assert not complaints(diagnosis) and list(render_diagnosis(diagnosis))[-1] == "No problems found."


@pytest.mark.parametrize(
    ("name", "text", "subject", "status", "remedy"),
    [
        ("etc/nv_tegra_release", "# R35 (release), REVISION: 4.1, GCID", "JetPack", "problem", "JetPack 6.1"),
        ("etc/nv_tegra_release", "# R36 (release), REVISION: 3.0, GCID", "JetPack", "problem", "JetPack 6.1"),
        ("sys/devices/system/cpu/online", "0-3,8-11\n", "Cores", "advice", "only 8 of 12"),
        ("var/lib/nvpmodel/status", "pmode:0002 fmode:quiet", "Power mode", "advice", "nvpmodel -m 0"),
        (f"{CLOCK}/min_freq", "306000000\n", "Clocks", "advice", "jetson_clocks"),
        ("proc/meminfo", "MemTotal: 3600000 kB\nMemAvailable: 1500000 kB", "Memory", "advice", "--workspace"),
    ],
)
def test_each_fault_of_the_system_gets_its_remedy(jetpack, tmp_path, name, text, subject, status, remedy):
    diagnosis = doctor(root=system(tmp_path, ORIN | {name: text}))
    assert list(found := complaints(diagnosis)) == [subject]
    assert found[subject][0] == status and remedy in found[subject][1]
    assert diagnosis.healthy == diagnosis.data["healthy"] == (status == "advice")


def test_each_fault_of_the_libraries_gets_its_remedy(gpu, jetpack, tmp_path, monkeypatch):
    root = system(tmp_path, ORIN)
    gpu.cuda.start_status = Status.cudaErrorInsufficientDriver
    jetpack.videoio_registry.hasBackend = lambda backend: False
    found = complaints(doctor(root=root))
    assert "cuda-bindings<13" in found["CUDA"][1] and "pip uninstall -y opencv-python" in found["OpenCV"][1]
    gpu.cuda.start_status = Status.cudaErrorNoDevice
    monkeypatch.setitem(sys.modules, "cv2", None)
    found = complaints(doctor(root=root))
    assert "usermod" in found["CUDA"][1] and "--system-site-packages" in found["OpenCV"][1]


def test_a_desktop_without_a_gpu_is_healthy(gpu, tmp_path):
    gpu.cuda.driver = 0
    diagnosis = doctor(root=tmp_path)
    assert diagnosis.healthy and list(complaints(diagnosis)) == ["CUDA"]


def test_the_power_mode_clocks_and_watts_of_an_orin_and_a_thor(tmp_path):
    rail = "sys/bus/i2c/drivers/ina3221/1-0040/hwmon/hwmon1"
    sensors = {
        f"{rail}/in1_label": "VDD_GPU\n",
        f"{rail}/in1_input": "5000\n",
        f"{rail}/curr1_input": "1500\n",
    }
    sensors["sys/bus/i2c/drivers/ina238/2-0044/hwmon/hwmon5/power1_input"] = "21500000\n"
    described = hardware.describe_machine(system(tmp_path, ORIN | sensors))
    assert described.items() >= {"power mode": "MAXN", "clocks": "locked"}.items()
    with hardware.PowerMeter(tmp_path) as meter:
        pass
    assert meter.watts() == {"VDD_GPU": 7.5, "VIN": 21.5}
