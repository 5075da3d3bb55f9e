"""`build` and `verify` against the strict double, and on a GPU if there is one."""

import json
import shutil

import numpy as np
import pytest
from fake_gpu import Status
from gpu_fixtures import engine_fixture, engine_of, gpu_fixture  # noqa: F401
from support import DEMO_MODEL, as_rows, assert_same, frame, shifted

from edgecal import sdk
from edgecal.runtime import Detector, EdgecalError, build, verify
from edgecal.runtime.engine import nvidia
from edgecal.runtime.engine.reference import reference_path
from edgecal.runtime.engine.verification import render_verification

SPOILERS = {
    "nothing": lambda outputs: outputs["count"].fill(0),
    "moved boxes": lambda outputs: outputs["detections"][..., :4].__iadd__(9),
    "lower scores": lambda outputs: outputs["detections"][..., 6].__imul__(0.9),
    "not a number": lambda outputs: outputs["detections"][..., 4].fill(np.nan),
}


@pytest.mark.parametrize("fault", SPOILERS)
def test_verify_fails_a_faulty_engine(gpu, engine, for_tensorrt, fault):
    assert verify(for_tensorrt, engine).verdict == "passed"
    gpu.spoil = SPOILERS[fault]
    result = verify(for_tensorrt, engine)
    assert result.verdict == json.loads(json.dumps(result.data, allow_nan=False))["verdict"] == "failed"


def test_verify_needs_enough_boxes_and_the_right_reference(gpu, engine, for_tensorrt, tmp_path, scenes):
    sdk.export(for_tensorrt, tmp_path / "frozen.onnx", frozen=True, threshold=0.99999)
    report = verify(tmp_path / "frozen.onnx", engine_of(tmp_path / "frozen.onnx", tmp_path / "frozen.engine"))
    assert report.verdict == "failed" and "too few" in list(render_verification(report))[-1]
    shutil.copy(for_tensorrt, tmp_path / "frozen.onnx")
    with pytest.raises(EdgecalError, match="made for another model"):
        verify(tmp_path / "frozen.onnx", engine)
    assert verify(tmp_path / "frozen.onnx", engine, images=scenes.parent / "images").verdict == "passed"


def test_a_damaged_reference_file_is_named(gpu, engine, for_tensorrt, tmp_path):
    model = shutil.copy(for_tensorrt, tmp_path / "copy.onnx")
    arrays = dict(np.load(reference_path(for_tensorrt)))
    del arrays["rows.3"]
    np.savez(reference_path(model), **arrays)
    with pytest.raises(EdgecalError, match="damaged"):
        verify(model, engine)


def test_build_verifies_and_keeps_a_good_engine_from_a_bad_one(gpu, for_tensorrt, calibrated, tmp_path):
    engine = tmp_path / "new/a.engine"
    built = build(for_tensorrt, engine)
    assert built.verdict == built.data["verdict"] == "passed" and "temperature" in built.inputs
    written = engine.stat().st_mtime_ns
    gpu.spoil = SPOILERS["nothing"]
    assert build(for_tensorrt, engine).engine.name == "a.failed.engine"
    assert engine.stat().st_mtime_ns == written and gpu.cached_builds == 1 and not gpu.cuda.live
    with pytest.raises(EdgecalError, match="--target tensorrt"):
        build(calibrated, tmp_path / "b.engine")


def test_an_engine_that_cannot_be_captured_is_kept_and_says_why(gpu, for_tensorrt, tmp_path):
    gpu.can_capture = False
    built = build(for_tensorrt, tmp_path / "a.engine")
    assert built.verdict == "passed" and "Layer 7" in built.data["capture_failure"]
    assert built.engine == tmp_path / "a.engine" and built.engine.is_file()


def test_an_error_in_the_check_does_not_lose_the_build(gpu, for_tensorrt, tmp_path):
    gpu.cuda.fail_at = 20
    with pytest.raises(EdgecalError, match=r"kept as .*a.failed.engine.*cudaErrorUnknown"):
        build(for_tensorrt, tmp_path / "a.engine")
    assert verify(for_tensorrt, tmp_path / "a.failed.engine").verdict == "passed"


def test_only_a_missing_gpu_leaves_an_engine_unverified(gpu, for_tensorrt, tmp_path):
    gpu.cuda.start_status = Status.cudaErrorInsufficientDriver
    with pytest.raises(EdgecalError, match="cudaErrorInsufficientDriver"):
        build(for_tensorrt, tmp_path / "a.engine")
    gpu.cuda.driver = 0
    assert build(for_tensorrt, tmp_path / "a.engine").verdict == "unverified"


@pytest.mark.parametrize("name", ["a.engine", "a.engine.json", "a.failed.engine", "a.timing-cache"])
def test_build_replaces_no_file_of_the_users(gpu, for_tensorrt, tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(EdgecalError, match="--overwrite"):
        build(for_tensorrt, tmp_path / "a.engine")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
    assert build(for_tensorrt, tmp_path / "a.engine", overwrite=True).verdict == "passed"


def test_a_timing_cache_is_reused_under_any_name_but_an_inputs(gpu, for_tensorrt, tmp_path):
    for _ in range(2):
        build(for_tensorrt, tmp_path / "a.engine", timing_cache=tmp_path / "all.bin")
    assert gpu.cached_builds == 1
    for taken, reason in ((reference_path(for_tensorrt), "an input"), (tmp_path / "a.engine", "two outputs")):
        with pytest.raises(EdgecalError, match=reason):
            build(for_tensorrt, tmp_path / "a.engine", timing_cache=taken, overwrite=True)


@pytest.mark.skipif(nvidia.current_gpu() is None, reason="needs an NVIDIA GPU and cuda-bindings")
@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_on_a_real_gpu(tmp_path, scenes, precision):
    model, path = tmp_path / "model.onnx", tmp_path / "model.engine"
    sdk.calibrate(DEMO_MODEL, scenes, model, target="tensorrt", precision=precision)
    assert build(model, path).verdict == "passed"
    with Detector(path) as detector:
        before = detector(frame(), 0.5)
        if precision == "fp32":
            assert_same(as_rows(before), as_rows(Detector(model)(frame(), 0.5)), scores=1e-3)
        detector.load_calibrator(shifted(detector.calibrator, -20))
        assert len(before) > 0 == len(detector(frame(), 0.5))
