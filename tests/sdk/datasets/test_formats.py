"""What each tool writes inside its files."""

import base64
import math

import numpy as np
import pytest
from dataset_files import (
    BOX,
    IMAGE,
    KITTI_ROW,
    NAMES,
    YOLO_ROW,
    boxes,
    coco,
    content_of,
    cvat,
    cvat_image,
    labelme,
    read,
    region,
    task,
    voc,
)

from edgecal import sdk
from edgecal.runtime import EdgecalError

PERSON = [("a", "person", BOX)]


def yolo(folder, rows, settings="", **options):
    return read(folder, {"a.jpg": IMAGE, "a.txt": rows, "data.yaml": settings + NAMES}, **options)


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        ("0 .25 .5 .3 .6 .93", ""),
        ("0 .25 .5 .3 .6 .93 17", ""),
        ("0 .25 .5 .3 .6 .2 .3 2 .3 .7 1", ""),
        ("0 .25 .5 .3 .6 .68 .3 .72 .7", "kpt_shape: [2, 2]\n"),
        ("0 .25 .2 .4 .5 .25 .8 .1 .5", ""),
    ],
    ids=["confidence", "track", "keypoints", "keypoints without visibility", "polygon"],
)
def test_yolo_rows_with_more_than_a_box(tmp_path, row, settings):
    assert boxes(yolo(tmp_path, row, settings)) == PERSON


def test_other_readings_are_options(tmp_path):
    assert boxes(yolo(tmp_path / "1", "1 .25 .5 .3 .6", class_offset=-1)) == PERSON
    assert boxes(yolo(tmp_path / "2", "0 .1 .2 .4 .8", box_format="xyxy")) == PERSON
    assert boxes(yolo(tmp_path / "3", "0 50 50 60 60", box_format="cxcywh")) == PERSON
    for name, bbox in {"xyxy": BOX, "cxcywh": [50, 50, 60, 60], None: [0.1, 0.2, 0.3, 0.6]}.items():
        assert (
            boxes(read(tmp_path / "4", {"a.jpg": IMAGE, "x.json": coco("a.jpg", bbox=bbox)}, box_format=name))
            == PERSON
        )
    with pytest.raises(EdgecalError, match="--class-offset -1"):
        yolo(tmp_path / "5", "2 .25 .5 .3 .6")
    with pytest.raises(EdgecalError, match="--class-offset cannot apply"):
        read(tmp_path / "6", {"a.jpg": IMAGE, "a.xml": voc()}, class_offset=1)


def test_coco_annotations_without_a_box(tmp_path):
    document = coco("a.jpg", bbox=[])
    document["annotations"][0]["segmentation"] = [[20, 50, 50, 20, 60, 60], [80, 80, 70, 70, 75, 80]]
    document["annotations"] += [
        {"image_id": 0, "category_id": 1},
        {"image_id": 9, "category_id": 1, "bbox": BOX},
    ]
    data = read(tmp_path, {"a.jpg": IMAGE, "x.json": document})
    assert boxes(data) == PERSON and data.labels.partial.tolist() == [[0, 0]]
    assert "(1): image id 9" in data.notes[0] and "give no box (1)" in data.notes[1]


def test_swapped_corners_are_put_in_order_and_named(tmp_path):
    data = read(tmp_path, {"a.jpg": IMAGE, "a.xml": voc([80, 20, 20, 80])})
    assert boxes(data) == PERSON and "a.xml" in data.notes[0]


@pytest.mark.parametrize(
    "shapes",
    [
        '<box label="person" xtl="20" ytl="20" xbr="80" ybr="80"/><tag label="day"/>',
        '<ellipse label="person" cx="50" cy="50" rx="30" ry="30" rotation="40"/>',
        '<mask label="person" rle="0, 3600" left="20" top="20" width="60" height="60"/>',
        '<polygon label="person" points="20,50;50,20;40,40" group_id="1"/>'
        '<polygon label="person" points="80,60;60,80;70,70" group_id="1"/>',
        '<box label="person" xtl="28.787" ytl="28.787" xbr="71.213" ybr="71.213" rotation="45"/>',
    ],
    ids=["box", "ellipse", "mask", "polygon in two parts", "turned box"],
)
def test_cvat_shapes(tmp_path, shapes):
    data = read(tmp_path, {"images/a.jpg": IMAGE, "annotations.xml": cvat(cvat_image("a.jpg", shapes))})
    assert boxes(data) == PERSON and data.class_names == ("person", "dog")


def test_cvat_tracks(tmp_path):
    box = '<box frame="{}" outside="{}" xtl="20" ytl="20" xbr="80" ybr="80"/>'
    text = cvat(f'<track label="dog">{box.format(2, 0)}{box.format(4, 1)}</track>').replace(
        "<task>",
        "<task><start_frame>0</start_frame><stop_frame>6</stop_frame><frame_filter>step=2</frame_filter>",
    )
    data = read(
        tmp_path, {f"images/frame_00000{n}.PNG": IMAGE for n in (0, 2, 4, 6)} | {"annotations.xml": text}
    )
    assert len(data.image_names) == 4 and boxes(data) == [("frame_000002", "dog", BOX)]


