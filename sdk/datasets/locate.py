"""Finding a data set's images, and bringing its boxes into their upright pixels."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path, PurePosixPath
from unicodedata import normalize

import numpy as np

from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.frames.images import Header, read_header
from edgecal.runtime.frames.sources import list_images
from edgecal.sdk.datasets.dataset import Dataset


def with_images(dataset: Dataset, folders: Sequence[Path]) -> Dataset:
    """Look for each image in `folders` in turn, and last anywhere under the first of them."""
    folders = [folder for folder in folders if folder.is_dir()]

    @cache
    def by_stem() -> dict[str, list[Path]]:
        found = defaultdict(list)
        for path in list_images(folders[0]) if folders else ():
            found[normalize("NFC", path.stem)].append(path)
        return found

    def find(name: str) -> Path:
        stated = PurePosixPath(name.replace("\\", "/"))
        for place in (folder / part for part in (stated, stated.name) for folder in folders):
            if place.is_file():
                return place
        matches = by_stem().get(normalize("NFC", stated.stem), [])
        if len(matches) != 1:
            problem = f"{len(matches)} files could be" if matches else "Cannot find"
            raise EdgecalError(
                f"{problem} the image {name!r} of {dataset.name}. Name its folder with --images."
            )
        return matches[0]

    paths = tuple(map(find, dataset.image_names))
    headers = [read_header(path) for path in paths]
    sizes = np.array([header.size for header in headers], np.int32).reshape(-1, 2)
    xyxy = dataset.labels.xyxy.copy()
    order = np.argsort(dataset.labels.image, kind="stable")
    starts = np.searchsorted(dataset.labels.image[order], np.arange(len(paths) + 1))
    for image in np.flatnonzero((sizes != dataset.image_sizes).any(axis=1) & dataset.image_sizes.all(axis=1)):
        rows = order[starts[image] : starts[image + 1]]
        xyxy[rows] = _upright(xyxy[rows], dataset.image_sizes[image], headers[image], paths[image])
    return replace(dataset, image_paths=paths, image_sizes=sizes, labels=replace(dataset.labels, xyxy=xyxy))


def _upright(xyxy: np.ndarray, stated: np.ndarray, header: Header, path: Path) -> np.ndarray:
    """Boxes that were drawn on a resized copy, or by a tool that ignores EXIF rotation."""
    corners = xyxy.reshape(-1, 2, 2) / stated
    size = np.array(header.size)
    if not _same_shape(stated, size):
        if (
            header.orientation not in (5, 6, 7, 8)
            or not _same_shape(stated[::-1], size)
            or (corners > 1.02).any()
        ):
            raise EdgecalError(
                f"The labels give {path} a size of {stated[0]}x{stated[1]}, "
                f"but upright it is {size[0]}x{size[1]}, "
                "so its boxes cannot be placed. Correct the size, or use the images that were labelled."
            )
        corners = corners[..., ::-1]
        mirrored = [header.orientation in (6, 7), header.orientation in (7, 8)]
        corners = np.sort(np.where(mirrored, 1 - corners, corners), axis=1)
    return (corners * size).reshape(-1, 4)


def _same_shape(first: np.ndarray, second: np.ndarray) -> bool:
    return bool(abs(np.log(first[0] / first[1] * second[1] / second[0])) < 0.01)
