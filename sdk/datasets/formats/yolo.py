"""YOLO data sets: a text file of relative boxes per image, as Ultralytics, Darknet, CVAT and others write."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.frames.images import IMAGE_SUFFIXES
from edgecal.runtime.frames.sources import list_images
from edgecal.sdk.datasets.boxes import around
from edgecal.sdk.datasets.dataset import NoLabels
from edgecal.sdk.datasets.formats.yolo_description import (
    NAME_FILES,
    Description,
    is_description,
    read_description,
)
from edgecal.sdk.datasets.locate import (
    IMAGE_FOLDER,
    LABEL_FOLDER,
    closest,
    file_key,
    in_other_splits,
    inside,
    path_parts,
    stem_keys,
)
from edgecal.sdk.datasets.reading import Entry, Listing, Reading
from edgecal.sdk.datasets.splits import innermost_split, matching_names, split_kind

_Row = tuple[int, int, list[float]]
"""The entry, the class and the other numbers of a line."""
_BOX_NUMBERS = 4
_VISIBILITIES = (0, 1, 2)


def recognises(file: Path, start: str) -> bool:
    return is_description(file, start)


def read(files: list[Path], reading: Reading) -> Listing:
    description = read_description(files, reading)
    images = _declared_images(description, reading) or _every_image(description, reading)
    label_files = _label_files(images, description, reading)
    listing = Listing(
        description.name,
        box_format="cxcywh",
        in_shares=True,
        class_names=dict(enumerate(description.class_names)),
        class_ids=tuple(range(len(description.class_names))),
    )
    rows: list[_Row] = []
    for image, file in zip(images, label_files, strict=True):
        lines = reading.text(file, "labels file").splitlines() if file else []
        for number, line in enumerate(lines, 1):
            if line.strip():
                rows.append((len(listing.entries), *_parse(line, f"{file}, line {number}")))
        name = inside(image, description.folder).as_posix()
        listing.entries.append(Entry(name, file or image, path=image))
    has_keypoints = description.has_keypoints or _are_keypoints([values for _, _, values in rows])
    for entry, class_id, values in rows:
        listing.boxes.append(
            (entry, class_id, *_box(values, has_keypoints, listing.entries[entry].source), False)
        )
    if extra := sum(len(values) == _BOX_NUMBERS + 1 for _, _, values in rows):
        reading.notes.append(
            f"Ignored a confidence or track number after the box (rows: {extra}). "
            "If a model wrote these labels, they need a review before they can judge one."
        )
    return listing


def _declared_images(description: Description, reading: Reading) -> list[Path]:
    """The images of a split that the description lists. With --images, none if they are not in there."""
    splits, wanted = description.splits, reading.options.split
    places = {key: [_resolve(entry, description, reading) for entry in splits[key]] for key in splits}
    present = [key for key in splits if any(places[key])]
    asked = sorted(matching_names(wanted, splits)) if wanted else list(splits)
    if not splits or (reading.finder.images is not None and not set(asked) & set(present)):
        return []
    keys = reading.choose(
        list(splits) if wanted or not present else present, lambda key: (key,), declared=True
    )
    images = []
    for key in keys:
        for entry, place in zip(splits[key], places[key], strict=True):
            if place is None or not (found := _images_at(place, reading)):
                raise (EdgecalError if present else NoLabels)(
                    f"Cannot find any images at {entry!r}, which {description.file} lists under {key!r}"
                    + (f" within {description.root!r}" if description.root else "")
                    + ". Name their folder with --images."
                )
            images += found
    if wanted is None:
        reading.pass_over(
            "splits that are listed but not there", [key for key in splits if key not in present]
        )
    trained = [splits[key] for key in splits if key not in keys and split_kind(key) == "train"]
    if any(splits[key] in trained for key in keys):
        reading.notes.append(f"{description.file.name} lists these same images for training.")
    return list(dict.fromkeys(images))


def _resolve(entry: str, description: Description, reading: Reading) -> Path | None:
    """Where a split's folder, list or image is. A stale path is right only from some folder on."""
    finder, folder = reading.finder, description.folder
    parts, root = path_parts(entry), path_parts(description.root)
    if finder.images is not None and not entry.lower().endswith(".txt"):
        starts: list[Path | None] = [finder.images]
    else:
        # Roboflow writes "../valid/images" for a folder that lies beside the file, so that comes first.
        stated = folder.joinpath(*root, *parts)
        if ".." not in parts and _exists(stated):
            return stated
        starts = [finder.follow(folder, root[first:]) for first in range(len(root) + 1)]
        starts += [folder.joinpath(*root), finder.follow(folder, ("..", *root))]
    # The split's own folder stays, lest another split's images pass for it.
    split = innermost_split(parts[:-1])
    last = parts.index(split) if split else max(len(parts) - 1, 0)
    ends = sorted((parts[first:] for first in range(last + 1)), key=lambda end: ".." in end)
    found = (finder.follow(start, end) for end in ends for start in starts if start is not None)
    return next(filter(None, found), None)


def _exists(path: Path) -> bool:
    try:
        return path.exists()
    except (OSError, ValueError):
        return False


