"""Where the files of a data set lie, and which of them are read."""

import zipfile

import pytest
from dataset_files import (
    BOX,
    IMAGE,
    KITTI_ROW,
    NAMES,
    YOLO_ROW,
    boxes,
    coco,
    cvat,
    cvat_image,
    labelme,
    read,
    task,
    voc,
    write,
    write_zip,
)

from edgecal import sdk
from edgecal.runtime import EdgecalError
from edgecal.sdk.datasets import open_frames
from edgecal.sdk.datasets.options import LabelOptions
from edgecal.sdk.demo.scenes import write_scenes


def each(pattern, content, train="train", val="val"):
    """For the training images a and b, and the validation image c."""
    return {
        pattern.format(split=split, stem=stem): content
        for split, stem in ((train, "a"), (train, "b"), (val, "c"))
    }


YOLO = each("images/{split}/{stem}.jpg", IMAGE) | each("labels/{split}/{stem}.txt", YOLO_ROW)
LISTS = {
    "ImageSets/Main/train.txt": "a\nb\n",
    "ImageSets/Main/val.txt": "c\r\n",
    "ImageSets/Main/dog_val.txt": "a -1",
}
DARKNET = each("obj_{split}_data/{stem}.jpg", IMAGE, val="valid") | each(
    "obj_{split}_data/{stem}.txt", YOLO_ROW, val="valid"
)
LAYOUTS = {
    "Ultralytics": YOLO | {"data.yaml": "train: images/train\nval: images/val\ntest:\n" + NAMES},
    "a stale root": {f"data/{name}": x for name, x in YOLO.items()}
    | {"config.yaml": "path: /home/me/data\ntrain: images/train\nval: images/val\n" + NAMES},
    "stale Windows paths": YOLO
    | {"d.yml": "train: C:\\set\\Images\\train\nval: C:\\set\\Images\\val\n" + NAMES},
    "listed images": YOLO
    | {"d.yaml": "train: [images/train/a.jpg, images/train/b.jpg]\nval: [images/val/c.jpg]\n" + NAMES},
    "Roboflow YOLO": each("{split}/images/{stem}.jpg", IMAGE, val="valid")
    | each("{split}/labels/{stem}.txt", YOLO_ROW, val="valid")
    | {"data.yaml": "train: ../train/images\nval: ../valid/images\ntest: ../test/images\n" + NAMES},
    "CVAT Ultralytics": YOLO
    | {"data.yaml": "path: .\nTrain: Train.txt\nValidation: Validation.txt\n" + NAMES}
    | {
        "Train.txt": "data/images/train/a.jpg\ndata/images/train/b.jpg",
        "Validation.txt": "data/images/val/c.jpg",
    },
    "CVAT YOLO 1.1": DARKNET
    | {
        "obj.names": "person",
        "obj.data": "train = data/train.txt\nvalid = data/valid.txt\nnames = data/obj.names",
    }
    | {
        "train.txt": "data/obj_train_data/a.jpg\ndata/obj_train_data/b.jpg",
        "valid.txt": "data/obj_valid_data/c.jpg",
    },
    "LabelImg": each("Images/{split}/{stem}.jpg", IMAGE)
    | each("Labels/{split}/{stem}.txt", YOLO_ROW)
    | each("Labels/{split}/classes.txt", "person"),
    "VOC": each("JPEGImages/{stem}.jpg", IMAGE) | each("Annotations/{stem}.xml", voc()) | LISTS,
    "VOC by folders": each("{split}/images/{stem}.jpg", IMAGE) | each("{split}/annots/{stem}.xml", voc()),
    "COCO": each("{split}2017/{stem}.jpg", IMAGE)
    | {"annotations/instances_train2017.json": coco("a.jpg", "b.jpg")}
    | {
        "annotations/instances_val2017.json": coco("c.jpg"),
        "annotations/captions_val2017.json": coco() | {"images": [{}]},
    },
    "Roboflow COCO": each("{split}/{stem}.jpg", IMAGE, val="valid")
    | {"train/_annotations.coco.json": coco("a.jpg", "b.jpg"), "valid/_annotations.coco.json": coco("c.jpg")},
    "CVAT project": each("images/{split}/{stem}.jpg", IMAGE, "Train", "Validation")
    | {
        "annotations.xml": cvat(
            "".join(cvat_image(f"{x}.jpg", subset="Validation" if x == "c" else "Train") for x in "abc")
        )
    },
    "LabelMe": each("{split}/{stem}.jpg", IMAGE) | each("{split}/{stem}.json", labelme()),
    "Label Studio": each("images/{stem}.jpg", IMAGE)
    | {"train.json": [task("a.jpg"), task("b.jpg")], "val.json": [task("c.jpg")]},
    "KITTI": each("training/image_2/{stem}.png", IMAGE)
    | each("testing/image_2/{stem}.png", IMAGE)
    | each("training/label_2/{stem}.txt", KITTI_ROW)
    | {"ImageSets/train.txt": "a\nb", "ImageSets/val.txt": "c"},
}


