"""Live prompts on the demo's detector, whose learnt class embeddings stand in for a text encoder's."""

import json
import shutil

import msgspec
import numpy as np
import onnx
import pytest
from msgspec.structs import replace
from servers import JPEG, ask, serving
from support import DEMO_MODEL, as_rows, assert_same, edgecal, frame
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from edgecal import sdk
from edgecal.exporters.graph.builder import Builder
from edgecal.exporters.graph.editing import Index, rebuild
from edgecal.runtime import Detector, EdgecalError
from edgecal.runtime.calibration.calibrator import Calibrator, Thresholds
from edgecal.runtime.calibration.tables import Curve, Surface, Tables, logit
from edgecal.runtime.formats import text_encoder
from edgecal.runtime.formats.metadata import read_spec
from edgecal.runtime.formats.spec import METADATA_KEY
from edgecal.runtime.frames.images import decode_image
from edgecal.runtime.prompts.files import Prompts
from edgecal.sdk.demo.scenes import CLASS_NAMES

NAMES = [name.replace(" ", "") for name in CLASS_NAMES]
OWN, OTHERS = NAMES[:2], [NAMES[4], NAMES[1], NAMES[3]]


@pytest.fixture(scope="module")
def words():
    learnt = Index(onnx.load(DEMO_MODEL)).constant("text")
    return dict(zip(NAMES, learnt / np.linalg.norm(learnt, axis=1, keepdims=True), strict=True))


@pytest.fixture(scope="module")
def export(tmp_path_factory, words):
    """Exports the demo's detector with its text as an input, for any number of prompts."""
    folder, model, graph = tmp_path_factory.mktemp("prompts"), onnx.load(DEMO_MODEL), Builder("open")
    index = Index(model)
    sizes = next(node for node in index.nodes if node.name == "Constant_319")
    split = index.consumers[sizes.output[0]][0]
    joined = graph.value(split.input[0])
    opened = {
        index.consumers["text"][0].output[0]: graph.input("prompts", ["classes", 32]),
        "/to_middle/Constant_1_output_0": graph.constant([0, 2, -1]),
        "/to_fine/Constant_1_output_0": graph.constant([0, 2, -1]),
        split.output[0]: joined.slice(0, 64, axis=1),
        split.output[1]: joined.slice(64, 9999, axis=1),
    }
    model = rebuild(model, graph, outputs=["output0"], replace={name: x.name for name, x in opened.items()})
    onnx.save(model, folder / "open.onnx")

    def exported(name, names, **options):
        np.save(folder / "text.npy", [words.get(prompt, words[NAMES[5]]) for prompt in names])
        path = folder / f"{name}.onnx"
        sdk.export(folder / "open.onnx", path, classes=names, text_embeddings=folder / "text.npy", **options)
        return path

    return exported


@pytest.fixture(scope="module")
def expected(export):
    return Detector(export("fixed", OTHERS))(frame(), 0.01)


@pytest.fixture(scope="module")
def live(export, words):
    """With a text encoder that looks each word up."""
    path, graph = export("live", OWN, max_prompts=4), Builder()
    tokens = graph.input(text_encoder.TOKENS, ["prompts", "length"], np.int64)
    rows = graph.constant(np.array(list(words.values()))).take(tokens.take(0, axis=1))
    graph.output(text_encoder.EMBEDDINGS, rows, ["prompts", 32])
    tokenizer = Tokenizer(models.WordLevel({name: i for i, name in enumerate(NAMES)}, NAMES[0]))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.Whitespace()
    info = msgspec.json.encode(text_encoder.TextEncoderInfo(weights="lookup", max_tokens=4)).decode()
    encoder, model, spec = graph.model(), onnx.load(path), read_spec(path)
    metadata = {text_encoder.METADATA_KEY: info, text_encoder.TOKENIZER_KEY: tokenizer.to_str()}
    onnx.helper.set_model_props(encoder, metadata)
    onnx.save(encoder, text_encoder.encoder_path(path))
    spec = replace(spec, prompts=replace(spec.prompts, encoder="lookup"))
    onnx.helper.set_model_props(model, {METADATA_KEY: spec.encode()})
    onnx.save(model, path)
    return path


def embedded(words, names):
    return Prompts(names, np.array([words[name] for name in names]))


def test_new_words_give_what_a_fixed_export_of_them_gives(live, expected):
    detector = Detector(live)
    before = detector(frame(), 0.01)
    detector.set_prompts(OTHERS)
    found = detector(frame(), 0.01)
    assert len(found) > 3 and list(found.class_name) == list(expected.class_name)
    assert_same(as_rows(found), as_rows(expected))
    detector.set_prompts(",".join(OWN))
    assert np.array_equal(as_rows(detector(frame(), 0.01)), as_rows(before))


