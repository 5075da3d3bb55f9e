import cv2
import numpy as np
import onnx
import onnxruntime
import pytest
from support import DEMO_MODEL, as_rows, assert_same, frame, source_detections

from edgecal import sdk
from edgecal.exporters.tail import cpu_candidates
from edgecal.runtime import Calibrator, Detector, EdgecalError, Run
from edgecal.runtime.calibration.tables import sigmoid
from edgecal.runtime.formats.spec import CALIBRATION_NODES
from edgecal.runtime.frames.letterbox import as_float_input, letterbox
from edgecal.sdk.methods import METHODS

TARGETS = pytest.mark.parametrize("target", ["cpu", "tensorrt"])


def exported(source, folder, name="model", **options):
    sdk.export(source, folder / f"{name}.onnx", **options)
    return Detector(folder / f"{name}.onnx")


@pytest.mark.parametrize("target", ["cpu", "tensorrt", "openvino"])
def test_the_demo_detector_keeps_its_detections(tmp_path, target):
    detector = exported(DEMO_MODEL, tmp_path, target=target)
    assert detector.spec.head == "Ultralytics, folded"
    assert detector.backend == ("openvino" if target == "openvino" else "ort-cpu")
    assert "Einsum" not in {node.op_type for node in onnx.load(tmp_path / "model.onnx").graph.node}
    for pixels in (*map(frame, range(4)), np.full((90, 700, 3), 114, np.uint8)):
        assert_same(
            as_rows(detector(pixels, 0)), source_detections(DEMO_MODEL, pixels, detector.spec.identity)
        )


@TARGETS
@pytest.mark.parametrize("name", ["world_n_coco80", "world_n_1203"])
def test_the_stand_in_keeps_its_detections(data, tmp_path, name, target):
    source = data / f"models/{name}.onnx"
    detector = exported(source, tmp_path, target=target)
    assert detector.spec.head == "Ultralytics, folded"
    for image in ("000000000872.jpg", "000000001000.jpg", "000000002473.jpg"):
        pixels = cv2.imread(str(data / "coco/images" / image))
        assert_same(as_rows(detector(pixels, 0)), source_detections(source, pixels, detector.spec.identity))


def test_node_names_do_not_matter(tmp_path, calibrator):
    model = onnx.load(DEMO_MODEL)
    renamed = {
        name: f"t{i}" for i, name in enumerate(name for node in model.graph.node for name in node.output)
    }
    for node in model.graph.node:
        node.name = ""
        node.input[:], node.output[:] = (
            [renamed.get(x, x) for x in names] for names in (node.input, node.output)
        )
    model.graph.output[0].name = renamed["output0"]
    onnx.save(model, tmp_path / "renamed.onnx")
    assert exported(tmp_path / "renamed.onnx", tmp_path, calibrator=calibrator).spec.head.endswith("folded")


