import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from support import DEMO_MODEL, pycocotools_figures, random_run, write_coco

from edgecal import sdk
from edgecal.runtime import EdgecalError
from edgecal.runtime.formats.run import ANY_CLASS
from edgecal.sdk.labelcheck import check_labels
from edgecal.sdk.labelcheck.options import CheckOptions
from edgecal.sdk.runs.joining import join_runs, select_images
from edgecal.sdk.runs.results import read_results

AS_WRITTEN = {
    "xyxy": lambda x, y, w, h: [x, y, x + w, y + h],
    "cxcywh": lambda x, y, w, h: [x + w / 2, y + h / 2, w, h],
    "yxyx": lambda x, y, w, h: [y, x, y + h, x + w],
}


@pytest.fixture(scope="module")
def good():
    return random_run(0, images=120, classes=4)


@pytest.fixture
def check(tmp_path):
    return lambda run, **options: check_labels(run, CheckOptions(**options), beside=tmp_path / "out.json")


def relabelled(run, kept=slice(None), **columns):
    own = {name: getattr(run.labels, name)[kept] for name in ("image", "class_id", "xyxy", "crowd")}
    return replace(run, labels=replace(run.labels, **own | columns))


def rewrite(path, change):
    document = json.loads(path.read_text())
    for row in document["annotations"] if isinstance(document, dict) else document:
        row.update(change(row))
    path.write_text(json.dumps(document))


@pytest.mark.parametrize("box_format", AS_WRITTEN)
@pytest.mark.parametrize("option", ["box_format", "results_box_format"])
def test_another_box_format_is_named_and_its_option_reads_it(tmp_path, good, box_format, option):
    labels, results = write_coco(good, tmp_path)
    right = sdk.evaluate(detections=results, labels=labels).data
    rewrite(
        labels if option == "box_format" else results,
        lambda row: {"bbox": AS_WRITTEN[box_format](*row["bbox"])},
    )
    with pytest.raises(EdgecalError, match=f"Add --{option.replace('_', '-')} {box_format} "):
        sdk.fit(output=tmp_path / "out.json", detections=results, labels=labels)
    assert not (tmp_path / "out.json").exists()
    mended = sdk.evaluate(detections=results, labels=labels, **{option: box_format}).data
    assert mended["figures"]["raw"]["ap50"]["value"] == pytest.approx(
        right["figures"]["raw"]["ap50"]["value"]
    )


def test_labels_in_two_formats_are_refused(good, check):
    xyxy, odd = good.labels.xyxy.copy(), good.labels.image % 2 == 1
    xyxy[odd, 2:] += xyxy[odd, :2]
    with pytest.raises(EdgecalError, match="mix two formats"):
        check(relabelled(good, xyxy=xyxy))


def test_class_numbers_that_are_one_off_or_swapped(good, check):
    with pytest.raises(EdgecalError, match="--class-offset -1"):
        check(relabelled(good, class_id=np.minimum(good.labels.class_id + 1, 3)))
    with pytest.raises(EdgecalError, match="class 0=class 2, class 2=class 0"):
        check(relabelled(good, class_id=np.array([2, 1, 0, 3])[good.labels.class_id]))


@pytest.mark.parametrize("boxed_in", [0, 3])
def test_a_class_that_is_seldom_boxed_is_the_users_to_decide(good, check, boxed_in):
    run = relabelled(good, (good.labels.class_id != 1) | (good.labels.image < boxed_in))
    with pytest.raises(EdgecalError, match=r"--unlabelled 'class 1' .* --absent 'class 1'"):
        check(run)
    left_out = check(run, unlabelled="Class_1").labels
    assert left_out.labelled.tolist() == [True, False, True, True] and 1 not in left_out.class_id
    assert check(run, absent=["class 1"]).labels.labelled.all()


def test_an_absent_class_counts_its_false_alarms_in_a_stored_run(tmp_path, good):
    relabelled(good, good.labels.class_id != 1).save(tmp_path / "run.npz")
    absent, unlabelled = (
        sdk.evaluate(tmp_path / "run.npz", **{option: "class 1"}).data for option in ("absent", "unlabelled")
    )
    files = write_coco(relabelled(good, good.labels.class_id != 1), tmp_path)
    assert absent["figures"]["raw"]["brier"]["value"] == pytest.approx(pycocotools_figures(*files)["brier"])
    assert absent["figures"]["raw"]["brier"]["value"] != pytest.approx(
        unlabelled["figures"]["raw"]["brier"]["value"]
    )
    assert "Taken as absent wherever not boxed: 'class 1'." in absent["notes"]
    assert "Left out as unlabelled: 'class 1'." in unlabelled["notes"]


