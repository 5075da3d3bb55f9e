import json

import numpy as np
import pytest
from PIL import Image
from support import edgecal, random_run, write_coco

from edgecal import sdk
from edgecal.runtime import Calibrator, EdgecalError
from edgecal.runtime.calibration.tables import Curve, Tables, sigmoid
from edgecal.sdk.datasets.options import LabelOptions
from edgecal.sdk.runs.results import read_results

NAMES = ["person", "dog", "chair"]
BOXES = [[10, 20, 40, 60], [70, 20, 40, 60], [130, 20, 40, 60]]


def ultralytics(folder, stem="shot_{}", first=1, named=True):
    """A YOLO data set of 4 training and 8 validation images, and the predictions.json of a perfect model."""
    rows = []
    for number in range(12):
        split, name = "train" if number < 4 else "val", stem.format(number)
        for kind in ("images", "labels"):
            (folder / kind / split).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (200, 100)).save(folder / f"images/{split}/{name}.jpg")
        lines = [f"{c} {(x + w / 2) / 200} 0.5 0.2 0.6" for c, (x, _, w, _) in enumerate(BOXES)]
        (folder / f"labels/{split}/{name}.txt").write_text("\n".join(lines))
        image = {"image_id": int(name) if name.isdecimal() else name} | (
            {"file_name": f"{name}.jpg"} if named else {}
        )
        rows += [image | {"category_id": c, "bbox": box, "score": 0.9} for c, box in enumerate(BOXES, first)]
    (folder / "data.yaml").write_text(f"train: images/train\nval: images/val\nnames: {NAMES}")
    (folder / "predictions.json").write_text(json.dumps(rows))
    return folder / "predictions.json", folder / "data.yaml"


def assert_perfect(run, images):
    assert len(run.image_names) == images and np.array_equal(run.survivors.image, run.labels.image)
    assert np.array_equal(run.survivors.class_id, run.labels.class_id)
    assert run.survivors.xyxy == pytest.approx(run.labels.xyxy)


@pytest.mark.parametrize(
    ("stem", "first", "named"), [("shot_{}", 1, True), ("{:06d}", 1, False), ("a.{}", 0, False)]
)
def test_ultralytics_predictions_against_their_own_yaml(tmp_path, stem, first, named):
    results, labels = ultralytics(tmp_path, stem, first, named)
    read = read_results(results, labels)
    assert_perfect(read.run, 8)
    assert "other splits (4)" in read.notes[0]
    assert_perfect(read_results(results, labels, LabelOptions(split="train")).run, 4)


@pytest.mark.parametrize(
    ("ids", "written", "numbering"),
    [
        ([0, 1, 2], [1, 2, 3], "index+1"),
        ([1, 2, 3], [0, 1, 2], "index"),
        ([1, 18, 62], [1, 17, 57], "coco-index+1"),
    ],
)
def test_other_category_ids_are_named_and_read(tmp_path, ids, written, numbering):
    def rows(categories):
        pairs = list(zip(categories, BOXES, strict=True))
        return [
            {"image_id": i, "category_id": c, "bbox": box, "score": 0.9}
            for i in range(12)
            for c, box in pairs
        ]

    labels = {
        "images": [{"id": i, "width": 200, "height": 100} for i in range(12)],
        "categories": [{"id": id_, "name": name} for id_, name in zip(ids, NAMES, strict=True)],
        "annotations": rows(ids),
    }
    files = tmp_path / "results.json", tmp_path / "labels.json"
    for file, content in zip(files, (rows(written), labels), strict=True):
        file.write_text(json.dumps(content))
    with pytest.raises(EdgecalError, match=rf"--results-ids {numbering.replace('+', '.')}\.$"):
        read_results(*files)
    assert_perfect(read_results(*files, LabelOptions(results_ids=numbering)).run, 12)


def test_a_file_name_outranks_an_id_that_is_another_images(tmp_path):
    images = [{"id": id_, "file_name": f"{3 - id_}.jpg", "width": 9, "height": 9} for id_ in (1, 2)]
    (tmp_path / "l.json").write_text(json.dumps({"images": images, "categories": [{"id": 1, "name": "a"}]}))
    row = {"image_id": 1, "file_name": "1.jpg", "category_id": 1, "bbox": [2, 2, 3, 3], "score": 0.5}
    (tmp_path / "r.json").write_text(json.dumps([row]))
    run = read_results(tmp_path / "r.json", tmp_path / "l.json").run
    assert run.image_names[run.survivors.image].tolist() == ["1.jpg"]


def test_a_split_is_refused_on_a_run():
    with pytest.raises(EdgecalError, match="--split"):
        sdk.fit(random_run(0), split="val")


def test_apply_changes_only_scores_whatever_the_order(tmp_path):
    run = random_run(0, images=150)
    labels, results = write_coco(run, tmp_path)
    order = np.random.default_rng(0).permutation(len(run.survivors))
    rows = json.loads(results.read_text())
    rows = [rows[index] | {"extra": {"score": 1, "id": 2**70}} for index in order]
    results.write_text(json.dumps(rows, indent=1))
    tables = Tables(temperature=2, context={"overlap": Curve((0, 1), (0, -3))})
    calibrator = Calibrator(method="test", class_names=run.info.class_names, identity=None, tables=tables)
    for _ in range(2):
        done = sdk.apply(calibrator, results, labels, tmp_path / "out.json")
    written = json.loads(done.output.read_text())
    assert done.data["detections"] == len(rows) and [r | {"score": 0} for r in written] == [
        r | {"score": 0} for r in rows
    ]
    expected = sigmoid(run.survivors.logit / 2 - 3 * run.survivors.context["overlap"])[order]
    # Rows of one score have no order among themselves, and the floor of 0.001 makes many.
    untied = run.survivors.logit[order] > run.survivors.logit.min()
    assert np.array([row["score"] for row in written])[untied] == pytest.approx(expected[untied], abs=1e-5)


def test_apply_replaces_no_input_and_drops_no_row(tmp_path):
    results, labels = ultralytics(tmp_path)
    Calibrator(method="test", class_names=tuple(NAMES), identity=None, tables=Tables()).save(
        tmp_path / "c.json"
    )
    with pytest.raises(EdgecalError, match="split 'val'"):
        sdk.apply(tmp_path / "c.json", results, labels, tmp_path / "out.json")
    results.write_text(json.dumps(json.loads(results.read_text())[:12]))
    command = ["apply", tmp_path / "c.json", results, "--labels", labels, "--split", "train", "--overwrite"]
    assert (
        "would replace an input"
        in edgecal(*command, "-o", tmp_path / "labels/train/shot_0.txt", status=1).stderr
    )
    with pytest.raises(EdgecalError, match="--overwrite"):
        sdk.apply(tmp_path / "c.json", results, labels, tmp_path / "labels/val/shot_5.txt", split="train")