def stems(data):
    assert all(row[1:] == ("person", BOX) for row in boxes(data)) and len(boxes(data)) == len(
        data.image_paths
    )
    return "".join(path.stem for path in data.image_paths)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_honours_or_refuses_a_split(tmp_path, layout):
    folder = write(tmp_path / "set", LAYOUTS[layout])
    data = sdk.read_dataset(folder)
    assert stems(data) == "c" and "--split" in data.notes[0]
    assert stems(sdk.read_dataset(folder, split="val")) == "c"
    assert stems(sdk.read_dataset(folder, split="train")) == "ab"
    with pytest.raises(EdgecalError, match="no split 'nonsense'"):
        sdk.read_dataset(folder, split="nonsense")
    archive = write_zip(tmp_path / "export.zip", {f"task 1/{name}": x for name, x in LAYOUTS[layout].items()})
    zipped = sdk.read_dataset(archive)
    assert stems(zipped) == "c" and archive in zipped.files


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_file_that_is_needed_is_listed(tmp_path, layout):
    data = read(tmp_path, LAYOUTS[layout])
    for file in [file for file in tmp_path.rglob("*") if file.is_file() and file not in data.files]:
        file.write_bytes(b"")
    assert sdk.read_dataset(tmp_path).digest() == data.digest()


def test_a_split_with_images_elsewhere(tmp_path):
    write(tmp_path / "photos", each("{split}/{stem}.jpg", IMAGE))
    write(
        tmp_path / "set",
        each("labels/{split}/{stem}.txt", YOLO_ROW) | {"d.yaml": "val: images/val\n" + NAMES},
    )
    for split, expected in ((None, "c"), ("val", "c"), ("train", "ab")):
        assert (
            stems(sdk.read_dataset(tmp_path / "set/d.yaml", images=tmp_path / "photos", split=split))
            == expected
        )


def test_one_file_takes_a_split_from_its_images_folders_or_refuses(tmp_path):
    files = each("{split}/{stem}.jpg", IMAGE) | {"x.json": coco("train/a.jpg", "train/b.jpg", "val/c.jpg")}
    assert stems(read(tmp_path / "1", files, "x.json", split="val")) == "c"
    with pytest.raises(EdgecalError, match="Cannot take the split 'val'"):
        read(tmp_path / "2", {"a.jpg": IMAGE, "x.json": coco("a.jpg")}, split="val")
    with pytest.raises(EdgecalError, match="--split says how to read"):
        open_frames(sdk.read_dataset(tmp_path / "2"), LabelOptions(split="val"))


def test_names_that_recur_between_splits_keep_their_own_image(tmp_path):
    files = {f"images/{split}/a.jpg": IMAGE for split in ("train", "val")}
    data = read(
        tmp_path, files | {f"annotations/instances_{split}.json": coco("a.jpg") for split in ("train", "val")}
    )
    assert data.image_paths == (tmp_path / "images/val/a.jpg",)


@pytest.mark.parametrize(
    ("suffix", "content"), [("xml", voc()), ("json", labelme(imagePath="")), ("txt", KITTI_ROW)]
)
def test_what_is_passed_over_is_counted_and_named(tmp_path, suffix, content):
    data = read(
        tmp_path, {"a.jpg": IMAGE, "bare.jpg": IMAGE, f"a.{suffix}": content, f"gone.{suffix}": content}
    )
    assert stems(data) == "a"
    assert "missing (1): gone." in data.notes[0] and "do not mention (1): bare.jpg" in data.notes[1]


@pytest.mark.parametrize(("name", "notes"), [("labels", 1), ("instances_val2017", 0)])
def test_another_splits_images_are_not_worth_a_note(tmp_path, name, notes):
    write_scenes(tmp_path / "other.json", range(2))
    assert len(sdk.read_dataset(write_scenes(tmp_path / f"{name}.json", range(2, 4))).notes) == notes


