"""Builders and independent references for the tests."""

import contextlib
import io
import json
import os
import shutil
import subprocess
import sys
from importlib import resources
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from edgecal.runtime import Calibrator
from edgecal.runtime.calibration.tables import Curve, Surface, Tables, logit
from edgecal.runtime.formats.run import Labels, Run, RunInfo
from edgecal.runtime.frames.letterbox import letterbox
from edgecal.sdk.demo.scenes import make_scene
from edgecal.sdk.runs.results import with_features

DEMO_MODEL = Path(str(resources.files("edgecal.sdk.demo") / "detector.onnx"))
ROOT = Path(__file__).resolve().parents[1]


def missing(reason):
    """Skip for want of something optional; CI must have it."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def frame(seed=0):
    return make_scene(5000 + seed).pixels


def edgecal(*arguments, command=None, status=0, cwd=None):
    start = [command] if command else [sys.executable, "-m", "edgecal.cli"]
    done = subprocess.run(
        [*start, *map(str, arguments)], capture_output=True, text=True, check=False, cwd=cwd
    )
    assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
    return done


def iou(a, b):
    shared = max(min(a[2], b[2]) - max(a[0], b[0]), 0) * max(min(a[3], b[3]) - max(a[1], b[1]), 0)
    return shared / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared or 1)


def plain_detections(scores, boxes, budget):
    """Greedy per-class NMS as a textbook has it: rows of box, score and class."""
    kept = []
    for anchor, class_id in zip(
        *np.unravel_index(np.argsort(-scores.ravel(), kind="stable"), scores.shape), strict=True
    ):
        if scores[anchor, class_id] <= budget.floor or len(kept) == budget.survivors:
            break
        box = boxes[anchor].tolist()
        if all(iou(box, row) <= budget.nms_iou for row in kept if row[5] == class_id):
            kept.append([*box, scores[anchor, class_id], class_id])
    return np.array(kept).reshape(-1, 6)


def source_detections(source, pixels, identity):
    """The untouched Ultralytics-layout graph and plain NMS, in the frame's pixels."""
    ready = letterbox(pixels, identity)
    planes = ready.image[..., ::-1].transpose(0, 3, 1, 2).astype(np.float32) / 255
    output = onnxruntime.InferenceSession(source).run(None, {"images": planes})[0][0].T
    boxes = np.hstack([output[:, :2] - output[:, 2:4] / 2, output[:, :2] + output[:, 2:4] / 2])
    rows, at = plain_detections(output[:, 4:], boxes, identity.budget), ready.placement
    scale = [at.frame_width / at.width, at.frame_height / at.height] * 2
    rows[:, :4] = np.clip((rows[:, :4] - [at.left, at.top] * 2) * scale, 0, ready.size * 2)
    return rows


def as_rows(found):
    return np.column_stack([found.xyxy, found.confidence, found.class_id])


def assert_same(ours, theirs, scores=2e-5):
    """The same rows in any order, since scores within rounding of each other may swap."""
    assert len(ours) == len(theirs)
    close = (np.abs(ours[:, None] - theirs) <= [0.02] * 4 + [scores, 0]).all(axis=2)
    assert close.any(axis=0).all() and close.any(axis=1).all()


def shifted(calibrator, by):
    """A calibrator for the same detector that only adds `by` to the logit."""
    line = Surface((1.0,), (Curve((-40.0, 40.0), (-40.0 + by, 40.0 + by)),))
    return Calibrator(
        method="test",
        class_names=calibrator.class_names,
        identity=calibrator.identity,
        tables=Tables(shared=line),
    )


