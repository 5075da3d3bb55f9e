"""Pascal VOC: one XML file per image. The LabelMe web tool's XML differs only in having polygons."""

import re
from pathlib import Path
from xml.etree.ElementTree import Element

from edgecal.runtime.errors import EdgecalError
from edgecal.sdk.datasets.boxes import around
from edgecal.sdk.datasets.formats.common import entries_beside, is_true, name_image, number, read_xml
from edgecal.sdk.datasets.reading import Listing, Reading, Shape


def recognises(file: Path, start: str) -> bool:
    return file.suffix.lower() == ".xml" and re.search(r"<annotation[\s>/]", start) is not None


def read(files: list[Path], reading: Reading) -> Listing:
    listing = Listing(reading.name, images_may_lack=True)
    for entry in entries_beside(reading.choose_files(files), reading):
        file, root = entry.source, read_xml(entry.source, reading)
        if root.tag != "annotation":
            raise EdgecalError(
                f"{file} is neither Pascal VOC's XML nor CVAT's: "
                f"expected <annotation> or <annotations>, got <{root.tag}>."
            )
        name_image(entry, (root.findtext("filename") or "").strip())
        width, height = (number(root.findtext(f"size/{s}"), f"<{s}>", file, 0) for s in ("width", "height"))
        entry.size = (max(width, 0), max(height, 0))
        objects = [element for element in root.findall("object") if not is_true(element.findtext("deleted"))]
        listing.add(entry, (_shape(element, file) for element in objects))
    return listing


def _shape(element: Element, file: Path) -> Shape:
    def numbers(parent: Element, *tags: str) -> list[float]:
        return [number(parent.findtext(tag), f"<{tag}>", file) for tag in tags]

    if not (label := (element.findtext("name") or "").strip()):
        raise EdgecalError(f"{file} has an <object> without a <name>.")
    difficult = is_true(element.findtext("difficult"))
    if (box := element.find("bndbox")) is not None:
        left, top, right, bottom = numbers(box, "xmin", "ymin", "xmax", "ymax")
        return Shape(label, (left, top, right, bottom), difficult)
    points = [value for point in element.findall("polygon/pt") for value in numbers(point, "x", "y")]
    if not points:
        raise EdgecalError(f"{file} has an <object>, {label!r}, without a <bndbox> or a <polygon>.")
    return Shape(label, around(points), difficult)
