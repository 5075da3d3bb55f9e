import tracemalloc

import cv2
import msgspec
import numpy as np
import pytest
from sklearn.kernel_ridge import KernelRidge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support import frame, shifted

from edgecal import sdk
from edgecal.runtime import Calibrator, Detector, EdgecalError
from edgecal.runtime.adaptation.drift import Window
from edgecal.runtime.adaptation.monitor import FRAMES_PER_SAMPLE
from edgecal.runtime.adaptation.regressor import RegressorInfo, tables_digest
from edgecal.runtime.adaptation.statistics import THUMBNAIL_LENGTH, TRAITS, run_statistics
from edgecal.runtime.calibration.calibrator import Thresholds
from edgecal.runtime.calibration.tables import logit
from edgecal.sdk.regressor.conversion import to_onnx


def watch(detector, count, change=lambda pixels: pixels, threshold=None):
    for seed in np.repeat(range(count), FRAMES_PER_SAMPLE):
        detector(change(frame(seed)), threshold)
    return detector


def darker(pixels):
    return pixels // 3


@pytest.mark.parametrize("change", [darker, lambda pixels: cv2.GaussianBlur(pixels, (0, 0), 3)])
def test_the_alarm_fires_on_a_shift_and_not_before(calibrated, change):
    assert "too few" in watch(Detector(calibrated), 20, change).drift().reason
    assert watch(Detector(calibrated), 60, change).drift().alarm


def test_frames_like_the_calibration_data_raise_no_alarm(calibrated):
    detector = Detector(calibrated)
    watch(detector, 120, lambda pixels: cv2.imdecode(cv2.imencode(".jpg", pixels)[1], cv2.IMREAD_COLOR))
    assert detector.drift().frames > 110 and not detector.drift().alarm


@pytest.mark.parametrize("threshold", [0.001, 0.9])
def test_the_device_sees_what_collect_saw_at_any_threshold(calibrated, scenes, run, threshold):
    detector = Detector(calibrated)
    for name in np.repeat(run.image_names, FRAMES_PER_SAMPLE):
        detector(scenes.parent / "images" / name, threshold, classes=["star"])
    histograms, traits = run_statistics(run)
    summary = detector._monitor.window().summary()
    assert np.array_equal(summary.histogram, histograms.sum(axis=0))
    assert summary.traits == pytest.approx(traits.mean(axis=0), abs=1e-5)


@pytest.mark.parametrize("dark_one", [0, 1])
def test_neither_of_two_alternating_cameras_is_missed(calibrated, dark_one):
    mixed, named = Detector(calibrated), Detector(calibrated)
    for seed in range(130):
        pixels = cv2.imdecode(cv2.imencode(".jpg", frame(seed))[1], cv2.IMREAD_COLOR)
        for camera in (0, 1):
            shown = darker(frame(200 + seed)) if camera == dark_one else pixels
            mixed(shown)
            named(shown, source=f"camera {camera}")
    assert mixed.drift().alarm and "edgecal review" in mixed.drift().reason
    assert named.drift().source == f"camera {dark_one}" and named.drift().alarm
    other = named.drift(f"camera {1 - dark_one}")
    assert other.distance is not None and not other.alarm


def test_memory_stays_flat_over_100000_updates():
    window, arguments = Window(), (np.linspace(-6, 2, 50), np.ones(len(TRAITS)), np.zeros(THUMBNAIL_LENGTH))
    tracemalloc.start()
    for _ in range(100_000):
        window.add(*arguments)
    grown = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert grown < 50_000 and window.summary().frames == 200


def adapting(calibrated, calibrator, folder, prediction=(1.0, -1.0), **changes):
    """A detector whose regressor always predicts `prediction`."""
    loaded = calibrator if isinstance(calibrator, Calibrator) else Calibrator.load(calibrator)
    settings = {
        "predicts": "residual",
        "tables": tables_digest(loaded.tables),
        "validated": True,
        "validation": "none",
    }
    settings |= {"model": "krr", "features": ("brightness",), "lowest": (3.0,), "highest": (6.0,)}
    info = RegressorInfo(identity=loaded.identity, **settings | changes)
    zero = make_pipeline(StandardScaler(), KernelRidge(kernel="rbf", gamma=1.0)).fit(
        [[0.0], [1.0]], [0.0, 0.0]
    )
    (folder / "regressor.onnx").write_bytes(to_onnx([zero, zero], np.array(prediction), info))
    sdk.export(calibrated, folder / "model.onnx", calibrator=loaded, regressor=folder / "regressor.onnx")
    return Detector(folder / "model.onnx", adapt=True)


def test_a_residual_acts_after_drift_voids_guarantees_and_stops_with_a_swap(calibrated, calibrator, tmp_path):
    promise = {"precision": Thresholds((0.5,) * 6, "", guaranteed=True)}
    loaded = msgspec.structs.replace(Calibrator.load(calibrator), thresholds=promise)
    detector = adapting(calibrated, loaded, tmp_path)
    before = Detector(tmp_path / "model.onnx")(frame(), 0).confidence[:5]
    assert watch(detector, 120, darker).adaptation.active and "guarantee" in detector.adaptation.reason
    assert logit(detector(frame(), 0).confidence[:5]) == pytest.approx(logit(before) - 1, abs=1e-3)
    detector.load_calibrator(shifted(loaded, 0))
    found = detector(frame())
    assert "another calibrator" in detector.adaptation.reason
    assert found.confidence == pytest.approx(found.raw_confidence, abs=1e-5)


def test_a_temperature_drives_only_a_temperature_calibrator(calibrated, calibrator, run, tmp_path):
    with pytest.raises(EdgecalError, match="this calibrator has tables"):
        adapting(calibrated, calibrator, tmp_path, predicts="temperature", tables=None)
    plain = sdk.fit(run, method="temperature").calibrator
    detector = watch(
        adapting(calibrated, plain, tmp_path, (1.7, 1.0), predicts="temperature", tables=None), 120, darker
    )
    found = detector(frame())
    assert logit(found.confidence) == pytest.approx(logit(found.raw_confidence) / 1.7, abs=1e-3)


@pytest.mark.parametrize(
    ("changes", "change", "reason"),
    [
        ({"validated": False}, darker, "validation did not beat"),
        ({"lowest": (5.0,)}, darker, "outside the training range"),
        ({"prediction": (1.0, 0.05)}, darker, "too small"),
        (
            {},
            lambda pixels: (
                darker(frame()) + np.random.default_rng(pixels[0]).integers(0, 9, frame().shape, np.uint8)
            ),
            "too few distinct frames: 0",
        ),
    ],
)
def test_it_abstains_and_says_why(calibrated, calibrator, tmp_path, changes, change, reason):
    detector = watch(adapting(calibrated, calibrator, tmp_path, **changes), 120, change)
    assert not detector.adaptation.active and reason in detector.adaptation.reason
    assert np.array_equal(detector(frame()).confidence, Detector(calibrated)(frame()).confidence)
