"""COCO JSON, with its Roboflow and LVIS dialects."""

import re
from collections.abc import Sequence
from pathlib import Path

import msgspec

from edgecal.runtime.common.files import decode_json
from edgecal.runtime.errors import EdgecalError
from edgecal.sdk.datasets.boxes import around
from edgecal.sdk.datasets.dataset import Id, id_key
from edgecal.sdk.datasets.formats.common import file_of_split
from edgecal.sdk.datasets.reading import Entry, Listing, Reading

AnyId = int | float | str
# The COCO data set keeps these beside its boxes, for the same images.
_OTHER_TASKS = ("captions_", "person_keypoints_", "stuff_", "panoptic_", "image_info_")


class _Image(msgspec.Struct):
    id: AnyId
    file_name: str | None = None
    coco_url: str | None = None
    width: float | None = None
    height: float | None = None
    neg_category_ids: list[AnyId] | None = None
    not_exhaustive_category_ids: list[AnyId] = []


class _Annotation(msgspec.Struct, gc=False):
    image_id: AnyId
    category_id: AnyId
    bbox: tuple[float, ...] | None = None
    segmentation: msgspec.Raw = msgspec.Raw(b"null")
    # Tables that pass through pandas turn these into 0.0 and 1.0.
    iscrowd: bool | float | None = False
    ignore: bool | float | None = False


class _Category(msgspec.Struct):
    id: AnyId
    name: str | int
    supercategory: str | None = None


class _Document(msgspec.Struct):
    images: list[_Image]
    categories: list[_Category]
    annotations: list[_Annotation] = []


def recognises(file: Path, start: str) -> bool:
    lists_records = re.search(r'"(images|annotations|categories|licenses)"\s*:\s*\[\s*\{', start)
    # Label Studio's YOLO export lists its categories in notes.json.
    return (
        file.suffix.lower() == ".json"
        and file.name != "notes.json"
        and start.startswith("{")
        and lists_records is not None
    )


def is_results(start: str) -> bool:
    return start.startswith("[") and '"score"' in start and '"image_id"' in start


def read(files: list[Path], reading: Reading) -> Listing:
    boxed = [file for file in files if not file.name.startswith(_OTHER_TASKS)]
    file, split = file_of_split(boxed or files, reading)
    document = decode_json(reading.text(file, "labels file"), _Document, f"The COCO labels file {file}")
    used = {id_key(box.category_id) for box in document.annotations}
    # Roboflow adds a parent category without boxes, often named like its only child.
    parents = {category.supercategory for category in document.categories}
    categories = [
        category
        for category in document.categories
        if id_key(category.id) in used or category.supercategory != "none" or category.name not in parents
    ]
    class_of = _numbered([category.id for category in categories], "category", file)
    listing = Listing(
        f"{file.resolve().parent.name}/{file.stem}",
        box_format="xywh",
        class_names={id_: str(categories[index].name) for id_, index in class_of.items()},
        class_ids=tuple(_as_written(category.id) for category in categories),
        has_ids=True,
    )
    for image in document.images:
        # LVIS names an image only by its address, whose last two parts are the folder and the file.
        name = image.file_name or "/".join((image.coco_url or "").split("/")[-2:])
        size = (image.width or 0, image.height or 0)
        listing.entries.append(Entry(name, file, size, _as_written(image.id), split))
    _add_boxes(listing, document, file, reading)
    if any(image.neg_category_ids is not None for image in document.images):
        listing.absent = _pairs([image.neg_category_ids or [] for image in document.images])
        listing.partial = _pairs([image.not_exhaustive_category_ids for image in document.images])
    return listing


def _add_boxes(listing: Listing, document: _Document, file: Path, reading: Reading) -> None:
    image_of = _numbered([image.id for image in document.images], "image", file)
    strays = []
    for annotation in document.annotations:
        image, class_id = image_of.get(id_key(annotation.image_id)), id_key(annotation.category_id)
        box = annotation.bbox or _box_of_polygons(annotation.segmentation)
        if image is None:
            strays.append(f"image id {annotation.image_id!r}")
        elif not box:
            listing.unboxed.append((image, class_id))
        elif len(box) != 4:
            raise EdgecalError(f"{file} has the bbox {list(box)[:8]}. Expected four numbers.")
        else:
            listing.boxes.append((image, class_id, *box, bool(annotation.iscrowd or annotation.ignore)))
    if strays and not listing.boxes:
        raise EdgecalError(f"{file} has boxes only on images that it does not list, such as the {strays[0]}.")
    reading.pass_over("boxes on images that the labels do not list", strays)


def _box_of_polygons(segmentation: msgspec.Raw) -> tuple[float, ...]:
    try:
        polygons = msgspec.json.decode(segmentation, type=list[list[float]])
    except msgspec.ValidationError:
        return ()
    if len(points := [value for polygon in polygons for value in polygon]) < 4:
        return ()
    left, top, right, bottom = around(points)
    return left, top, right - left, bottom - top


def _pairs(ids_by_image: list[list[AnyId]]) -> list[tuple[int, Id]]:
    return [(image, id_key(id_)) for image, ids in enumerate(ids_by_image) for id_ in ids]


def _as_written(id_: AnyId) -> Id:
    return id_key(id_) if isinstance(id_, float) else id_


def _numbered(ids: Sequence[AnyId], kind: str, path: Path) -> dict[Id, int]:
    numbers: dict[Id, int] = {}
    for number, id_ in enumerate(ids):
        if numbers.setdefault(id_key(id_), number) != number:
            raise EdgecalError(f"{path} uses the {kind} id {id_!r} twice. Give each {kind} its own.")
    return numbers