def _images_at(place: Path, reading: Reading) -> list[Path]:
    if place.is_dir():
        return list_images(place)
    if place.suffix.lower() in IMAGE_SUFFIXES:
        return [place]
    images = []
    for line in reading.lines(place, "list of images"):
        if (image := reading.finder.image(line, place)) is None:
            raise EdgecalError(
                f"Cannot find the image {line[:200]!r} that {place} lists. "
                "Name the images' folder with --images."
            )
        images.append(image)
    return images


def _every_image(description: Description, reading: Reading) -> list[Path]:
    folder = reading.finder.images or description.folder
    if not (images := list_images(folder)):
        raise NoLabels(f"Cannot find the images of {description.file}. Name their folder with --images.")
    return reading.choose_files(images)


def _label_files(images: Sequence[Path], description: Description, reading: Reading) -> list[Path | None]:
    """Each image's file: in the folder that mirrors its own, or beside it, or else wherever its name is."""
    finder = reading.finder
    texts: dict[Path, dict[str, str]] = {}
    places: dict[Path, list[Path]] = {}
    for folder in dict.fromkeys(image.parent for image in images):
        places[folder] = [*finder.twins(folder, IMAGE_FOLDER, LABEL_FOLDER), folder]
        for place in places[folder]:
            texts[place] = {file_key(n[:-4]): n for n in finder.folder(place).files if _is_label_file(n)}

    def usual(image: Path) -> Path | None:
        key = file_key(image.stem)
        return next(
            (place / texts[place][key] for place in places[image.parent] if key in texts[place]), None
        )

    files = list(map(usual, images))
    if not any(files):
        files = _label_files_by_name(images, reading)
    if not any(files):
        raise NoLabels(
            f"None of the {len(images)} images of {description.file} has a .txt file of labels by its name."
        )
    if bare := [image for image, file in zip(images, files, strict=True) if file is None]:
        reading.note("Images without a labels file, which count as holding no objects", bare)
    with_image = {key for folder in places for key in finder.folder(folder).images}
    used = set(files)
    folders = {file.parent for file in files if file}
    beside = [
        folder / name for folder in folders for name in finder.folder(folder).files if _is_label_file(name)
    ]
    strays = [
        f for f in beside if f not in used and f not in reading.files and file_key(f.stem) not in with_image
    ]
    reading.pass_over("labels files whose image is missing or of an unknown type", sorted(strays))
    return files


def _label_files_by_name(images: Sequence[Path], reading: Reading) -> list[Path | None]:
    by_stem = defaultdict(list)
    for file in reading.nearby:
        for key in stem_keys(f"{file.stem}.jpg") if _is_label_file(file.name) else ():
            by_stem[key].append(file)
    files: list[Path | None] = []
    for image in images:
        own = inside(image, reading.finder.images or reading.finder.top).parts[:-1]
        named = [f for f in by_stem[file_key(image.stem)] if not in_other_splits(own, reading.folders_of(f))]
        files.append(closest(named, image.parts, f"the labels of {image}") if named else None)
    return files


def _is_label_file(name: str) -> bool:
    is_other = name.lower() in NAME_FILES or re.match(
        r"\.|readme|license|(train|val|valid|test)\.txt$", name.lower()
    )
    return name.lower().endswith(".txt") and not is_other


def _parse(line: str, where: str) -> tuple[int, list[float]]:
    try:
        class_id, *values = map(float, line.split())
    except ValueError as error:
        raise EdgecalError(
            f"{where}: expected numbers with spaces between; got {line.strip()[:60]!r}."
        ) from error
    if not class_id.is_integer() or len(values) < _BOX_NUMBERS:
        raise EdgecalError(
            f"{where}: expected a whole class number, then a box or a polygon; got {line.strip()[:60]!r}."
        )
    return int(class_id), values


def _are_keypoints(rows: list[list[float]]) -> bool:
    """Whether every row is a box followed by the same number of points, each with its visibility."""
    lengths = {len(values) for values in rows}
    if len(lengths) != 1 or min(lengths) <= _BOX_NUMBERS or (min(lengths) - _BOX_NUMBERS) % 3:
        return False
    return all(
        min(values[2:4]) > 0 and set(values[_BOX_NUMBERS + 2 :: 3]) <= {*_VISIBILITIES} for values in rows
    )


def _box(values: list[float], has_keypoints: bool, file: Path) -> tuple[float, float, float, float]:
    """The centre and size. Ultralytics' predictions add a confidence, a track's number, or both."""
    is_tracked = len(values) == _BOX_NUMBERS + 2 and values[-1] > 1 and values[-1].is_integer()
    if has_keypoints or is_tracked or len(values) <= _BOX_NUMBERS + 1:
        return values[0], values[1], values[2], values[3]
    if len(values) % 2:
        raise EdgecalError(
            f"{file} has a row of {len(values)} numbers after the class, "
            "which is neither a box nor a polygon. "
            "If those after the fourth are keypoints, add 'kpt_shape' to the data set's YAML file. "
            "If the last is a confidence, remove it."
        )
    left, top, right, bottom = around(values)
    return (left + right) / 2, (top + bottom) / 2, right - left, bottom - top
