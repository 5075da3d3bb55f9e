"""CVAT's own XML, "for images" and "for video"."""

import re
from collections import defaultdict
from pathlib import Path
from xml.etree.ElementTree import Element

from edgecal.runtime.errors import EdgecalError
from edgecal.sdk.datasets.boxes import Corners, around, turned_ellipse, turned_rectangle
from edgecal.sdk.datasets.formats.common import file_of_split, is_true, number, read_xml
from edgecal.sdk.datasets.reading import Entry, Listing, Reading, Shape

_IGNORING_ATTRIBUTES = ("difficult", "iscrowd", "is_crowd", "ignore")
_MOST_FRAMES = 1_000_000


def recognises(file: Path, start: str) -> bool:
    return file.suffix.lower() == ".xml" and re.search(r"<annotations[\s>]", start) is not None


def read(files: list[Path], reading: Reading) -> Listing:
    file, split = file_of_split(files, reading)
    root = read_xml(file, reading)
    listing = Listing(f"{file.resolve().parent.name}/{file.stem}")
    for label in root.iterfind("meta/*/labels/label"):
        # Tags and a skeleton's points are labels too, but never get a box.
        if label.findtext("type") not in ("tag", "points", "polyline", "skeleton"):
            name = (label.findtext("name") or "").strip()
            listing.class_names[name] = name
    if root.find("image") is None and root.find("track") is not None:
        _add_video(listing, root, file)
        return listing
    images = root.findall("image")
    subsets = {image.get("subset", "") for image in images}
    if len(subsets) > 1 or reading.options.split is not None:
        images = reading.choose(images, lambda image: (image.get("subset", ""),))
    for image in images:
        width, height = (
            number(image.get(side), f"an image's {side}", file, 0) for side in ("width", "height")
        )
        name, subset = image.get("name", ""), image.get("subset", "")
        # A project's export has a folder for each subset, and names may recur between them.
        entry = Entry(
            f"{subset}/{name}" if len(subsets) > 1 else name, file, (width, height), split=subset or split
        )
        listing.add(entry, (_shape(shape, shape, file) for shape in image if shape.tag != "tag"))
    return listing


def _add_video(listing: Listing, root: Element, file: Path) -> None:
    """The export states each track's shape in every frame, so nothing needs to be interpolated."""
    if len(root.findall("meta/project/tasks/task")) > 1:
        raise EdgecalError(f"{file} holds the tracks of several videos. Export it as 'CVAT for images 1.1'.")

    def stated(path: str) -> float:
        return number(root.findtext(f"meta//{path}"), f"<{path}>", file, 0)

    shapes: dict[int, list[Shape]] = defaultdict(list)
    for track in root.iterfind("track"):
        for shape in track:
            if not is_true(shape.get("outside")):
                shapes[int(number(shape.get("frame"), "a shape's frame", file))].append(
                    _shape(shape, track, file)
                )
    step = re.search(r"step=([1-9]\d{0,8})", root.findtext("meta//frame_filter") or "")
    frames = range(int(stated("start_frame")), int(stated("stop_frame")) + 1, int(step[1]) if step else 1)
    size = (stated("original_size/width"), stated("original_size/height"))
    # Frames that were deleted in CVAT are still within the stated range.
    listing.images_may_lack = True
    for frame in sorted({*frames[:_MOST_FRAMES], *shapes}):
        listing.add(Entry(f"frame_{frame:06d}.png", file, size), shapes[frame])


def _shape(shape: Element, owner: Element, file: Path) -> Shape:
    """`owner` has the label: the shape itself, or its track."""
    attributes = shape.iterfind("attribute")
    ignored = any(is_true(entry.text) for entry in attributes if entry.get("name") in _IGNORING_ATTRIBUTES)
    if not (label := owner.get("label", "").strip()):
        raise EdgecalError(f"{file} has a <{shape.tag}> without a label.")
    group = owner.get("group_id", "0")
    is_outline = shape.tag in ("polygon", "mask")
    return Shape(label, _corners(shape, file), ignored, is_outline, None if group == "0" else group)


def _corners(shape: Element, file: Path) -> Corners | None:
    def numbers(*names: str) -> list[float]:
        return [number(shape.get(name), f"the {name} of a <{shape.tag}>", file) for name in names]

    degrees = number(shape.get("rotation"), "a rotation", file, 0)
    if shape.tag == "box":
        left, top, right, bottom = numbers("xtl", "ytl", "xbr", "ybr")
        return turned_rectangle((left, top, right, bottom), degrees, ((left + right) / 2, (top + bottom) / 2))
    if shape.tag == "ellipse":
        x, y, radius_x, radius_y = numbers("cx", "cy", "rx", "ry")
        return turned_ellipse(x, y, radius_x, radius_y, degrees)
    if shape.tag == "mask":
        left, top, width, height = numbers("left", "top", "width", "height")
        return left, top, left + width, top + height
    if shape.tag == "polygon":
        points = [
            number(text, "a polygon's point", file) for text in re.split("[,;]", shape.get("points", ""))
        ]
        return around(points) if len(points) >= 4 else None
    if shape.tag == "cuboid":
        return around(
            numbers(*(f"{axis}{c}{face}" for face in "12" for c in ("tl", "tr", "bl", "br") for axis in "xy"))
        )
    return None
