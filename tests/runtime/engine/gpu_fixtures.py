"""Fixtures for the tests that run engines on the fake GPU."""

import sys

import pytest
from fake_gpu import FakeCuda, FakeTensorRT

from edgecal.runtime.common.outputs import Outputs
from edgecal.runtime.engine import nvidia
from edgecal.runtime.engine.description import EngineFiles, EngineInfo
from edgecal.runtime.formats.metadata import read_spec


@pytest.fixture(name="gpu")
def gpu_fixture(monkeypatch):
    library = FakeTensorRT(FakeCuda())
    monkeypatch.setitem(sys.modules, "cuda.bindings.runtime", library.cuda)
    monkeypatch.setattr(nvidia, "load_tensorrt", lambda: library)
    return library


@pytest.fixture(name="engine")
def engine_fixture(gpu, for_tensorrt, tmp_path):
    return engine_of(for_tensorrt, tmp_path / "model.engine")


def engine_of(model, path):
    plan = model.read_bytes()
    info = EngineInfo.of(plan, "tensorrt 10.3.0", nvidia.Gpu("Orin (compute 8.7)", 8), read_spec(model))
    EngineFiles.claim(Outputs(), path).write(plan, info)
    return path