def test_the_server_starts_with_prompts_and_changes_them(live):
    def found(port):
        return ask(port, "/detect?threshold=0.01", JPEG)[1]["detections"]

    def alone(names):
        return Detector(live, prompts=names)(decode_image(JPEG, ""), 0.01).to_records()

    with serving(live, "--prompts", ",".join(OTHERS)) as (port, _):
        assert found(port) == alone(OTHERS) != alone(OWN)
        assert ask(port, "/prompts", json.dumps(OWN), "PUT")[0] == 200
        for refused in (json.dumps(NAMES), json.dumps("a/file.txt"), "[1]", "[]", "not JSON"):
            assert ask(port, "/prompts", refused, "PUT")[0] == 400
        assert found(port) == alone(OWN)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("fp16", 0.02)])
def test_the_tensorrt_target_takes_them_too(export, words, expected, precision, tolerance):
    model = export("engine", OWN, max_prompts=40, target="tensorrt", precision=precision)
    found = Detector(model, prompts=embedded(words, OTHERS))(frame(), 0.3)
    assert found.confidence == pytest.approx(expected.confidence[: len(found)], abs=tolerance)
    assert len(found) == (expected.confidence > 0.3).sum() > 0


def test_the_padding_prompt_stays_and_never_shows(export, words):
    fixed = Detector(export("padded", [*OTHERS, " "]))(frame(), 0.01)
    detector = Detector(export("padded", [*OWN, " "], max_prompts=3), prompts=embedded(words, OTHERS))
    assert_same(as_rows(detector(frame(), 0.01)), as_rows(fixed))


def test_a_prompts_file_serves_a_device_without_the_encoder(live, expected, tmp_path):
    edgecal("encode", live, ",".join(OTHERS), "-o", tmp_path / "words.npz")
    detector = Detector(shutil.copy(live, tmp_path), prompts=OWN[::-1])
    with pytest.raises(EdgecalError, match=r"needs the text encoder.*live\.text\.onnx"):
        detector.set_prompts(OTHERS)
    detector.set_prompts(tmp_path / "words.npz")
    assert_same(as_rows(detector(frame(), 0.01)), as_rows(expected))
    detector.set_prompts(OTHERS[:1])
    assert detector.class_names == (OTHERS[0],)


def test_kept_prompts_keep_their_curves_and_new_ones_are_estimated(live):
    def plus(offset):
        return Surface((1.0,), (Curve((-40.0, 40.0), (-40.0 + offset, 40.0 + offset)),))

    detector = Detector(live)
    calibrator = Calibrator(
        method="test",
        class_names=tuple(OWN),
        identity=detector.spec.identity,
        tables=Tables(shared=plus(-1), classes={0: plus(2), 1: plus(0.5)}),
        thresholds={"precision": Thresholds((0.5, 0.6), "90% are right", guaranteed=True)},
    )
    for load_first in (True, False):
        detector = Detector(live, prompts=None if load_first else OTHERS)
        detector.load_calibrator(calibrator)
        detector.set_prompts(OTHERS)
        found = detector(frame(), 0.01)
        kept = found.class_name == OWN[1]
        assert 0 < kept.sum() < len(found) and (found.estimated == ~kept).all()
        assert [row["estimated"] for row in found[kept].to_records()] == [False] * kept.sum()
        moved = logit(found.confidence) - logit(found.raw_confidence)
        assert moved == pytest.approx(np.where(kept, 0.5, -1), abs=1e-3)
        assert not detector.calibrator.thresholds["precision"].guaranteed
        detector.set_prompts(OWN)
        assert detector.calibrator == calibrator


def test_refused_prompts_leave_the_old_ones_working(live, words, calibrated, tmp_path):
    detector, row = Detector(live), words[NAMES[2]][None]
    before = as_rows(detector(frame()))
    np.savez(tmp_path / "other.npz", x=row)
    for prompts, reason in (
        (NAMES[:5], "1 to 4 prompts; got 5"),
        ([], "at least one"),
        ([NAMES[2], NAMES[2].upper()], "given twice"),
        ([3], "must be text"),
        (["a b c d e"], "fewer words"),
        (tmp_path / "other.npz", "not a prompts file"),
        (Prompts(["new"], row[:, :8]), "another model's text encoder"),
        (Prompts(["new"], row, encoder="another"), "another model's text encoder"),
        (Prompts(["new"], row, template="a NAME"), "template"),
        (Prompts(OWN[:1], row), "a name of its own"),
    ):
        with pytest.raises(EdgecalError, match=reason):
            detector.set_prompts(prompts)
        assert np.array_equal(as_rows(detector(frame())), before)
    with pytest.raises(EdgecalError, match="NaN"):
        Prompts(["new"], row * np.nan)
    with pytest.raises(EdgecalError, match="--max-prompts"):
        Detector(calibrated, prompts=["cat"])
