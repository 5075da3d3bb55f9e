import itertools
import json
import shutil
import zipfile
from dataclasses import replace
from types import SimpleNamespace

import cv2
import msgspec
import numpy as np
import pytest
from pycocotools.coco import COCO
from simulated import from_labels
from support import DEMO_MODEL, edgecal, frame, iou

from edgecal import sdk
from edgecal.runtime import Calibrator, Detector, EdgecalError
from edgecal.runtime.calibration.tables import Tables
from edgecal.runtime.frames.sources import Source, SourceFrame
from edgecal.sdk.demo.scenes import write_scenes
from edgecal.sdk.reviewing import footage
from edgecal.sdk.runs.joining import select_images
from edgecal.sdk.scoring.matching import Correctness, Matcher
from edgecal.sdk.scoring.validation import calibrated_scores


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Other scenes than those of `scenes`, on which the results are judged."""
    return write_scenes(tmp_path_factory.mktemp("site") / "labels.json", range(1000, 1080))


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    path = tmp_path_factory.mktemp("plain") / "plain.onnx"
    sdk.export(DEMO_MODEL, path)
    return path


@pytest.fixture(scope="module")
def answers(tmp_path_factory, site, plain):
    path = tmp_path_factory.mktemp("answers") / "answers.json"
    sdk.review(plain, site.parent / "images", path, questions=150, answer=from_labels(site))
    return path


@pytest.fixture(scope="module")
def answered(plain, answers):
    return sdk.collect(plain, answers)


def brier(tables, run):
    scores = calibrated_scores(tables, run.survivors)
    outcome, counted = Matcher(run).outcomes(scores, Correctness.parse(0.5))
    return np.mean((scores - outcome)[counted] ** 2)


def write_video(path, pictures):
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter_fourcc(*"MJPG"), 10, (320, 240))
    for picture in pictures:
        writer.write(cv2.resize(picture, (320, 240)))
    writer.release()
    return path


def test_answers_calibrate_a_model_wherever_they_are_moved(answers, run, tmp_path):
    moved = shutil.copytree(answers.parent, tmp_path / "moved") / answers.name
    data = sdk.calibrate(DEMO_MODEL, moved, tmp_path / "model.onnx").data
    with Detector(tmp_path / "model.onnx") as detector:
        fitted = detector.calibrator
    assert brier(fitted.tables, run) < 0.95 * brier(Tables(), run)
    assert set(fitted.basis) == {"answers"} and not fitted.thresholds
    assert data["answers"]["yes"] + data["answers"]["no"] == 150
    assert not any(word in json.dumps(data["figures"]) for word in ("recall", "ap50", "map"))
    assert "Stated against right" in (tmp_path / "model.report.html").read_text()

    # The model has now seen these answers, and must not count them a second time.
    sdk.calibrate(tmp_path / "model.onnx", moved, tmp_path / "again.onnx")
    assert Calibrator.load(tmp_path / "again.calibrator.json").tables == fitted.tables


def test_a_question_gives_the_box_and_exactly_its_rivals(site, plain, tmp_path):
    asked = []
    sdk.review(plain, site, tmp_path / "a.json", 60, asked.append, frames=12)
    assert len({(question.image, question.xyxy, question.class_name) for question in asked}) == 60
    assert any(question.rivals for question in asked)
    with Detector(plain) as detector:
        for question in asked:
            found = detector(site.parent / "images" / question.image, 0, classes=[question.class_name])
            own = np.abs(found.xyxy - question.xyxy).max(axis=1).argmin()
            expected = [box for box in found.xyxy[:own] if iou(box, found.xyxy[own]) > 0]
            assert np.allclose(question.xyxy, found.xyxy[own], atol=0.01)
            assert np.allclose(np.reshape(question.rivals, (-1, 4)), np.reshape(expected, (-1, 4)), atol=0.01)


def test_every_answer_outlasts_a_crash_and_the_same_call_resumes(site, plain, tmp_path):
    path, asked = tmp_path / "a.json", []

    def answer(question):
        assert len(json.loads(path.read_text())["answers"]) == len(asked) if asked else True
        if len(asked) == 7 and not resumed:
            raise KeyboardInterrupt
        asked.append(question)
        return len(asked) % 2 == 0

    resumed = False
    with pytest.raises(KeyboardInterrupt):
        sdk.review(plain, site, path, 20, answer, frames=8)
    resumed = True
    result = sdk.review(plain, site, path, 20, answer, frames=8)
    assert (result.yes, result.no, result.frames, len(set(asked))) == (10, 10, 8, 20)


def test_answers_serve_another_input_size_but_promise_nothing_for_it(answers, run):
    resized = sdk.collect(DEMO_MODEL, answers, input_size=(320, 320))
    fitted = sdk.fit(resized)
    assert 0 < fitted.report.answers.unmatched < 60
    assert brier(fitted.calibrator.tables, run) < brier(Tables(), run)
    with pytest.raises(EdgecalError, match="another model's boxes"):
        sdk.fit(resized, want_precision=0.7)


def test_a_precision_is_promised_only_where_the_answers_support_it(answered, run):
    calibrator = sdk.fit(answered, want_precision=0.75).calibrator
    stored, scores = calibrator.thresholds["precision"], calibrated_scores(calibrator.tables, run.survivors)
    outcome, _ = Matcher(run).outcomes(scores, Correctness.parse(0.5))
    assert stored.guaranteed and 0.75 <= outcome[scores >= stored.values[0]].mean() < 0.97
    with pytest.raises(EdgecalError, match=r"cannot support a precision of 0\.99"):
        sdk.fit(answered, want_precision=0.99)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"want_recall": 0.5}, "missed objects"), ({"correct": 0.75}, "IoU 0.5"), ({"method": "platt"}, "own")],
)
def test_what_answers_cannot_show_is_refused(answered, options, message):
    with pytest.raises(EdgecalError, match=message):
        sdk.fit(answered, **options)


def test_evaluate_knows_the_answers_that_a_calibrator_saw(answered, calibrator):
    assert "flatter" in " ".join(sdk.evaluate(answered, calibrator=sdk.fit(answered).calibrator).notes)
    report = sdk.evaluate(answered, calibrator=calibrator)
    band = report.figures["calibrated"].working
    assert "flatter" not in " ".join(report.notes) and abs(band.stated - band.right.value) < band.right.margin


def test_reviewing_one_class_leaves_the_others_as_they_were(calibrated, site, run, tmp_path):
    asked = []
    sdk.review(
        calibrated,
        site,
        tmp_path / "a.json",
        20,
        lambda x: bool(asked.append(x)),
        classes=["Star"],
        frames=20,
    )
    fitted = sdk.fit(sdk.collect(calibrated, tmp_path / "a.json")).calibrator
    before = Calibrator.load(calibrated.with_suffix(".calibrator.json"))
    change = calibrated_scores(fitted.tables, run.survivors) - calibrated_scores(before.tables, run.survivors)
    stars = run.survivors.class_id == run.info.class_names.index("star")
    assert {question.class_name for question in asked} == {"star"}
    assert not change[~stars].any() and change[stars].min() < -0.3


def test_a_calibrator_that_the_answers_contradict_gives_way(answered, calibrator):
    fitted = sdk.fit(
        answered, prior=msgspec.structs.replace(Calibrator.load(calibrator), tables=Tables(20.0))
    )
    assert "explained the answers worse" in fitted.report.notes[0]
    assert fitted.calibrator.tables == sdk.fit(answered).calibrator.tables


def test_answers_add_a_class_that_boxed_labels_lack(answered, run):
    star, labels = run.info.class_names.index("star"), run.labels
    others = labels.class_id != star
    columns = {name: getattr(labels, name)[others] for name in ("image", "class_id", "xyxy", "crowd")}
    boxed = replace(run, labels=replace(labels, **columns, labelled=np.arange(len(labels.labelled)) != star))
    boxed = select_images(boxed, np.arange(80) < 40)
    merged = sdk.fit([boxed, answered], method="platt").calibrator
    assert merged.basis[star] == "answers" and merged.basis.count("labels") == 5
    assert brier(merged.tables, run) < brier(Tables(), run)


def test_a_video_gives_each_scene_once_from_all_of_its_length(plain, tmp_path):
    video = write_video(tmp_path / "site.avi", [frame(scene) for scene in range(6) for _ in range(10)])
    asked = []
    result = sdk.review(plain, video, tmp_path / "a.json", 30, asked.append)
    assert result.frames == 6 and "repeats of others: 54" in result.notes[0]
    assert {int(question.image.removeprefix("site.avi#")) // 10 for question in asked} == set(range(6))


def test_a_live_source_is_sampled_by_the_clock_and_let_go(plain, tmp_path, monkeypatch):
    class Camera(Source):
        live = True

        def __iter__(self):
            for index in itertools.count():
                clock.now = index / 8
                yield SourceFrame(index, f"door#{index}", frame(index))

    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(footage, "time", clock)
    sdk.review(plain, Camera("door", None), tmp_path / "a.json", 5, bool, frames=3)
    stored = json.loads((tmp_path / "a.json").read_text())["frames"]
    assert [item["name"] for item in stored] == ["door#0", "door#4", "door#8"]


def test_an_object_that_stands_still_is_asked_about_once(plain, tmp_path):
    pictures = [frame(1) for _ in range(8)]
    for number, picture in enumerate(pictures):
        cv2.circle(picture, (20 + 25 * number, 14), 9, (20, 20, 240), -1)
    asked = []
    assert sdk.review(plain, pictures, tmp_path / "a.json", 15, asked.append).frames > 4
    for number, one in enumerate(asked):
        others = [x for x in asked[:number] if x.class_name == one.class_name and x.image != one.image]
        assert all(iou(one.xyxy, other.xyxy) < 0.75 for other in others)


def test_nothing_of_the_users_is_lost(answers, plain, site, tmp_path):
    before = answers.read_bytes(), site.read_bytes()
    with pytest.raises(EdgecalError, match="holds 150 answers on images"):
        sdk.review(plain, write_video(tmp_path / "other.avi", [frame()]), answers, answer=bool)
    with pytest.raises(EdgecalError, match="not an earlier answers file"):
        sdk.review(plain, site.parent / "images", site, answer=bool)
    assert (answers.read_bytes(), site.read_bytes()) == before

    def second_review(_):
        sdk.review(plain, site, tmp_path / "a.json", answer=bool)

    with pytest.raises(EdgecalError, match="Another review"):
        sdk.review(plain, site, tmp_path / "a.json", answer=second_review, frames=2)
    with pytest.raises(EdgecalError, match="True, False or None; it returned 'no'"):
        sdk.review(plain, site, tmp_path / "a.json", answer=lambda _: "no", frames=2)


def test_prelabels_are_the_models_boxes_in_both_tools_formats(calibrated, site, tmp_path):
    folder = tmp_path / "prelabels"
    done = edgecal("prelabel", calibrated, site.parent / "images", "-o", folder, "--frames", 5, "--json")
    files = json.loads(done.stdout)["files"]
    coco, tasks = COCO(files["coco"]), json.loads((folder / "label-studio/tasks.json").read_text())
    assert len(coco.imgs) == len(tasks) == 5
    with Detector(calibrated) as detector, zipfile.ZipFile(files["cvat"]) as archive:
        for image, task in zip(coco.imgs.values(), tasks, strict=True):
            path = folder / "images" / image["file_name"]
            found, rows = detector(path, one_label=True), coco.imgToAnns[image["id"]]
            expected = np.hstack([found.xyxy[:, :2], found.xyxy[:, 2:] - found.xyxy[:, :2]])
            values = [result["value"] for result in task["predictions"][0]["result"]]
            percent = [[value[key] for key in ("x", "y", "width", "height")] for value in values]
            assert np.allclose([row["bbox"] for row in rows], expected, atol=0.02)
            assert np.allclose(
                percent * np.tile([image["width"], image["height"]], 2) / 100, expected, atol=0.02
            )
            assert [coco.cats[row["category_id"]]["name"] for row in rows] == found.class_name.tolist()
            assert archive.read(f"images/default/{path.name}") == path.read_bytes()

    (folder / "annotations/instances_default.json").write_text('{"images": "as a person corrected them"}')
    with pytest.raises(EdgecalError, match="--overwrite"):
        sdk.prelabel(calibrated, site, folder)
