import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from edgecal import sdk
from edgecal.runtime import EdgecalError
from edgecal.runtime.formats.run import ANY_CLASS
from edgecal.sdk.datasets.classes import match_classes
from edgecal.sdk.scoring.validation import calibrated_scores


def rewrite(scenes, folder, kind, newline="\n", mark=""):
    """The scenes' labels as a YOLO or VOC data set."""
    document = json.loads(scenes.read_text())
    names = [category["name"] for category in document["categories"]]
    shutil.copytree(scenes.parent / "images", folder / ("images/val" if kind == "yolo" else "JPEGImages"))
    files = {
        "data.yaml": f"path: ../stale\ntrain: images/train\nval: images/val\nnames: {names}\ndownload: exit 1"
    }
    files = files if kind == "yolo" else {}
    for image in document["images"]:
        own = [
            (a["category_id"] - 1, *a["bbox"])
            for a in document["annotations"]
            if a["image_id"] == image["id"]
        ]
        stem, width, height = image["file_name"][:-4], image["width"], image["height"]
        if kind == "yolo":
            rows = [
                f"{c} {(x + w / 2) / width:.6f} {(y + h / 2) / height:.6f} {w / width:.6f} {h / height:.6f}"
                for c, x, y, w, h in own
            ]
            files[f"labels/val/{stem}.txt"] = "\n".join(rows) + "\n\n"
        else:
            boxes = "\n".join(
                f"<object><name>{names[c].title()}</name><bndbox>"
                f"<xmin>{x}</xmin><ymin>{y}</ymin><xmax>{x + w}</xmax>"
                f"<ymax>{y + h}</ymax></bndbox></object>"
                for c, x, y, w, h in own
            )
            files[f"Annotations/{stem}.xml"] = f"<annotation><filename>old.png</filename>{boxes}</annotation>"
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes((mark + text.replace("\n", newline)).encode())
    return folder


@pytest.mark.parametrize("kind", ["yolo", "voc"])
def test_every_format_gives_the_same_calibrator(tmp_path, scenes, calibrated, run, kind):
    theirs = sdk.collect(calibrated, rewrite(scenes, tmp_path / "données 数据", kind, "\r\n", "\ufeff"))
    scores = [calibrated_scores(sdk.fit(x).calibrator.tables, run.survivors) for x in (run, theirs)]
    assert np.abs(scores[0] - scores[1]).max() < 1e-6


def coco(folder, image=None, box=None, categories=None, **more):
    document = {
        "images": [{"id": "7", "file_name": "a.jpg", "width": 40, "height": 20} | (image or {})],
        "annotations": [{"image_id": 7, "category_id": 90, "bbox": [4, 2, 10, 6]} | (box or {})],
        "categories": categories or [{"id": 3, "name": "cat"}, {"id": "90", "name": "dog"}],
    }
    (folder / "labels.json").write_text(json.dumps(document | more))
    if not (folder / "a.jpg").exists():
        Image.new("RGB", (40, 20)).save(folder / "a.jpg")
    return sdk.read_dataset(folder)


def test_coco_dialects(tmp_path):
    plain = coco(tmp_path, box={"bbox": ["4", 2.0, 10, 6], "iscrowd": 1.0})
    assert (
        plain.labels.xyxy.tolist() == [[4, 2, 14, 8]]
        and plain.labels.crowd[0]
        and plain.class_ids == (3, "90")
    )
    parent = [
        {"id": 0, "name": "dog", "supercategory": "none"},
        {"id": 90, "name": "dog", "supercategory": "dog"},
    ]
    assert coco(tmp_path, categories=parent).class_ids == (90,)
    lists = {
        "neg_category_ids": [3],
        "not_exhaustive_category_ids": [90],
        "file_name": "",
        "coco_url": "x/val/a.jpg",
    }
    lvis = coco(tmp_path, image=lists).labels
    assert lvis.checked.tolist() == [[0, 0], [0, 1]] and lvis.partial.tolist() == [[0, 1]]
    assert coco(
        tmp_path, image={"file_name": "C:\\photos\\a.jpg", "width": 80, "height": 40}
    ).labels.xyxy.tolist() == [[2, 1, 7, 4]]


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_boxes_drawn_without_exif_rotation_are_turned_upright(tmp_path, orientation):
    stored, exif = np.zeros((20, 40), np.uint8), Image.Exif()
    stored[2:8, 4:14], exif[0x0112] = 255, orientation
    Image.fromarray(stored).save(tmp_path / "a.jpg", exif=exif, quality=100)
    from edgecal.runtime.frames.images import load_picture

    rows, columns = np.nonzero(load_picture(tmp_path / "a.jpg").pixels[..., 0] > 128)
    assert coco(tmp_path).labels.xyxy[0] == pytest.approx(
        [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    )


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"box": {"bbox": [1, 2, 3]}}, "bbox"),
        ({"box": {"bbox": [1, 2, -3, 4]}}, "negative"),
        ({"box": {"category_id": 5}}, "id 5"),
        ({"image": {"file_name": "b.jpg"}}, "Cannot find the image 'b.jpg'"),
        ({"image": {"width": 20, "height": 40}}, "cannot be placed"),
        ({"categories": [{"id": 90, "name": "a"}, {"id": "90", "name": "b"}]}, "twice"),
    ],
)
def test_broken_coco_is_named(tmp_path, changes, reason):
    with pytest.raises(EdgecalError, match=reason):
        coco(tmp_path, **changes)


