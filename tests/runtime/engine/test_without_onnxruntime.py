"""The device's commands where importing ONNX Runtime kills the process, and the other ways to use it less."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import fake_gpu
import onnx
import pytest
from support import DEMO_MODEL

from edgecal import sdk
from edgecal.runtime import EdgecalError, bench
from edgecal.runtime.backends import ort
from edgecal.runtime.diagnostics import cores
from edgecal.runtime.formats.metadata import NotExported, read_metadata, read_spec


@pytest.fixture
def aborting(tmp_path, monkeypatch):
    """From here on, a new process has the fake GPU, and dies if it imports ONNX Runtime or onnx."""
    fake_gpu.install(tmp_path / "site")
    for name in ("onnxruntime", "onnx"):
        (tmp_path / f"site/{name}.py").write_text("import os, signal\nos.kill(os.getpid(), signal.SIGKILL)\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    monkeypatch.setenv("FAKE_GPU_PYTHON", sys.executable)


def test_an_engine_is_built_checked_and_used_without_it(for_tensorrt, scenes, aborting, tmp_path):
    script = Path(__file__).with_name("device_commands.py")
    done = subprocess.run(
        [sys.executable, script, for_tensorrt, scenes], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.split() == ["build", "verify", "detect", "collect", "inspect", "bench", "serve"]


def test_where_it_is_needed_the_crash_is_foreseen(calibrated, aborting, monkeypatch):
    monkeypatch.delitem(sys.modules, "onnxruntime")
    monkeypatch.setattr(cores.platform, "machine", lambda: "aarch64")
    monkeypatch.setattr(cores, "count_cores", lambda root: (8, 12))
    monkeypatch.setattr(cores, "_trial_aborts", cores._trial_aborts.__wrapped__)
    with pytest.raises(EdgecalError, match=r"only 8 of 12 CPU cores.*nvpmodel"):
        ort.open_session(calibrated)


def test_a_build_that_survives_offline_cores_is_not_refused():
    assert not cores._trial_aborts.__wrapped__()


def test_metadata_reads_as_onnx_reads_it(calibrated):
    for path in (calibrated, DEMO_MODEL):
        assert read_metadata(path) == {entry.key: entry.value for entry in onnx.load(path).metadata_props}
    with pytest.raises(NotExported):
        read_spec(DEMO_MODEL)


@pytest.mark.parametrize(
    "content", [b"", b"\0" * 99, b"\x08", b"\x08\x09", b'{"format": 1}', b"\xff" * 99, None]
)
def test_other_files_are_not_taken_for_models(calibrated, tmp_path, content):
    (tmp_path / "a.onnx").write_bytes(calibrated.read_bytes()[:-9] if content is None else content)
    with pytest.raises(EdgecalError, match="cut short or is not a valid ONNX file"):
        read_spec(tmp_path / "a.onnx")


def test_the_tensorrt_provider_keeps_an_engine_for_each_model(
    calibrated, for_tensorrt, tmp_path, monkeypatch
):
    library, settings = ort.load_onnxruntime(), []

    def session(model, options, providers, provider_options):
        settings.append(provider_options[0])
        return SimpleNamespace(get_providers=lambda: providers, disable_fallback=lambda: None)

    monkeypatch.setenv("EDGECAL_CACHE", str(tmp_path / "edgecal"))
    monkeypatch.setattr(library, "get_available_providers", lambda: ["TensorrtExecutionProvider"])
    monkeypatch.setattr(library, "InferenceSession", session)
    for model in (calibrated, for_tensorrt, calibrated):
        ort.open_session(model, "ort-tensorrt")
    assert settings[0] == settings[2] != settings[1] and settings[0]["trt_engine_cache_enable"] == "True"
    assert len(list((tmp_path / "edgecal/ort-tensorrt").iterdir())) == 2


def test_a_profiled_cost_is_above_zero_or_not_given(calibrated, tmp_path):
    timings = bench(calibrated, frames=2, warmup=0, threads=1)
    assert timings.calibration_ms > 0 and json.loads(json.dumps(timings.data))["calibration_ms"] > 0
    sdk.export(DEMO_MODEL, tmp_path / "raw.onnx", no_calibration=True)
    assert bench(tmp_path / "raw.onnx", frames=2, warmup=0, threads=1).calibration_ms is None
