import os
import signal
from pathlib import Path

import pytest
from hypothesis import settings
from support import DEMO_MODEL, missing

from edgecal import sdk
from edgecal.runtime import Run
from edgecal.sdk.demo.scenes import write_scenes

os.environ["EDGECAL_CACHE"] = "off"
# A background job starts with Ctrl-C ignored, and the commands that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("quick", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("quick")

SHARED = Path(os.environ.get("EDGECAL_SHARED", Path(__file__).resolve().parents[2] / "shared"))


@pytest.fixture(scope="session")
def data():
    if not (SHARED / "data").is_dir():
        missing(f"the test data is not in {SHARED}; set EDGECAL_SHARED")
    return SHARED / "data"


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """COCO labels for 80 of the demo's scenes."""
    return write_scenes(tmp_path_factory.mktemp("scenes") / "labels.json", range(80))


@pytest.fixture(scope="session")
def calibrated(tmp_path_factory, scenes):
    """The demo's detector, calibrated; its run, calibrator and report lie beside it."""
    path = tmp_path_factory.mktemp("calibrated") / "model.onnx"
    sdk.calibrate(DEMO_MODEL, scenes, path)
    return path


@pytest.fixture(scope="session")
def calibrator(calibrated):
    return calibrated.with_suffix(".calibrator.json")


@pytest.fixture(scope="session")
def run(calibrated):
    return Run.load(calibrated.with_suffix(".run.npz"))


@pytest.fixture(scope="session")
def for_tensorrt(tmp_path_factory, calibrator, scenes):
    path = tmp_path_factory.mktemp("tensorrt") / "model.onnx"
    sdk.export(DEMO_MODEL, path, target="tensorrt", calibrator=calibrator, images=scenes)
    return path