def random_run(seed, images=30, classes=3, per_image=25):
    """Jittered copies of random objects among random boxes, with crowds, and scores that say something."""
    random = np.random.default_rng(seed)

    def boxes(count):
        corner = random.uniform(0, 300, (count, 2))
        return np.hstack([corner, corner + np.exp(random.uniform(2, 5.2, (count, 2)))])

    objects = images * 5
    labels = Labels(
        random.integers(images, size=objects).astype(np.int32),
        random.integers(classes, size=objects).astype(np.int32),
        boxes(objects),
        random.random(objects) < 0.1,
        np.ones(classes, bool),
    )
    source = random.integers(objects, size=images * per_image)
    error = random.exponential(0.25, len(source))
    sides = labels.xyxy[source, 2:] - labels.xyxy[source, :2]
    xyxy = labels.xyxy[source] + np.tile(sides * error[:, None] * random.normal(size=sides.shape), 2)
    scores = np.clip(np.exp(-8 * error) * random.uniform(0.1, 1, len(source)), 0.001, None)
    order = np.lexsort((-scores, labels.image[source]))
    sizes = np.full((images, 2), 500, np.int32)
    found = with_features(
        labels.image[source][order], labels.class_id[source][order], xyxy[order], logit(scores[order]), sizes
    )
    info = RunInfo(
        class_names=tuple(f"class {i}" for i in range(classes)), source=f"random {seed}", dataset=str(seed)
    )
    return Run(info, np.array([f"{seed}-{i}.jpg" for i in range(images)]), sizes, found, labels)


def write_coco(run, folder):
    """The run as a labels file and a results file."""

    def rows(part):
        boxes = np.hstack([part.xyxy[:, :2], part.xyxy[:, 2:] - part.xyxy[:, :2]]).tolist()
        columns = zip(part.image.tolist(), part.class_id.tolist(), boxes, strict=True)
        return [
            {"image_id": image, "category_id": class_id + 1, "bbox": box} for image, class_id, box in columns
        ]

    truths = enumerate(zip(rows(run.labels), run.labels.crowd.tolist(), strict=True))
    labels = {
        "info": {},
        "categories": [{"id": i + 1, "name": name} for i, name in enumerate(run.info.class_names)],
        "images": [{"id": i, "width": w, "height": h} for i, (w, h) in enumerate(run.image_sizes.tolist())],
        "annotations": [{**row, "id": i + 1, "iscrowd": int(crowd), "area": 1} for i, (row, crowd) in truths],
    }
    scores = (1 / (1 + np.exp(-run.survivors.logit))).tolist()
    results = [row | {"score": score} for row, score in zip(rows(run.survivors), scores, strict=True)]
    (folder / "labels.json").write_text(json.dumps(labels))
    (folder / "results.json").write_text(json.dumps(results))
    return folder / "labels.json", folder / "results.json"


def pycocotools_figures(labels, results):
    """In percent, by pycocotools' matching and the metrics' plain definitions."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO(str(labels))
        judge = COCOeval(truth, truth.loadRes(str(results)), "bbox")
        judge.params.areaRng, judge.params.areaRngLbl, judge.params.maxDets = [[0, 1e10]], ["all"], [1000]
        judge.evaluate()
        judge.accumulate()
    images = [image for image in judge.evalImgs if image and image["dtIds"]]
    counted = ~np.concatenate([image["dtIgnore"][0] for image in images]).astype(bool)
    scores = np.concatenate([image["dtScores"] for image in images])[counted]
    correct = np.concatenate([image["dtMatches"][0] for image in images])[counted] > 0
    working = scores > 0.3
    bins = np.minimum(scores[working] * 10, 9).astype(int)
    precision = np.ma.masked_less(judge.eval["precision"], 0)
    figures = {
        "map": precision.mean(),
        "ap50": precision[0].mean(),
        "brier": ((scores - correct) ** 2).mean(),
        "working_ece": sum(abs((scores - correct)[working][bins == b].sum()) for b in range(10))
        / working.sum(),
    }
    return {name: 100 * float(value) for name, value in figures.items()}


@contextlib.contextmanager
def browser(tmp_path):
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (program and driver):
        missing("chromium and chromedriver are not on PATH")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = program
    flags = (
        "headless disable-gpu disable-quic no-first-run "
        "disable-background-networking disable-component-update"
    )
    for flag in [*flags.split(), "disable-sync", f"user-data-dir={tmp_path / 'profile'}"]:
        options.add_argument(f"--{flag}")
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as page:
        yield page
