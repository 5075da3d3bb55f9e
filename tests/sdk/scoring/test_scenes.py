from dataclasses import replace

import cv2
import numpy as np
import pytest
from support import frame, random_run

from edgecal import sdk
from edgecal.runtime import EdgecalError
from edgecal.sdk.reports.rendering import render_findings
from edgecal.sdk.runs.joining import join_runs, select_images
from edgecal.sdk.runs.results import read_results
from edgecal.sdk.scoring.matching import Correctness, Matcher
from edgecal.sdk.scoring.scenes import scene_index
from edgecal.sdk.scoring.validation import CrossValidation


def filmed(run, frames):
    """Each image `frames` times, with its boxes and scores shaken, under a video's frame names."""
    random, images, takes = np.random.default_rng(0), len(run.image_names), []
    for take in range(frames):
        found = run.survivors
        shaken = replace(
            found,
            xyxy=found.xyxy + random.normal(0, 0.5, found.xyxy.shape),
            logit=found.logit + random.normal(0, 0.05, len(found)),
        )
        names = np.array([f"clip.mp4#{image * frames + take}" for image in range(images)])
        takes.append(replace(run, survivors=shaken, image_names=names))
    return join_runs(takes)


def unit_rows(rows):
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


@pytest.mark.parametrize("names", ["of a video", "shuffled"])
def test_frames_are_grouped_by_their_detections(names):
    video = filmed(random_run(0, 30), 10)
    if names == "shuffled":
        video = replace(video, image_names=np.random.default_rng(0).permutation(video.image_names))
    assert scene_index(video).tolist() == list(range(30)) * 10


def test_real_frames_are_grouped_with_and_without_thumbnails(tmp_path, calibrated, run):
    for number in range(36):
        shift = np.float32([[1, 0, number % 6], [0, 1, number % 3]])
        pixels = frame(number // 6)
        moved = cv2.warpAffine(pixels, shift, pixels.shape[1::-1], borderMode=cv2.BORDER_REPLICATE)
        cv2.imwrite(str(tmp_path / f"{number:03}.jpg"), moved)
    video = sdk.collect(calibrated, tmp_path)
    for thumbnails in (True, False):
        own, photos = (x if thumbnails else replace(x, thumbnails=None) for x in (video, run))
        assert scene_index(own).tolist() == np.repeat(np.arange(6), 6).tolist()
        assert scene_index(photos).tolist() == list(range(80))


def test_a_fixed_camera_with_other_objects_shows_other_scenes():
    run = random_run(0, 60)
    view = unit_rows(np.random.default_rng(0).normal(size=(1, 257)))
    assert scene_index(replace(run, thumbnails=np.tile(view, (60, 1)))).max() + 1 >= 58


def test_continuous_footage_is_cut_where_its_objects_have_moved_on():
    still = select_images(random_run(0), np.arange(30) == 0)
    frames = [
        replace(still, survivors=replace(still.survivors, xyxy=still.survivors.xyxy + 4 * step))
        for step in range(150)
    ]
    scenes = scene_index(replace(join_runs(frames), image_names=np.arange(150).astype(str)))
    assert 5 <= scenes.max() + 1 <= 20 and (np.diff(scenes) >= 0).all()


def test_copies_are_found_among_thousands_of_images():
    run = filmed(random_run(0, 1500, per_image=10), 2)
    random = np.random.default_rng(0)
    looks = np.tile(random.normal(size=(1500, 257)), (2, 1)) + random.normal(0, 0.1, (3000, 257))
    scenes = scene_index(
        replace(run, thumbnails=unit_rows(looks), image_names=random.permutation(run.image_names))
    )
    assert len(set(scenes[:1500])) == 1500 and (scenes[:1500] == scenes[1500:]).mean() > 0.97


@pytest.mark.parametrize("name", ["coco_owlvit", "voc_yolov3"])
def test_unrelated_photos_stay_apart(data, name):
    folder = data / "detections" / name
    run = read_results(folder / "test_detections.json", folder / "test.json").run
    assert scene_index(run).max() + 1 == len(run.image_names)


def test_copies_add_no_evidence():
    photos = random_run(0, 12)
    video = filmed(photos, 20)
    folds = CrossValidation(Matcher(video), Correctness.parse(0.5))
    assert (folds.fold.reshape(20, 12) == folds.fold[:12]).all()
    once, often = (sdk.fit(run, method="shared-platt").report for run in (photos, video))
    assert (often.images, often.scenes) == (240, 12)
    assert [own.objects for own in often.classes] == [own.objects for own in once.classes]
    for metric in ("brier", "working_ece"):
        assert often.figures["raw"][metric].margin == pytest.approx(
            once.figures["raw"][metric].margin, rel=0.2
        )
    with pytest.raises(EdgecalError, match="cannot support"):
        sdk.fit(video, method="shared-platt", want_precision=0.93)


@pytest.mark.parametrize(("scenes", "caution"), [(1, "nothing new"), (2, "Only 2 distinct scenes")])
def test_a_fit_on_few_scenes_says_so_first_and_promises_nothing(scenes, caution):
    video = filmed(random_run(0, scenes), 12)
    report = sdk.fit(video).report
    assert caution in render_findings(report)[0]
    assert (report.data["figures"]["raw"]["brier"]["margin"] is None) == (scenes == 1)
    with pytest.raises(EdgecalError, match="cannot support"):
        sdk.fit(video, method="shared-platt", want_recall=0.5)
