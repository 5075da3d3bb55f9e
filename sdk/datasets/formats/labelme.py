"""LabelMe, AnyLabeling and X-AnyLabeling: one JSON file per image."""

import math
import re
from pathlib import Path

import msgspec

from edgecal.runtime.common.files import decode_json
from edgecal.sdk.datasets.archives import scratch_folder
from edgecal.sdk.datasets.boxes import around, turned_ellipse
from edgecal.sdk.datasets.formats.common import entries_beside, name_image
from edgecal.sdk.datasets.reading import Listing, Reading, Shape

_WITHOUT_AREA = ("point", "points", "line", "linestrip")


class _Shape(msgspec.Struct, gc=False):
    label: str
    points: list[tuple[float, float]]
    shape_type: str | None = None
    group_id: int | str | None = None
    difficult: bool | None = False


class _Document(msgspec.Struct, rename="camel"):
    shapes: list[_Shape]
    image_path: str | None = None
    image_data: msgspec.Raw = msgspec.Raw(b"null")
    image_width: float | None = None
    image_height: float | None = None


def recognises(file: Path, start: str) -> bool:
    return (
        file.suffix.lower() == ".json" and re.search(r'"(shapes|imagePath|imageData)"\s*:', start) is not None
    )


def read(files: list[Path], reading: Reading) -> Listing:
    listing = Listing(reading.name, images_may_lack=True)
    scratch = None
    for entry in entries_beside(reading.choose_files(files), reading):
        file, what = entry.source, f"The LabelMe file {entry.source}"
        document = decode_json(reading.text(file, "labels file"), _Document, what)
        name_image(entry, document.image_path or "")
        entry.size = (document.image_width or 0, document.image_height or 0)
        entry.path = reading.find(entry)
        # By default LabelMe keeps a copy of the image in the file, so people pass on the JSON alone.
        if entry.path is None and (copy := _embedded_image(document, what)):
            scratch = scratch or scratch_folder()
            entry.path = scratch / f"{len(listing.entries)}.jpg"
            entry.path.write_bytes(copy)
        listing.add(entry, map(_shape, document.shapes))
    return listing


def _embedded_image(document: _Document, what: str) -> bytes:
    text = bytes(document.image_data)
    return b"" if text == b"null" else decode_json(text, bytes, what)


def _shape(shape: _Shape) -> Shape:
    kind, points = shape.shape_type or "polygon", shape.points
    if kind in _WITHOUT_AREA or len(points) < 2:
        corners = None
    elif kind == "circle":
        radius = math.dist(points[0], points[1])
        corners = turned_ellipse(*points[0], radius, radius)
    else:
        # A rectangle has two corners in LabelMe and four in X-AnyLabeling; a mask has those of its box.
        corners = around([value for point in points for value in point])
    return Shape(
        shape.label.strip(), corners, bool(shape.difficult), kind in ("polygon", "mask"), shape.group_id
    )
