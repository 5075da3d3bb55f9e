import io
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import cv2
import msgspec
import numpy as np
import pytest
from PIL import Image
from support import DEMO_MODEL, as_rows, assert_same, frame, iou, shifted

from edgecal import sdk
from edgecal.runtime import Calibrator, Detector, EdgecalError, bench, inspect
from edgecal.runtime.calibration.tables import logit
from edgecal.runtime.frames.images import ImageTooLarge, decode_image


@pytest.fixture
def detector(calibrated):
    with Detector(calibrated) as opened:
        yield opened


def test_boxes_come_back_in_the_frames_own_pixels(detector):
    for width, height in ((1600, 900), (300, 500), (777, 777)):
        pixels, side = np.full((height, width, 3), 40, np.uint8), max(width, height) // 8
        box = [width // 2, height // 4, width // 2 + side, height // 4 + side]
        cv2.rectangle(pixels, box[:2], box[2:], (0, 220, 250), -1)
        found = detector(pixels)
        assert found.class_name[0] == "square" and iou(found.xyxy[0], box) > 0.85


def test_results_outlive_the_next_call_and_threads_do_not_mix_them(detector):
    jobs = [(frame(seed), 0.1 + seed / 20) for seed in range(12)]
    alone = [as_rows(detector(*job)) for job in jobs]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda job: detector(*job), jobs))
    assert all(np.array_equal(rows, as_rows(found)) for rows, found in zip(alone, together, strict=True))


def test_the_threshold_acts_on_the_calibrated_score(detector):
    everything = detector(frame(), 0)
    assert_same(as_rows(detector(frame())), as_rows(everything[everything.confidence >= 0.25]))
    stored = np.array(detector.calibrator.thresholds["f1"].values)[everything.class_id]
    assert_same(as_rows(detector(frame(), "f1")), as_rows(everything[everything.confidence >= stored]))
    detector.load_calibrator(shifted(detector.calibrator, 4))
    assert detector(frame()).raw_confidence.min() < 0.05


def test_class_filter_and_one_label(detector):
    everything = detector(frame(), 0)
    assert_same(
        as_rows(detector(frame(), 0, classes=["STAR"])), as_rows(everything[everything.class_name == "star"])
    )
    single = detector(frame(), 0, one_label=True)
    assert 0 < len(single) < len(everything) and single.confidence[0] == everything.confidence[0]
    assert all(iou(a, b) <= 0.7001 for i, a in enumerate(single.xyxy) for b in single.xyxy[:i])
    assert len(detector(frame(), 1, one_label=True)) == 0


def test_every_kind_of_frame_gives_the_same(detector, tmp_path):
    pixels = frame()
    upright, exif = Image.fromarray(pixels[..., ::-1]), Image.Exif()
    exif[0x0112] = 6
    upright.rotate(90, expand=True).save(tmp_path / "turned.png", exif=exif)
    (tmp_path / "größe 深.png").write_bytes(cv2.imencode(".png", pixels.astype(np.uint16) * 257)[1])
    upright.convert("RGBA").save(tmp_path / "alpha.png")
    with Image.open(tmp_path / "turned.png") as turned:
        for kind in (upright, turned, *tmp_path.iterdir(), np.asfortranarray(pixels)):
            assert_same(as_rows(detector(kind)), as_rows(detector(pixels)))
    grey = cv2.cvtColor(pixels, cv2.COLOR_BGR2GRAY)
    assert_same(as_rows(detector(grey)), as_rows(detector(np.dstack([grey] * 3))))
    assert len(detector(pixels[:1, :1], 0.9)) == 0


def test_a_large_jpeg_is_decoded_smaller_but_keeps_its_coordinates(detector, tmp_path):
    large = cv2.resize(frame(), None, fx=10, fy=10, interpolation=cv2.INTER_CUBIC)
    cv2.imwrite(str(tmp_path / "large.jpg"), large)
    assert decode_image((tmp_path / "large.jpg").read_bytes(), "", 384).pixels.shape[1] < large.shape[1] / 3
    best = detector(large).xyxy[0]
    assert max(iou(best, box) for box in detector(tmp_path / "large.jpg").xyxy) > 0.9


def test_bad_frames_and_arguments_are_named(detector, tmp_path):
    (tmp_path / "half.jpg").write_bytes(cv2.imencode(".jpg", frame())[1][:3000])
    (tmp_path / "text.jpg").write_text("hello")
    for arguments, options, reason in (
        ([tmp_path / "absent.jpg"], {}, "absent.jpg"),
        ([tmp_path / "half.jpg"], {}, "cut short"),
        ([tmp_path / "text.jpg"], {}, "corrupt"),
        ([frame() / 255], {}, "float64"),
        ([None], {}, "NoneType"),
        ([frame(), 25], {}, "between 0 and 1"),
        ([frame(), "best"], {}, "f1, lrp"),
        ([frame()], {"classes": ["sqare"]}, "Did you mean 'square'"),
    ):
        with pytest.raises(EdgecalError, match=reason):
            detector(*arguments, **options)
    detector.close()
    with pytest.raises(EdgecalError, match="closed"):
        detector(frame())


