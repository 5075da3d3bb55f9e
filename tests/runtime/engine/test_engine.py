"""The TensorRT backend, `verify` and `build` against the strict double, and on a GPU if there is one."""

import gc
import shutil
import sys

import numpy as np
import pytest
from fake_gpu import FakeCuda, FakeTensorRT
from support import DEMO_MODEL, as_rows, assert_same, frame, shifted

from edgecal import sdk
from edgecal.runtime import Detector, EdgecalError, build, inspect, verify
from edgecal.runtime.backends.ort import read_spec
from edgecal.runtime.diagnostics.hardware import PowerMeter, describe_machine
from edgecal.runtime.engine import building, nvidia
from edgecal.runtime.engine.description import write_engine


@pytest.fixture
def gpu(monkeypatch):
    library = FakeTensorRT(FakeCuda())
    monkeypatch.setitem(sys.modules, "cuda.bindings.runtime", library.cuda)
    monkeypatch.setattr(nvidia, "load_tensorrt", lambda: library)
    return library


def engine_of(model, path):
    write_engine(path, model.read_bytes(), "tensorrt 10.3.0", "Orin (compute 8.7)", read_spec(model))
    return path


@pytest.fixture
def engine(gpu, for_tensorrt, tmp_path):
    return engine_of(for_tensorrt, tmp_path / "model.engine")


def test_it_gives_the_models_detections_and_swaps_tables_without_a_new_graph(gpu, engine, for_tensorrt):
    with Detector(engine) as ours, Detector(for_tensorrt) as theirs:
        first = ours(frame(0))
        for seed in range(1, 5):
            assert np.array_equal(
                as_rows(ours(frame(seed), seed / 10)), as_rows(theirs(frame(seed), seed / 10))
            )
        assert np.array_equal(as_rows(first), as_rows(theirs(frame(0))))
        for detector in (ours, theirs):
            detector.load_calibrator(shifted(detector.calibrator, 1))
        assert np.array_equal(as_rows(ours(frame())), as_rows(theirs(frame())))
        assert ours.backend == inspect(engine).data["backend"] == "tensorrt"
    assert gpu.cuda.calls.count("cudaGraphInstantiate") == 1
    assert not gpu.cuda.live and gpu.freed == ["context", "engine", "runtime"]


def test_a_frame_is_one_launch_with_bytes_up_and_detections_down(gpu, engine):
    with Detector(engine, monitor=False) as detector:
        detector(frame())
        gpu.cuda.calls.clear()
        gpu.cuda.copies.clear()
        detector(frame()[::-1])
        assert gpu.cuda.calls == ["cudaGraphLaunch", "cudaStreamSynchronize"]
        assert gpu.cuda.copies == [("up", 256 * 256 * 3), ("down", 300 * 7 * 4), ("down", 4), ("down", 4)]


def test_every_failing_call_is_reported_and_nothing_leaks(gpu, engine):
    def use():
        with Detector(engine) as detector:
            detector(frame())

    use()
    calls = list(gpu.cuda.calls)
    # The first and last use of each function, which covers every place that calls it.
    for place in {calls.index(x) for x in calls} | {len(calls) - 1 - calls[::-1].index(x) for x in calls}:
        gpu.cuda.__init__()
        gpu.cuda.fail_at = place + 1
        with pytest.raises(EdgecalError, match=f"{calls[place]} failed|none was found"):
            use()
        gc.collect()
        assert len(gpu.cuda.live) == ("Free" in calls[place] or "Destroy" in calls[place]), calls[place]


def test_a_forgotten_detector_frees_its_memory(gpu, engine):
    Detector(engine)(frame())
    gc.collect()
    assert not gpu.cuda.live


def test_unsettled_frames_and_collecting_work_on_an_engine(gpu, tmp_path, scenes, run):
    sdk.export(DEMO_MODEL, tmp_path / "hasty.onnx", target="tensorrt", nms_rounds=2)
    collected = sdk.collect(engine_of(tmp_path / "hasty.onnx", tmp_path / "hasty.engine"), scenes, limit=5)
    assert collected.info.identity == run.info.identity and collected.info.notes["backend"] == "tensorrt"
    assert collected.survivors.logit == pytest.approx(run.survivors.logit[run.survivors.image < 5], abs=1e-4)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda gpu, path: setattr(gpu, "__version__", "10.7.0"), "built for tensorrt 10.3.0.*Rebuild"),
        (lambda gpu, path: setattr(gpu.cuda, "name", b"Thor"), "built for Orin.*Thor.*Rebuild"),
        (lambda gpu, path: setattr(gpu.cuda, "devices", 0), "needs an NVIDIA GPU"),
        (lambda gpu, path: path.write_bytes(b"cut"), "cut short"),
        (lambda gpu, path: path.with_suffix(".engine.json").unlink(), "needs its description"),
    ],
)
def test_an_engine_from_elsewhere_says_how_to_rebuild(gpu, engine, change, reason):
    change(gpu, engine)
    with pytest.raises(EdgecalError, match=reason):
        Detector(engine)
    assert not gpu.cuda.live


