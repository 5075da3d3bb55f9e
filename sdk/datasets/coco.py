"""COCO JSON, with its Roboflow and LVIS dialects."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np

from edgecal.runtime.common.files import decode_json, read_text
from edgecal.runtime.errors import EdgecalError
from edgecal.sdk.datasets.dataset import Dataset, Id, id_key, make_labels

AnyId = int | float | str


class _Image(msgspec.Struct):
    id: AnyId
    file_name: str = ""
    coco_url: str | None = None
    width: float | None = None
    height: float | None = None
    neg_category_ids: list[AnyId] | None = None
    not_exhaustive_category_ids: list[AnyId] = []


class _Annotation(msgspec.Struct, gc=False):
    image_id: AnyId
    category_id: AnyId
    bbox: tuple[float, float, float, float]
    # Tables that pass through pandas turn these into 0.0 and 1.0.
    iscrowd: bool | float | None = False
    ignore: bool | float | None = False


class _Category(msgspec.Struct):
    id: AnyId
    name: str
    supercategory: str | None = None


class _Document(msgspec.Struct):
    images: list[_Image]
    categories: list[_Category]
    annotations: list[_Annotation] = []


def read_coco(path: Path) -> Dataset:
    document = decode_json(read_text(path, "labels file"), _Document, f"The COCO labels file {path}")
    used = {id_key(box.category_id) for box in document.annotations}
    # Roboflow adds a parent category without boxes, often named like its only child.
    parents = {category.supercategory for category in document.categories}
    categories = [
        c
        for c in document.categories
        if id_key(c.id) in used or c.supercategory != "none" or c.name not in parents
    ]
    image_of = _numbered([image.id for image in document.images], "image", path)
    class_of = _numbered([category.id for category in categories], "category", path)

    def pairs(lists: list[list[AnyId]]) -> np.ndarray:
        found = [(i, class_of[id_key(id_)]) for i, ids in enumerate(lists) for id_ in ids]
        return np.array(found, np.int32).reshape(-1, 2)

    try:
        rows = []
        for box in document.annotations:
            x, y, width, height = box.bbox
            place = image_of[id_key(box.image_id)], class_of[id_key(box.category_id)]
            rows.append((*place, x, y, x + width, y + height, bool(box.iscrowd or box.ignore)))
        labels = make_labels(rows, len(categories), str(path))
        if any(image.neg_category_ids is not None for image in document.images):
            absent = pairs([image.neg_category_ids or [] for image in document.images])
            labels = replace(
                labels,
                checked=np.vstack([absent, np.column_stack([labels.image, labels.class_id])]),
                partial=pairs([image.not_exhaustive_category_ids for image in document.images]),
            )
    except KeyError as error:
        raise EdgecalError(
            f"{path} refers to the image or category id {error}, which it does not list."
        ) from error
    sizes = np.array([(image.width or 0, image.height or 0) for image in document.images]).reshape(-1, 2)
    if not ((sizes >= 0) & (sizes < 2**31)).all():
        raise EdgecalError(f"{path} gives an image a width or height that is negative or absurd.")
    return Dataset(
        name=f"{path.resolve().parent.name}/{path.stem}",
        class_names=tuple(category.name for category in categories),
        class_ids=tuple(_as_written(category.id) for category in categories),
        image_ids=tuple(_as_written(image.id) for image in document.images),
        # LVIS names an image only by its address, whose last two parts are the folder and the file.
        image_names=tuple(
            i.file_name or "/".join((i.coco_url or "").split("/")[-2:]) for i in document.images
        ),
        image_sizes=sizes.astype(np.int32),
        labels=labels,
    )


def _as_written(id_: AnyId) -> Id:
    return id_key(id_) if isinstance(id_, float) else id_


def _numbered(ids: Sequence[AnyId], kind: str, path: Path) -> dict[Id, int]:
    numbers: dict[Id, int] = {}
    for number, id_ in enumerate(ids):
        if numbers.setdefault(id_key(id_), number) != number:
            raise EdgecalError(f"{path} uses the {kind} id {id_!r} twice. Give each {kind} its own.")
    return numbers