def test_what_the_labels_never_judge_raises_no_question(good, check):
    run = relabelled(good, good.labels.class_id != 1)
    check(replace(run, labels=replace(run.labels, labelled=np.arange(4) != 1)))
    looked_for = np.column_stack([run.labels.image, run.labels.class_id])
    check(replace(run, labels=replace(run.labels, checked=looked_for)))
    is_region = good.labels.class_id == 1
    regions = relabelled(good, class_id=np.where(is_region, ANY_CLASS, good.labels.class_id), crowd=is_region)
    assert check(regions).labels.labelled.all()


def test_a_false_alarm_that_one_scene_repeats_raises_no_question(good, check):
    found = good.survivors
    image = found.image[np.argmax(np.where(found.class_id == 1, found.logit, -np.inf))]
    quiet = np.where((found.class_id == 1) & (found.image != image), -9, found.logit)
    run = relabelled(replace(good, survivors=replace(found, logit=quiet)), good.labels.class_id != 1)
    assert (
        len(check(join_runs([run, *[select_images(run, np.arange(120) == image)] * 11])).image_names) == 131
    )


def test_wrong_answers_are_refused(good, check):
    with pytest.raises(EdgecalError, match="no class 'clas 1'"):
        check(good, absent="clas 1")
    with pytest.raises(EdgecalError, match="both"):
        check(good, absent="class 1", unlabelled="class 1")


def test_images_that_are_not_annotated_yet(good, check):
    run = relabelled(good, good.labels.image < 60)
    with pytest.raises(EdgecalError, match="--empty-images skip"):
        check(run)
    assert len(check(run, empty_images="skip").image_names) == len(set(run.labels.image))
    assert len(check(run, empty_images="background").image_names) == 120
    quiet = np.where(run.survivors.image < 60, run.survivors.logit, run.survivors.logit - 6)
    assert len(check(replace(run, survivors=replace(run.survivors, logit=quiet))).image_names) == 120


def test_own_boxes_pass_only_once_they_are_reviewed(good, check):
    found = good.survivors

    def given_back(rows):
        boxes = {
            "image": found.image[rows],
            "class_id": found.class_id[rows],
            "xyxy": found.xyxy[rows].round(),
        }
        return relabelled(good, **boxes, crowd=np.zeros(len(rows), bool))

    confident = np.flatnonzero(found.logit > 0)
    with pytest.raises(EdgecalError, match="own boxes"):
        check(given_back(confident))
    check(given_back(confident), reviewed=True)
    check(given_back(confident[np.arange(len(confident)) % 5 > 0]))


def test_unrelated_labels_write_pictures_and_no_model(tmp_path, scenes):
    document = json.loads(scenes.read_text())
    images = document["images"] = document["images"][:20]
    following = {one["id"]: other["id"] for one, other in zip(images, images[1:] + images[:1], strict=True)}
    boxes = [box for box in document["annotations"] if box["image_id"] in following]
    document["annotations"] = [box | {"image_id": following[box["image_id"]]} for box in boxes]
    (tmp_path / "labels.json").write_text(json.dumps(document))
    with pytest.raises(EdgecalError, match=r"do not agree.*model\.labels\.jpg"):
        sdk.calibrate(DEMO_MODEL, tmp_path / "labels.json", tmp_path / "model.onnx", images=scenes.parent)
    assert not (tmp_path / "model.onnx").exists() and not (tmp_path / "model.calibrator.json").exists()
    assert Image.open(tmp_path / "model.labels.jpg").width > 1000


def test_pictures_replace_only_earlier_pictures(tmp_path, good, check):
    unrelated, sheet = relabelled(good, image=(good.labels.image + 1) % 120), tmp_path / "out.labels.jpg"
    for _ in range(2):
        with pytest.raises(EdgecalError, match=r"out\.labels\.jpg shows"):
            check(unrelated)
    sheet.write_bytes(b"a photo")
    with pytest.raises(EdgecalError, match=r"do not agree.*--overwrite"):
        check(unrelated)
    assert sheet.read_bytes() == b"a photo"


def test_a_weak_detector_passes(good, check):
    found, random = good.survivors, np.random.default_rng(1)
    astray = np.tile(random.uniform(-200, 200, (len(found), 2)), 2) * (random.random((len(found), 1)) < 0.8)
    check(replace(good, survivors=replace(found, xyxy=found.xyxy + astray, logit=found.logit - 4)))


@pytest.mark.parametrize("folder", ["coco_owlvit", "voc_yolov3"])
def test_no_subset_of_real_labels_is_refused(data, check, folder):
    files = data / "detections" / folder
    run, random = (
        read_results(files / "test_detections.json", files / "test.json", features=()).run,
        np.random.default_rng(0),
    )
    for size in np.geomspace(25, 300, 12).round():
        subset = select_images(run, random.permutation(len(run.image_names)) < size)
        assert len(check(subset).image_names) == size
