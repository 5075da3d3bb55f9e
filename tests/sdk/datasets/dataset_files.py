"""Small data sets, written out from a mapping of file names to contents."""

import io
import json
import zipfile

from PIL import Image

from edgecal import sdk

BOX = [20, 20, 80, 80]
YOLO_ROW = "0 0.25 0.5 0.3 0.6\n"
NAMES = "names:\n  0: person\n  1: dog\n"
KITTI_ROW = "person 0.00 0 -1.50 20.00 20.00 80.00 80.00 1.50 1.60 3.90 1.00 1.70 20.00 -1.50\n"
IMAGE = object()


def content_of(name, content):
    if content is IMAGE:
        picture = io.BytesIO()
        Image.new("RGB", (200, 100)).save(
            picture, {"jpg": "JPEG"}.get(name[-3:].lower(), name.rpartition(".")[2])
        )
        return picture.getvalue()
    if isinstance(content, bytes):
        return content
    return (content if isinstance(content, str) else json.dumps(content)).encode()


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content_of(name, content))
    return folder


def write_zip(path, files):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content_of(name, content))
    return path


def read(folder, files, name="", **options):
    return sdk.read_dataset(write(folder, files) / name, **options)


def boxes(data):
    """Each box as its image's stem, its class and its corners."""
    labels = data.labels
    rows = zip(labels.image, labels.class_id, labels.xyxy.round(2).tolist(), strict=True)
    return [(data.image_paths[image].stem, data.class_names[c], xyxy) for image, c, xyxy in rows]


def voc(corners=BOX, filename="old.png"):
    sides = "".join(
        f"<{tag}>{x}</{tag}>" for tag, x in zip(("xmin", "ymin", "xmax", "ymax"), corners, strict=True)
    )
    return (
        f"<annotation><filename>{filename}</filename>"
        f"<object><name>person</name><bndbox>{sides}</bndbox></object></annotation>"
    )


def coco(*names, bbox=(20, 20, 60, 60)):
    return {
        "images": [{"id": i, "file_name": name, "width": 200, "height": 100} for i, name in enumerate(names)],
        "annotations": [{"image_id": i, "category_id": 1, "bbox": bbox} for i in range(len(names))],
        "categories": [{"id": 1, "name": "person"}],
    }


def cvat(images):
    labels = "<labels><label><name>person</name></label><label><name>dog</name></label></labels>"
    return f"<annotations><version>1.1</version><meta><task>{labels}</task></meta>{images}</annotations>"


def cvat_image(name, shapes='<box label="person" xtl="20" ytl="20" xbr="80" ybr="80"/>', subset="default"):
    return f'<image name="{name}" subset="{subset}" width="200" height="100">{shapes}</image>'


def labelme(*shapes, **fields):
    shapes = shapes or [{"label": "person", "shape_type": "rectangle", "points": [[80, 20], [20, 80]]}]
    return {"shapes": shapes, "imagePath": "..\\old\\a.jpg", "imageWidth": 200, "imageHeight": 100} | fields


def region(**value):
    value = value or {"x": 10, "y": 20, "width": 30, "height": 60, "rectanglelabels": ["person"]}
    return {"from_name": "label", "original_width": 200, "original_height": 100, "value": value}


def task(image, *regions):
    return {
        "annotations": [{"result": regions or [region()], "was_cancelled": False}],
        "data": {"image": image},
    }
