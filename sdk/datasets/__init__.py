"""Reading labelled images, with the format recognised unaided."""

import logging
import os
from dataclasses import replace
from pathlib import Path

from typing_extensions import Unpack

from edgecal.runtime.common.files import PathLike
from edgecal.runtime.common.keywords import check_keywords
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.frames.sources import Frames, Source, list_images, open_source
from edgecal.sdk.datasets.archives import is_archive, unpacked
from edgecal.sdk.datasets.assembly import assemble
from edgecal.sdk.datasets.dataset import Dataset, NoLabels, first_few
from edgecal.sdk.datasets.discovery import Found, is_label_name, label_candidates, recognise, recognise_named
from edgecal.sdk.datasets.locate import Finder, inside
from edgecal.sdk.datasets.options import LabelKeywords, LabelOptions
from edgecal.sdk.datasets.reading import Listing, Reading

# Labels for fewer images than this, and for at most half of a folder, have strayed into it.
_FEWEST_MEANT = 10
# From a labels file's folder down to ImageSets/Main/, or to labels/val/.
_NEARBY_DEPTH = 2
log = logging.getLogger("edgecal")


def read_dataset(path: PathLike, *, find_images: bool = True, **options: Unpack[LabelKeywords]) -> Dataset:
    """Read labels in COCO, LVIS, YOLO, Pascal VOC, CVAT, LabelMe, Label Studio or KITTI format, or answers.

    Args:
        path: A labels file, a data set's folder, or a zip file of one.
        find_images: Whether each image must be found. If not, labels that state the sizes are enough.
        **options: `images`, `split`, `box_format` and `class_offset`, as in `LabelOptions`.

    Returns:
        The labels in upright pixels, with the images' paths, and notes on all that was left out.

    Raises:
        EdgecalError: The files cannot be read, an image is missing, or an option cannot be honoured.
    """
    check_keywords("read_dataset", options, LabelKeywords)
    return load_dataset(path, LabelOptions(**options), find_images)


def open_frames(
    source: PathLike | Dataset, options: LabelOptions, need_labels: bool = True
) -> tuple[Source, Dataset | None]:
    """The frames of a data set together with it, or of anything else that `open_source` takes.

    A folder that only holds some stray labels files means all of its images. Without `need_labels`,
    so does any folder that is not divided into splits.
    """
    if isinstance(source, Dataset):
        data = source
        settled = {
            name: None for name, value in vars(options).items() if value == getattr(data.read_with, name)
        }
        replace(options, **settled | {"class_map": None}).refuse("a data set that has been read already")
    elif os.path.isdir(source) and not options.given:  # noqa: PTH112 (a pipeline may be too long for a Path)
        return _open_folder(Path(source), need_labels)
    elif os.path.isdir(source) or (os.path.isfile(source) and _may_hold_labels(Path(source))):  # noqa: PTH112, PTH113
        data = load_dataset(source, options)
    else:
        frames = open_source(source)
        if options.given:
            raise EdgecalError(
                f"{frames.name} is not a data set, so options for reading labels cannot apply."
            )
        return frames, None
    return _frames_of(data), data


def load_dataset(path: PathLike, options: LabelOptions, find_images: bool = True) -> Dataset:
    """As `read_dataset`."""
    path, images = Path(path), None if options.images is None else Path(options.images)
    options.refuse_results_options()
    if not path.exists():
        raise EdgecalError(f"Cannot find the data set {path}.")
    if images is not None and not images.is_dir():
        raise EdgecalError(f"--images must name a folder; {images} is not one.")
    if not is_archive(path):
        return _load(path, Finder(path if path.is_dir() else path.parent, images), options, find_images)
    folder = unpacked(path)
    try:
        data = _load(folder, Finder(folder, images, beside=path.parent), options, find_images)
    except EdgecalError as error:
        raise type(error)(str(error).replace(str(folder), str(path))) from error
    return replace(data, label_files=(path, *data.label_files))


def _load(path: Path, finder: Finder, options: LabelOptions, find_images: bool) -> Dataset:
    candidates = label_candidates(path) if path.is_dir() else [path]
    formats = recognise(candidates) if path.is_dir() else recognise_named(path)
    if not formats:
        passed = first_few([inside(file, finder.root) for file in candidates])
        raise NoLabels(
            f"Cannot find labels in {path}. "
            + (f"None of these is in a known format: {passed}. " if passed else "")
            + "Expected COCO, Label Studio or LabelMe JSON, CVAT or Pascal VOC XML, KITTI text, "
            "or YOLO text with a data.yaml or classes.txt."
        )
    failures = []
    for found in formats:
        nearby = candidates
        if found.format.uses_nearby_files and path != finder.top:
            nearby = label_candidates(finder.top, _NEARBY_DEPTH)
        reading = Reading(finder, options, nearby)
        try:
            data = _read(found, reading, find_images)
        except NoLabels as failure:
            failures.append(failure)
            continue
        if found.format.per_image:
            reading.pass_over(
                f"files that are not {found.format.name}", _damaged(found, formats, candidates, reading)
            )
        for other in formats:
            unread = [file for file in other.files if other is not found and file not in reading.files]
            reading.pass_over(f"{other.format.name} files, in favour of the {found.format.name} ones", unread)
        return replace(data, notes=tuple(reading.notes), label_files=tuple(reading.files), read_with=options)
    raise failures[0]


def _damaged(found: Found, formats: list[Found], candidates: list[Path], reading: Reading) -> list[Path]:
    """Files of no known format that lie among those that were read, with the same suffix."""
    known = {file for other in formats for file in other.files}.union(reading.files)
    places = {(file.parent, file.suffix) for file in found.files if file in reading.files}
    return [file for file in candidates if file not in known and (file.parent, file.suffix) in places]


def _read(found: Found, reading: Reading, find_images: bool) -> Dataset:
    read = found.format.read(found.files, reading)
    return assemble(read, reading, find_images) if isinstance(read, Listing) else read


def _open_folder(folder: Path, need_labels: bool) -> tuple[Source, Dataset | None]:
    if not (candidates := label_candidates(folder)):
        return open_source(folder), None
    held = len(list_images(folder))

    def are_strays(described: int) -> bool:
        return described < _FEWEST_MEANT and 2 * described <= held

    try:
        data = load_dataset(folder, LabelOptions())
    except EdgecalError as error:
        if not held:
            raise
        if need_labels and not isinstance(error, NoLabels):
            formats = recognise(candidates)
            if not all(found.format.per_image and are_strays(len(found.files)) for found in formats):
                raise
        reason = str(error)
    else:
        described = len(data.image_paths)
        if data.split or described >= held or (need_labels and not are_strays(described)):
            return _frames_of(data), data
        files = first_few([file.name for file in data.label_files])
        reason = f"The labels in {files} describe only {described} of them. To use those, name the file."
    if need_labels:
        log.warning("Taking all %d images in %s, without labels. %s", held, folder, reason)
    return open_source(folder), None


def _may_hold_labels(file: Path) -> bool:
    return is_label_name(file.name) or is_archive(file)


def _frames_of(data: Dataset) -> Frames:
    return Frames(data.image_paths, data.name, data.image_names)