def test_an_oversized_image_is_refused_from_its_header():
    Image.new("1", (20_000, 20_000)).save(file := io.BytesIO(), "PNG")
    with pytest.raises(ImageTooLarge):
        decode_image(file.getvalue(), "huge.png")


def test_a_refused_calibrator_leaves_the_old_one_working(detector, calibrator, tmp_path):
    before, document = as_rows(detector(frame())), json.loads(calibrator.read_text())
    other = document | {"identity": document["identity"] | {"vocabulary": ["cat"] * 6}}
    for content, reason in (
        (calibrator.read_text()[:500], "not valid"),
        (json.dumps(other), "class 0 should be 'disc', not 'cat'"),
        (json.dumps(document | {"identity": None, "class_names": list("abcdef")}), "another vocabulary"),
        (json.dumps(document | {"version": 99}), "Upgrade"),
        (json.dumps(document | {"tables": {"temperature": 0}}), "temperature"),
        (json.dumps(document | {"tables": {"context": {"mood": {"x": [0], "y": [1]}}}}), "mood"),
    ):
        (tmp_path / "bad.json").write_text(content)
        with pytest.raises(EdgecalError, match=reason):
            detector.load_calibrator(tmp_path / "bad.json")
        assert np.array_equal(as_rows(detector(frame())), before)
    detector.load_calibrator(shifted(detector.calibrator, -1))
    found = detector(frame())
    assert logit(found.confidence) == pytest.approx(logit(found.raw_confidence) - 1, abs=1e-3)


def test_an_unverified_calibrator_is_matched_by_name(detector, calibrator):
    loaded, before = Calibrator.load(calibrator), as_rows(detector(frame()))
    shuffled = loaded.for_classes(tuple(name.upper() for name in reversed(loaded.class_names)))
    detector.load_calibrator(msgspec.structs.replace(shuffled, identity=None))
    assert np.array_equal(as_rows(detector(frame())), before)


def test_unsettled_nms_still_gives_the_right_answer(tmp_path, detector, calibrator):
    sdk.export(DEMO_MODEL, tmp_path / "hasty.onnx", target="tensorrt", nms_rounds=1, calibrator=calibrator)
    with Detector(tmp_path / "hasty.onnx") as hasty:
        for seed in range(4):
            assert_same(as_rows(hasty(frame(seed), 0)), as_rows(detector(frame(seed), 0)), scores=1e-4)


def test_a_missing_backend_or_a_foreign_file_is_an_error(calibrated, tmp_path):
    (tmp_path / "cut.onnx").write_bytes(calibrated.read_bytes()[:100_000])
    for model, backend, reason in (
        (calibrated, "ort-tensorrt", "TensorrtExecutionProvider"),
        (calibrated, "tensorrt", "edgecal build"),
        (calibrated, "openvino", "--target openvino"),
        (DEMO_MODEL, None, "not exported by edgecal"),
        (tmp_path / "cut.onnx", None, "cut short"),
    ):
        with pytest.raises(EdgecalError, match=reason):
            Detector(model, backend=backend)


def test_the_runtime_imports_no_desktop_library(calibrated, scenes, tmp_path):
    program = f"""
import sys
from edgecal import runtime, sdk
sdk.detect({str(calibrated)!r}, {str(scenes)!r}, coco="r.json", limit=2)
sdk.collect({str(calibrated)!r}, {str(scenes)!r}, "r.npz", limit=2)
runtime.inspect("r.npz"), runtime.bench, runtime.build, runtime.verify, runtime.Ensemble
print(sorted({{"torch", "onnx", "scipy", "sklearn", "matplotlib"}} & sys.modules.keys()))
"""
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True) == "[]\n"


def test_inspect_and_bench(calibrated, calibrator, tmp_path):
    kinds = [
        inspect(path).data["kind"] for path in (calibrated, calibrator, calibrated.with_suffix(".run.npz"))
    ]
    assert kinds == ["model", "calibrator", "run"]
    sdk.export(DEMO_MODEL, tmp_path / "plain.onnx", no_calibration=True)
    plain = Detector(tmp_path / "plain.onnx")(frame())
    assert np.array_equal(plain.confidence, plain.raw_confidence)
    for baseline in (None, tmp_path / "plain.onnx"):
        data = json.loads(json.dumps(bench(calibrated, frames=5, warmup=1, baseline=baseline).data))
        assert data["backend"] == "ort-cpu" and data["calibration_ms"] is not None
        assert (
            list(data["latency_ms"]["end to end"]) == ["p50", "p90", "p99"]
            and "onnxruntime" in data["machine"]
        )


def test_to_supervision(detector):
    found = detector(frame())
    converted = found.to_supervision()
    assert np.array_equal(converted.xyxy, found.xyxy) and list(converted["class_name"]) == list(
        found.class_name
    )