def test_a_wrong_rewrite_is_caught_before_anything_is_written(tmp_path, monkeypatch):
    honest = cpu_candidates.expected_distances
    monkeypatch.setattr(cpu_candidates, "expected_distances", lambda *arguments: honest(*arguments) * 1.01)
    with pytest.raises(EdgecalError, match="failed its check"):
        sdk.export(DEMO_MODEL, tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_every_method_loads_into_a_model_exported_with_none(tmp_path, run):
    detector = exported(DEMO_MODEL, tmp_path)
    for method in METHODS:
        fitted = sdk.fit(run, tmp_path / "calibrator.json", method=method).calibrator
        detector.load_calibrator(tmp_path / "calibrator.json")
        for pixels in (frame(1)[:, :150], frame(2)[:150]):
            raw = detector.observe(pixels).survivors
            expected = sigmoid(fitted.tables.logits(raw.logit, raw.class_id, raw.size, raw.context))
            assert np.abs(np.sort(expected) - np.sort(detector(pixels, 0).confidence)).max() < 1e-5


@TARGETS
@pytest.mark.parametrize("input_format", ["uint8", "float"])
@pytest.mark.parametrize("batch", [1, 3])
def test_a_frozen_model_needs_only_the_image(tmp_path, calibrated, calibrator, target, input_format, batch):
    options = {"frame_size": (120, 160), "batch": batch, "input_format": input_format, "target": target}
    frozen = exported(DEMO_MODEL, tmp_path, calibrator=calibrator, frozen=True, threshold=0.1, **options)
    session, identity = onnxruntime.InferenceSession(tmp_path / "model.onnx"), frozen.spec.identity
    assert [tensor.name for tensor in session.get_inputs()] == ["image"]
    frames = [cv2.resize(frame(seed), (320, 240)) for seed in range(batch)]
    images = np.concatenate([letterbox(pixels, identity).image for pixels in frames])
    feeds = {"image": as_float_input(images, identity) if input_format == "float" else images}
    rows, counts = session.run(["detections", "count"], feeds)
    for pixels, own, count in zip(frames, rows, counts, strict=True):
        assert own[:count, 4] == pytest.approx(Detector(calibrated)(pixels, 0.1).confidence, abs=1e-4)
    assert_same(as_rows(frozen(frames[0], 0.5)), as_rows(Detector(calibrated)(frames[0], 0.5)), scores=1e-4)
    for call, reason in (
        (lambda: frozen(frames[0], 0.05), "frozen at threshold"),
        (lambda: frozen(frames[0][:100]), "frozen for frames"),
        (lambda: frozen.load_calibrator(calibrator), "frozen model cannot"),
    ):
        with pytest.raises(EdgecalError, match=reason):
            call()


def test_fp16_shares_the_calibrator_and_calibrates_in_fp32(tmp_path, calibrated, calibrator):
    half = exported(DEMO_MODEL, tmp_path, target="tensorrt", precision="fp16", calibrator=calibrator)
    graph = onnx.shape_inference.infer_shapes(onnx.load(tmp_path / "model.onnx")).graph
    halves = {x.name for x in graph.value_info if x.type.tensor_type.elem_type == onnx.TensorProto.FLOAT16}
    assert all(node.output[0] in halves for node in graph.node if node.op_type == "Conv")
    assert not any(
        halves & {*node.input, *node.output} for node in graph.node if node.name.startswith(CALIBRATION_NODES)
    )
    assert half(frame(), 0.5).confidence == pytest.approx(
        Detector(calibrated)(frame(), 0.5).confidence, abs=0.02
    )


@pytest.mark.parametrize("target", ["cpu", "tensorrt", "openvino"])
def test_the_int8_refit_loop(tmp_path, scenes, calibrator, run, target):
    detector = exported(
        DEMO_MODEL, tmp_path, target=target, precision="int8", images=[frame(i) for i in range(16)]
    )
    with pytest.raises(EdgecalError, match="int8 ranges"):
        detector.load_calibrator(calibrator)
    sdk.collect(tmp_path / "model.onnx", scenes, tmp_path / "run.npz")
    figures = [sdk.evaluate(x).data["figures"]["raw"]["map"]["value"] for x in (tmp_path / "run.npz", run)]
    assert figures[0] == pytest.approx(figures[1], abs=2)
    sdk.fit(tmp_path / "run.npz", tmp_path / "refit.json")
    detector.load_calibrator(tmp_path / "refit.json")
    found = detector(frame())
    assert np.abs(found.confidence - found.raw_confidence).max() > 0.02
    sdk.export(
        tmp_path / "model.onnx", tmp_path / "again.onnx", calibrator=tmp_path / "refit.json", precision="int8"
    )
    assert_same(as_rows(Detector(tmp_path / "again.onnx")(frame())), as_rows(found), scores=0)
    assert Calibrator.load(tmp_path / "refit.json").identity == Run.load(tmp_path / "run.npz").info.identity


def test_another_input_size_and_budget_are_part_of_the_identity(tmp_path, calibrator):
    detector = exported(DEMO_MODEL, tmp_path, input_size=(160, 256), candidates=200)
    pixels = cv2.resize(frame(4), (256, 160))
    assert len(detector.observe(pixels).logits) <= 200
    square = exported(DEMO_MODEL, tmp_path, "square")(pixels)
    assert np.abs(square.xyxy - detector(pixels).xyxy[0]).max(axis=1).min() < 3
    with pytest.raises(EdgecalError, match=r"input size.*budget"):
        detector.load_calibrator(calibrator)


def test_no_image_of_the_user_is_inside_the_model(tmp_path, for_tensorrt, calibrator):
    sdk.export(DEMO_MODEL, tmp_path / "model.onnx", target="tensorrt", calibrator=calibrator)
    assert (tmp_path / "model.onnx").read_bytes() == for_tensorrt.read_bytes()
    assert for_tensorrt.with_suffix(".verify.npz").exists()


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"precision": "int8"}, "--images"),
        ({"classes": "a,b"}, "scores 6 classes, but 2"),
        ({"classes": "a,b,c,d,e"}, "--add-padding"),
        ({"candidates": 5000}, "3840"),
        ({"input_size": (100, 100)}, "multiple of 32"),
        ({"frame_size": (120, 160)}, "--frozen"),
        ({"frozen": True, "threshold": "f1"}, "stores"),
    ],
)
def test_bad_options_are_named(tmp_path, options, reason):
    with pytest.raises(EdgecalError, match=reason):
        sdk.export(DEMO_MODEL, tmp_path / "model.onnx", **options)
    assert not list(tmp_path.iterdir())


def test_an_exported_model_is_never_rebuilt_or_overwritten(tmp_path, calibrated):
    with pytest.raises(EdgecalError, match="exported already"):
        sdk.export(calibrated, tmp_path / "model.onnx", precision="fp16")
    with pytest.raises(EdgecalError, match="replace an input"):
        sdk.export(calibrated, calibrated)