def yolo(folder, text):
    Image.new("RGB", (100, 50)).save(folder / "a.jpg")
    (folder / "data.yaml").write_text("val: .\nnames:\n  0: no\n  2: 007")
    (folder / "a.txt").write_bytes(text.encode())
    return sdk.read_dataset(folder)


def test_yolo_rows(tmp_path):
    data = yolo(tmp_path, "2 0.1 0.2 0.5 0.2 0.3 0.8\n0.0\t.5 .5 1e-1 0.2 ")
    assert data.class_names == ("no", "", "007") and data.labels.class_id.tolist() == [2, 0]
    assert data.labels.xyxy == pytest.approx(np.array([[10, 10, 50, 40], [45, 20, 55, 30]]))
    assert len(yolo(tmp_path, "").labels.xyxy) == 0
    for text, reason in (
        ("0 50 25 10 10", "not pixels"),
        ("3 .5 .5 .1 .1", "only the ids 0, 1, 2"),
        ("0 0,5 0,5 0,1 0,1", "line 1"),
    ):
        with pytest.raises(EdgecalError, match=reason):
            yolo(tmp_path, text)


VOC = (
    "<annotation><object><name>a</name><difficult>1</difficult><bndbox>"
    "<xmin>1</xmin><ymin>2</ymin><xmax>3</xmax><ymax>4</ymax></bndbox></object></annotation>"
)


@given(
    st.sampled_from(["labels.json", "a.txt", "data.yaml", "a.xml"]),
    st.integers(0, 200),
    st.integers(0, 9),
    st.binary(max_size=4),
)
def test_a_damaged_file_is_read_or_refused_but_never_crashes(tmp_path_factory, name, start, length, junk):
    folder = tmp_path_factory.mktemp("damaged")
    {"labels.json": lambda: coco(folder), "a.xml": lambda: (folder / name).write_text(VOC)}.get(
        name, lambda: yolo(folder, "0 .5 .5 .1 .1")
    )()
    whole = (folder / name).read_bytes()
    (folder / name).write_bytes(whole[: start % len(whole)] + junk + whole[start % len(whole) + length :])
    try:
        boxes = sdk.read_dataset(folder, find_images=False).labels.xyxy
    except EdgecalError as error:
        assert folder.name in str(error)
    else:
        assert np.isfinite(boxes).all() and (boxes[:, 2:] >= boxes[:, :2]).all()


def test_voc_ignores_difficult_and_refuses_entities(tmp_path):
    (tmp_path / "a.xml").write_text(VOC)
    assert sdk.read_dataset(tmp_path, find_images=False).labels.crowd.tolist() == [True]
    (tmp_path / "a.xml").write_text(
        '<!DOCTYPE x [<!ENTITY a "aaaa"><!ENTITY b "&a;&a;">]>' + VOC.replace(">a<", ">&b;<")
    )
    with pytest.raises(EdgecalError, match="entities"):
        sdk.read_dataset(tmp_path, find_images=False)


def test_the_real_voc_files(data):
    read = sdk.read_dataset(data / "voc_xml", find_images=False)
    text = "".join(path.read_text() for path in (data / "voc_xml").rglob("*.xml"))
    assert len(read.image_names) == 20 and len(read.labels.xyxy) == text.count("<object>")
    assert read.labels.crowd.sum() == text.count("<difficult>1")


def test_class_names():
    model = ("dining table", "couch", "Hard Hat", " ")
    match = match_classes(("hard_hat", "sofa", "table", "DontCare"), model)
    assert match.to_model[[0, 3]].tolist() == [2, ANY_CLASS]
    assert (
        "'sofa' (is it 'couch'?), 'table' (is it 'dining table'?)" in match.notes[0]
        and "'couch'" in match.notes[1]
    )
    assert match_classes(("sofa", "van"), model, "Sofa = couch, van=ignore").to_model.tolist() == [
        1,
        ANY_CLASS,
    ]
    for class_map, reason in (
        (None, "share no class"),
        ("sofa=coach", "is it 'couch'"),
        ("sofa:couch", "LABEL=MODEL"),
    ):
        with pytest.raises(EdgecalError, match=reason):
            match_classes(("sofa",), model, class_map)
