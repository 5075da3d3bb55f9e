"""Pascal VOC: one XML file per image."""

from pathlib import Path
from xml.etree.ElementTree import Element, ParseError

import numpy as np
from defusedxml import DefusedXmlException, ElementTree

from edgecal.runtime.common.files import read_bytes
from edgecal.runtime.errors import EdgecalError
from edgecal.sdk.datasets.dataset import Dataset, make_labels

_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def read_voc(files: list[Path], name: str) -> Dataset:
    image_names, sizes, objects = [], [], []
    for image, file in enumerate(files):
        root = _parse(file)
        # Renamed images leave <filename> stale, while the XML file is always renamed with its image.
        stated = Path((root.findtext("filename") or "").strip().replace("\\", "/"))
        image_names.append(file.stem + (stated.suffix or ".jpg"))
        sizes.append([_number(root, f"size/{side}", file, 0) for side in ("width", "height")])
        for entry in root.findall("object"):
            if not (label := (entry.findtext("name") or "").strip()):
                raise EdgecalError(f"{file} has an <object> without a <name>.")
            corners = [_number(entry, f"bndbox/{corner}", file) for corner in _CORNERS]
            difficult = (entry.findtext("difficult") or "").strip().lower() in ("1", "true")
            objects.append((image, label, corners, difficult))
    names = tuple(sorted({label for _, label, _, _ in objects}))
    number = {label: index for index, label in enumerate(names)}
    rows = [(image, number[label], x1, y1, x2, y2, hard) for image, label, (x1, y1, x2, y2), hard in objects]
    return Dataset(
        name=name,
        class_names=names,
        class_ids=names,
        image_ids=tuple(file.stem for file in files),
        image_names=tuple(image_names),
        image_sizes=np.array(sizes).clip(0).astype(np.int32),
        labels=make_labels(rows, len(names), name),
    )


def _parse(file: Path) -> Element:
    try:
        root = ElementTree.fromstring(read_bytes(file, "annotation file"))
    except DefusedXmlException as error:
        raise EdgecalError(f"{file} declares XML entities, which annotation files never need.") from error
    except (ParseError, ValueError, LookupError) as error:
        raise EdgecalError(f"{file} is not valid XML: {error}.") from error
    if root.tag != "annotation":
        raise EdgecalError(f"{file} is not a Pascal VOC file: expected <annotation>, got <{root.tag}>.")
    return root


def _number(parent: Element, path: str, file: Path, default: float | None = None) -> float:
    text = (parent.findtext(path) or "").strip()
    try:
        value = float(text) if text or default is None else default
        if not abs(value) < 1e9:
            raise ValueError(text)
    except ValueError as error:
        raise EdgecalError(f"{file}: expected a number in <{path}>; got {text!r}.") from error
    return value