@pytest.mark.parametrize(
    ("kind", "points"),
    [
        ("rectangle", [[80, 80], [20, 20]]),
        ("rectangle", [[20, 20], [80, 20], [80, 80], [20, 80]]),
        ("rotation", [[50, 20], [80, 50], [50, 80], [20, 50]]),
        ("circle", [[50, 50], [68, 74]]),
        (None, [[20, 50], [50, 20], [80, 80]]),
    ],
)
def test_labelme_shapes(tmp_path, kind, points):
    nose = {"label": "nose", "shape_type": "point", "points": [[5, 5]]}
    document = labelme({"label": "person", "shape_type": kind, "points": points}, nose)
    data = read(tmp_path, {"a.jpg": IMAGE, "a.json": document})
    assert boxes(data) == PERSON and data.class_names == ("person",) and "'nose' in a.jpg" in data.notes[0]


def test_labelme_without_its_image_uses_the_copy_inside(tmp_path):
    data = read(
        tmp_path, {"a.json": labelme(imageData=base64.b64encode(content_of("a.png", IMAGE)).decode())}
    )
    assert data.labels.xyxy.tolist() == [BOX] and data.image_paths[0].read_bytes() == content_of(
        "a.png", IMAGE
    )


@pytest.mark.parametrize(
    "address",
    [
        "/data/upload/3/0a1b2c3d-my_photo.jpg",
        "/data/local-files/?d=site%2Fmy%20photo.jpg",
        "https://bucket.invalid/x/my%20photo.jpg?signature=a.png",
    ],
)
def test_label_studio_addresses(tmp_path, address):
    data = read(tmp_path, {"images/my photo.jpg": IMAGE, "project-3.json": [task(address)]})
    assert boxes(data) == [("my photo", "person", BOX)]


def test_label_studio_turns_a_box_about_its_corner_in_pixels(tmp_path):
    side = 30 * math.sqrt(2)
    turned = region(x=25, y=20, width=side / 2, height=side, rotation=45, rectanglelabels=["person"])
    assert boxes(read(tmp_path, {"a.jpg": IMAGE, "x.json": [task("a.jpg", turned)]})) == PERSON


def test_label_studio_reads_only_submitted_annotations(tmp_path):
    wrong = {"result": [region(x=0, y=0, width=5, height=5, rectanglelabels=["dog"])]}
    tasks = [task("a.jpg"), task("b.jpg"), {"data": {"image": "c.jpg"}, "predictions": [wrong]}]
    tasks[0]["annotations"] = [tasks[0]["annotations"][0] | {"ground_truth": True}, wrong]
    tasks[1]["annotations"][0]["was_cancelled"] = True
    data = read(tmp_path, {"a.jpg": IMAGE, "x.json": tasks})
    assert boxes(data) == PERSON and "(2): b.jpg, c.jpg" in data.notes[0]


def test_label_studio_minimal_json_and_labels_apart(tmp_path):
    value = region()["value"] | {"original_width": 200, "original_height": 100}
    minimal = [
        {"image": "a.jpg", "annotation_id": 1, "objects": [value]},
        {"image": "b.jpg", "annotation_id": 2},
    ]
    data = read(tmp_path, {"a.jpg": IMAGE, "b.jpg": IMAGE, "x.json": minimal})
    assert boxes(data) == PERSON and len(data.image_names) == 2
    place = {"x": 10, "y": 20, "width": 30, "height": 60}
    assert (
        boxes(
            read(tmp_path, {"x.json": [task("a.jpg", region(**place), region(**place, labels=["person"]))]})
        )
        == PERSON
    )


def test_kitti_keeps_empty_files_and_names_damaged_ones(tmp_path):
    files = {f"image_2/{stem}.png": IMAGE for stem in "ab"} | {
        "label_2/b.txt": "",
        "calib/a.txt": "P0:" + " 1.0" * 12,
    }
    data = read(
        tmp_path,
        files | {"label_2/a.txt": KITTI_ROW + "DontCare -1 -1 -10 1 2 3 4 -1 -1 -1 -1e3 -1000 -1000 -10"},
    )
    assert boxes(data) == [*PERSON, ("a", "DontCare", [1, 2, 3, 4])] and len(data.image_names) == 2
    with pytest.raises(EdgecalError, match=r"b\.txt: expected a class and 14"):
        read(tmp_path, {"label_2/b.txt": KITTI_ROW[:30]})


@pytest.mark.parametrize("kind", ["coco", "yolo", "pascal_voc"])
def test_supervision_reads_and_writes_the_same_boxes(tmp_path, kind):
    supervision = pytest.importorskip("supervision")
    data = yolo(tmp_path / "ours", YOLO_ROW + "1 .7 .4 .2 .2")
    folder, out = str(tmp_path / "ours"), tmp_path / "theirs"
    theirs = supervision.DetectionDataset.from_yolo(folder, folder, f"{folder}/data.yaml")
    assert next(iter(theirs.annotations.values())).xyxy == pytest.approx(data.labels.xyxy, abs=1e-3)
    places = {"coco": ["x.json"], "yolo": ["labels", "data.yaml"], "pascal_voc": ["Annotations"]}[kind]
    getattr(theirs, f"as_{kind}")(str(out / "images"), *(str(out / place) for place in places))
    again = sdk.read_dataset(out)
    # supervision counts Pascal VOC's pixels from 1, which most tools do not.
    assert np.abs(again.labels.xyxy - data.labels.xyxy).max() <= (1 if kind == "pascal_voc" else 0.01)
    assert [again.class_names[c] for c in again.labels.class_id] == ["person", "dog"]