def test_yolo_names_what_has_no_partner(tmp_path):
    files = {"images/a.jpg": IMAGE, "images/bare.jpg": IMAGE, "images/b.heic": b"?", "classes.txt": "person"}
    notes = read(tmp_path, files | {"labels/a.txt": YOLO_ROW, "labels/b.txt": YOLO_ROW}).notes
    assert "(1): images/bare.jpg" in notes[0] and "(1): labels/b.txt" in notes[1]


def test_avif_images_keep_their_labels(tmp_path):
    pytest.importorskip("PIL._avif")
    assert stems(read(tmp_path, {"a.avif": IMAGE, "a.txt": YOLO_ROW, "classes.txt": "person"})) == "a"


@pytest.mark.parametrize(
    "stray",
    [
        {"0.xml": voc()},
        {"1.xml": voc()[:40]},
        {"notes.xml": "<notes/>"},
        {"0.json": labelme()},
        {"other.json": coco("elsewhere.jpg")},
        {"one.json": coco("0.jpg")},
        {"settings.json": "{"},
        {"metadata.yaml": NAMES},
        {"broken.yaml": "names: ["},
        {"train.yaml": "val: images/val\n" + NAMES},
    ],
    ids=lambda stray: next(iter(stray)),
)
@pytest.mark.parametrize("need_labels", [True, False])
def test_a_stray_file_costs_no_image(tmp_path, stray, need_labels, caplog):
    frames, data = open_frames(
        write(tmp_path, {f"{n}.jpg": IMAGE for n in range(10)} | stray), LabelOptions(), need_labels
    )
    assert frames.count == 10 and data is None
    assert not need_labels or next(iter(stray)) in caplog.text


def test_a_yaml_file_of_aliases_is_refused(tmp_path):
    levels = "".join(f"k{n}: &k{n} [{', '.join([f'*k{n - 1}'] * 9)}]\n" for n in range(1, 10))
    with pytest.raises(EdgecalError, match="aliases"):
        read(tmp_path, {"data.yaml": f"k0: &k0 [a]\n{levels}val: *k9\n{NAMES}"}, "data.yaml")


@pytest.mark.parametrize("name", ["../out.txt", "a/../../out.txt", "..\\out.txt", "C:/out.txt"])
def test_a_zip_that_leads_out_of_its_folder_is_refused(tmp_path, name):
    with pytest.raises(EdgecalError, match="leads out of its folder"):
        sdk.read_dataset(write_zip(tmp_path / "x.zip", {name: "0"}))


def test_a_zip_that_expands_hugely_or_is_cut_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "x.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("labels.json", bytes(65 << 20))
    with pytest.raises(EdgecalError, match="would expand"):
        sdk.read_dataset(tmp_path / "x.zip")
    (tmp_path / "x.zip").write_bytes((tmp_path / "x.zip").read_bytes()[:-30])
    with pytest.raises(EdgecalError, match="not a whole zip file"):
        sdk.read_dataset(tmp_path / "x.zip")


def test_a_zip_without_images_finds_them_beside_it(tmp_path):
    archive = write_zip(tmp_path / "job.zip", {"annotations.xml": cvat(cvat_image("a.jpg"))})
    with pytest.raises(EdgecalError, match=r"job\.zip/annotations\.xml.*--images"):
        sdk.read_dataset(archive)
    write(tmp_path, {"images/a.jpg": IMAGE})
    assert stems(sdk.read_dataset(archive)) == "a"


def test_a_data_set_made_of_links(tmp_path):
    store = write(tmp_path / "store", LAYOUTS["VOC"])
    (tmp_path / "set").mkdir()
    for name in ("JPEGImages", "Annotations", "ImageSets"):
        (tmp_path / "set" / name).symlink_to(store / name)
    (tmp_path / "set/again").symlink_to(tmp_path / "set")
    assert stems(sdk.read_dataset(tmp_path / "set")) == "c"


def test_an_emptied_file_and_a_nameless_class_are_named(tmp_path):
    data = read(tmp_path / "1", {"a.jpg": IMAGE, "a.xml": voc(), "b.jpg": IMAGE, "b.xml": ""})
    assert "not Pascal VOC (1): b.xml" in data.notes[-1]
    data = read(tmp_path / "2", {"a.jpg": IMAGE, "a.txt": YOLO_ROW, "data.yaml": "names: {1: dog}"})
    assert "no name (1): class 0 in a.jpg" in data.notes[0]
