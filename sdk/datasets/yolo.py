"""YOLO data sets: one text file of relative boxes per image, and the class names beside them."""

import math
from pathlib import Path

import numpy as np
import yaml

from edgecal.runtime.common.files import read_text
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.frames.images import read_header
from edgecal.runtime.frames.sources import list_images
from edgecal.sdk.datasets.dataset import Dataset, make_labels

NAME_FILES = ("classes.txt", "obj.names", "classes.names", "labels/classes.txt")
# Calibration needs images that the detector was not trained on, so `train` comes last.
_SPLITS = ("val", "valid", "test", "train")
# Labelling tools let boxes stick out of the frame a little.
_SLACK = 0.5


def read_yaml(path: Path, split: str | None, images: Path | None) -> Dataset:
    try:
        # The base loader keeps every value as text, so that a class named "no" or "007" stays so.
        document = yaml.load(read_text(path, "data set file"), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise EdgecalError(f"{path} is not valid YAML: {error}") from error
    if not isinstance(document, dict) or not isinstance(document.get("names"), dict | list):
        raise EdgecalError(f"{path} has no 'names', so it does not describe a YOLO data set.")
    names = _class_names(document["names"], path)
    if images is not None:
        return read_folder(path.parent, names, list_images(images), path.stem)
    stated = Path(str(document.get("path") or "."))
    roots = [path.parent / stated, path.parent, path.parent.parent / stated]
    for key in [split] if split else _SPLITS:
        entries = document.get(key) or []
        found = [
            _images_of(str(entry), roots) for entry in (entries if isinstance(entries, list) else [entries])
        ]
        if found and all(found):
            note = f"Using the '{key}' images of {path.name}."
            if key == "train":
                note += " If the detector was trained on them, the fit will overstate probabilities."
            return read_folder(
                path.parent, names, [image for part in found for image in part], path.stem, (note,)
            )
    raise EdgecalError(
        f"Cannot find the images that {path} lists under {split or ', '.join(_SPLITS)}. "
        "Name their folder with --images."
    )


def read_names_file(path: Path) -> tuple[str, ...]:
    return tuple(line.strip() for line in read_text(path, "class list").strip().splitlines())


def read_folder(
    root: Path, names: tuple[str, ...], paths: list[Path], name: str, notes: tuple[str, ...] = ()
) -> Dataset:
    if not names:
        raise EdgecalError(f"The class list of the data set in {root} is empty.")
    sizes = np.array([read_header(path).size for path in paths], np.int32).reshape(-1, 2)
    files = [_label_file(path, root) for path in paths]
    if not any(files):
        raise EdgecalError(
            f"None of the {len(paths)} images under {root} has a .txt file, in 'labels' or beside it."
        )
    rows = []
    for image, file in enumerate(files):
        for number, line in enumerate(read_text(file, "labels file").splitlines() if file else (), 1):
            if line.strip():
                class_id, corners = _parse(line, len(names), f"{file}, line {number}")
                x1, y1, x2, y2 = (corners * np.tile(sizes[image], 2)).tolist()
                rows.append((image, class_id, x1, y1, x2, y2, False))
    if bare := files.count(None):
        notes += (f"{bare} of {len(paths)} images have no labels file, and count as holding no objects.",)
    image_names = tuple(
        str(path.relative_to(root) if path.is_relative_to(root) else path.name) for path in paths
    )
    return Dataset(
        name=name,
        class_names=names,
        class_ids=tuple(range(len(names))),
        image_ids=image_names,
        image_names=image_names,
        image_sizes=sizes,
        labels=make_labels(rows, len(names), str(root)),
        image_paths=tuple(paths),
        notes=notes,
    )


def _class_names(names: dict | list, path: Path) -> tuple[str, ...]:
    by_id = dict(enumerate(names)) if isinstance(names, list) else names
    if not all(str(key).isdecimal() and len(str(key)) < 6 and isinstance(x, str) for key, x in by_id.items()):
        raise EdgecalError(f"The 'names' of {path} must be a list of names, or map class numbers to names.")
    by_number = {int(key): name for key, name in by_id.items()}
    return tuple(by_number.get(number, "") for number in range(max(by_number, default=-1) + 1))


def _images_of(entry: str, roots: list[Path]) -> list[Path]:
    entry = entry.replace("\\", "/")
    # Roboflow writes "../valid/images" for a folder that lies beside the file.
    for place in (root / part for part in (entry.removeprefix("../"), entry) for root in roots):
        if place.is_dir():
            return list_images(place)
        if place.is_file() and place.suffix == ".txt":
            lines = read_text(place, "image list").replace("\\", "/").splitlines()
            return [place.parent / line.strip() for line in lines if line.strip()]
    return []


def _label_file(image: Path, root: Path) -> Path | None:
    parts = list(image.absolute().with_suffix(".txt").parts)
    places = [Path(*parts)]
    if "images" in parts:
        parts[len(parts) - 1 - parts[::-1].index("images")] = "labels"
        places.insert(0, Path(*parts))
    return next((place for place in (*places, root / "labels" / parts[-1]) if place.is_file()), None)


def _parse(line: str, classes: int, where: str) -> tuple[int, np.ndarray]:
    """The class and relative corners of a box row or a polygon row."""
    try:
        class_id, *values = map(float, line.split())
    except ValueError as error:
        raise EdgecalError(
            f"{where}: expected numbers with spaces between; got {line.strip()[:60]!r}."
        ) from error
    if not (class_id.is_integer() and 0 <= class_id < classes):
        raise EdgecalError(
            f"{where}: the class must be a whole number from 0 to {classes - 1}; got {class_id:g}."
        )
    if len(values) != 4 and (len(values) < 6 or len(values) % 2):
        raise EdgecalError(
            f"{where}: expected a class and 4 numbers, or a polygon; got {len(values)} numbers."
        )
    if not all(math.isfinite(value) and -_SLACK <= value <= 1 + _SLACK for value in values):
        raise EdgecalError(
            f"{where}: coordinates must be shares of the image's size, from 0 to 1, not pixels."
        )
    points = np.reshape(values, (-1, 2))
    if len(points) == 2:
        return int(class_id), np.concatenate([points[0] - points[1] / 2, points[0] + points[1] / 2])
    return int(class_id), np.concatenate([points.min(axis=0), points.max(axis=0)])