SPOILERS = {
    "nothing": lambda outputs: outputs["count"].fill(0),
    "moved boxes": lambda outputs: outputs["detections"][..., :4].__iadd__(9),
    "lower scores": lambda outputs: outputs["detections"][..., 6].__imul__(0.9),
    "not a number": lambda outputs: outputs["detections"][..., 4].fill(np.nan),
}


@pytest.mark.parametrize("fault", SPOILERS)
def test_verify_fails_a_faulty_engine(gpu, engine, for_tensorrt, fault):
    assert verify(for_tensorrt, engine).data["verdict"] == "passed"
    gpu.spoil = SPOILERS[fault]
    assert verify(for_tensorrt, engine).data["verdict"] == "failed"


def test_verify_needs_enough_boxes_and_the_right_reference(gpu, engine, for_tensorrt, tmp_path, scenes):
    sdk.export(for_tensorrt, tmp_path / "frozen.onnx", frozen=True, threshold=0.99999)
    report = verify(tmp_path / "frozen.onnx", engine_of(tmp_path / "frozen.onnx", tmp_path / "frozen.engine"))
    assert report.data["verdict"] == "failed" and "too few" in report.blocks[-1]
    shutil.copy(for_tensorrt, tmp_path / "frozen.onnx")
    with pytest.raises(EdgecalError, match="made for another model"):
        verify(tmp_path / "frozen.onnx", engine)
    assert (
        verify(tmp_path / "frozen.onnx", engine, images=scenes.parent / "images").data["verdict"] == "passed"
    )


def test_build_verifies_and_keeps_a_good_engine_from_a_bad_one(
    gpu, for_tensorrt, calibrated, tmp_path, monkeypatch
):
    monkeypatch.setattr(building, "_serialise", lambda library, model, *_: (model, []))
    assert build(for_tensorrt, tmp_path / "a.engine").data["verdict"] == "passed"
    written = (tmp_path / "a.engine").stat().st_mtime_ns
    gpu.spoil = SPOILERS["nothing"]
    assert build(for_tensorrt, tmp_path / "a.engine").data["engine"].endswith("a.failed.engine")
    assert (tmp_path / "a.engine").stat().st_mtime_ns == written
    with pytest.raises(EdgecalError, match="--target tensorrt"):
        build(calibrated, tmp_path / "b.engine")


def test_a_jetsons_power_mode_and_watts(tmp_path):
    rail = "sys/bus/i2c/drivers/ina3221/1-0040/hwmon/hwmon1"
    for name, text in {
        "proc/device-tree/model": "NVIDIA Jetson Orin Nano\0",
        "var/lib/nvpmodel/status": "pmode:0001",
        "etc/nvpmodel.conf": "< POWER_MODEL ID=0 NAME=15W >\n< POWER_MODEL ID=1 NAME=25W >",
        f"{rail}/in1_label": "VDD_IN\n",
        f"{rail}/in1_input": "5000\n",
        f"{rail}/curr1_input": "1500\n",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (
        describe_machine(tmp_path).items()
        >= {"board": "NVIDIA Jetson Orin Nano", "power mode": "25W"}.items()
    )
    with PowerMeter(tmp_path) as meter:
        pass
    assert meter.watts() == {"VDD_IN": 7.5}


@pytest.mark.skipif(nvidia.current_gpu() is None, reason="needs an NVIDIA GPU and cuda-bindings")
@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_on_a_real_gpu(tmp_path, scenes, precision):
    model, path = tmp_path / "model.onnx", tmp_path / "model.engine"
    sdk.calibrate(DEMO_MODEL, scenes, model, target="tensorrt", precision=precision)
    assert build(model, path).data["verdict"] == "passed"
    with Detector(path) as detector:
        before = detector(frame(), 0.5)
        if precision == "fp32":
            assert_same(as_rows(before), as_rows(Detector(model)(frame(), 0.5)), scores=1e-3)
        detector.load_calibrator(shifted(detector.calibrator, -20))
        assert len(before) > 0 == len(detector(frame(), 0.5))
