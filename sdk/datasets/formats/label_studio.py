"""Label Studio's own JSON and JSON-MIN. Coordinates are percentages of the image's size."""

import re
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote

import msgspec

from edgecal.runtime.common.files import decode_json
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.frames.images import IMAGE_SUFFIXES
from edgecal.sdk.datasets.boxes import Corners, around, turned_ellipse, turned_rectangle
from edgecal.sdk.datasets.formats.common import file_of_split
from edgecal.sdk.datasets.reading import Entry, Listing, Reading, Shape

_LABEL_KEYS = ("rectanglelabels", "polygonlabels", "ellipselabels", "brushlabels", "keypointlabels", "labels")
_SIGNS = re.compile(
    rf'"({"|".join(_LABEL_KEYS[:-1])}|was_cancelled|annotation_id|file_upload|from_name)"\s*:'
)
_WHOLE = 100.0


class _Value(msgspec.Struct):
    x: float = 0
    y: float = 0
    width: float | None = None
    height: float | None = None
    rotation: float | None = 0
    radius_x: float | None = msgspec.field(default=None, name="radiusX")
    radius_y: float | None = msgspec.field(default=None, name="radiusY")
    points: list[tuple[float, float]] = []


class _Region(msgspec.Struct):
    value: dict[str, Any] = {}
    original_width: float | None = None
    original_height: float | None = None


class _Annotation(msgspec.Struct):
    result: list[_Region] = []
    was_cancelled: bool = False
    ground_truth: bool = False
    updated_at: str | None = None


class _Task(msgspec.Struct):
    data: dict[str, Any]
    annotations: list[_Annotation] = []
    completions: list[_Annotation] = []
    """The name of `annotations` before version 1."""


def recognises(file: Path, start: str) -> bool:
    return file.suffix.lower() == ".json" and _SIGNS.search(start) is not None


def read(files: list[Path], reading: Reading) -> Listing:
    file, split = file_of_split(files, reading)
    what = f"The Label Studio file {file}"
    text = reading.text(file, "labels file")
    # One task may stand alone, as the API gives it.
    rows = decode_json(f"[{text}]" if text.lstrip().startswith("{") else text, list[dict[str, Any]], what)
    listing = Listing(f"{file.resolve().parent.name}/{file.stem}", in_shares=True)
    # JSON-MIN repeats a task for each of its annotations, so those are gathered by image.
    by_image: dict[str, list[_Annotation]] = {}
    try:
        for row in rows:
            task = msgspec.convert(row if "data" in row else _from_minimal(row), _Task, strict=False)
            done = [entry for entry in task.annotations + task.completions if not entry.was_cancelled]
            by_image.setdefault(_image_name(task.data, file), []).extend(done)
        for name, done in by_image.items():
            if done:
                regions = max(
                    reversed(done), key=lambda entry: (entry.ground_truth, entry.updated_at or "")
                ).result
                sizes = ((region.original_width or 0, region.original_height or 0) for region in regions)
                size = next((size for size in sizes if all(size)), (0, 0))
                shapes = [shape for region in regions for shape in _shapes(region.value, size)]
                listing.add(Entry(name, file, size, split=split), shapes)
    except msgspec.ValidationError as error:
        raise EdgecalError(f"{what} is not valid: {error}.") from error
    if by_image and not listing.entries:
        raise EdgecalError(f"{what} holds no submitted annotation. Predictions and drafts are not labels.")
    reading.pass_over(
        "tasks that are skipped or not annotated", [name for name, done in by_image.items() if not done]
    )
    reading.pass_over(
        "all but the ground truth, or else the latest, of several annotations of a task",
        [name for name, done in by_image.items() if len(done) > 1],
    )
    return listing


def _from_minimal(row: dict[str, Any]) -> dict[str, Any]:
    """JSON-MIN has the task's data and its regions side by side, under the project's own names."""
    values = [
        item for field in row.values() if isinstance(field, list) for item in field if isinstance(item, dict)
    ]
    result = [value | {"value": value} for value in values]
    is_done = bool(result or row.get("annotation_id"))
    return {
        "data": row,
        "annotations": [{"result": result, "updated_at": row.get("updated_at")}] if is_done else [],
    }


def _image_name(data: dict[str, Any], file: Path) -> str:
    """The path in an address such as /data/upload/1/NAME or /data/local-files/?d=NAME. Nothing is fetched."""
    names = {}
    for key, address in data.items():
        if isinstance(address, str):
            path, _, query = address.partition("?")
            local = parse_qs(query).get("d")
            names[key] = local[0] if local else unquote(path.split("://")[-1])
    images = (name for name in names.values() if Path(name).suffix.lower() in IMAGE_SUFFIXES)
    if not (name := names.get("image") or next(images, None)):
        raise EdgecalError(
            f"{file} has a task without an image: its data has {', '.join(data) or 'nothing'}."
        )
    return name


def _shapes(value: dict[str, Any], size: tuple[float, float]) -> list[Shape]:
    """A region that has its labels apart comes twice, and only the copy with the labels gives shapes."""
    labels = msgspec.convert(next((value[key] for key in _LABEL_KEYS if key in value), []), list[str])
    corners = _corners(msgspec.convert(value, _Value, strict=False), size) if labels else None
    return [Shape(label.strip(), corners) for label in labels]


def _corners(value: _Value, size: tuple[float, float]) -> Corners | None:
    """As shares. A shape is turned in pixels, since percentages of a width and of a height differ."""
    width, height = size if all(size) else (1.0, 1.0)
    across, down, degrees = width / _WHOLE, height / _WHOLE, value.rotation or 0
    x, y = value.x * across, value.y * down
    if len(value.points) > 1:
        box = around([side for point in value.points for side in (point[0] * across, point[1] * down)])
    elif value.radius_x is not None and value.radius_y is not None:
        box = turned_ellipse(x, y, value.radius_x * across, value.radius_y * down, degrees)
    elif value.width is not None and value.height is not None:
        box = turned_rectangle((x, y, x + value.width * across, y + value.height * down), degrees, (x, y))
    else:
        return None
    return box[0] / width, box[1] / height, box[2] / width, box[3] / height
