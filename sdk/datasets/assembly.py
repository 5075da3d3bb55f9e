"""From what a format's files state to a data set: its images found, and its boxes in their upright pixels."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.run import Labels
from edgecal.runtime.frames.images import read_header
from edgecal.sdk.datasets.boxes import (
    CORNER_FORMATS,
    LARGEST_SHARE,
    are_shares,
    in_order,
    to_corners,
    upright,
)
from edgecal.sdk.datasets.dataset import Dataset, Id, NoLabels, first_few
from edgecal.sdk.datasets.locate import inside, path_parts
from edgecal.sdk.datasets.reading import Entry, Listing, Reading
from edgecal.sdk.datasets.splits import folder_names, innermost_split, matching_names, stem_names
from edgecal.sdk.runs.joining import select_labels

_LARGEST_NUMBER = 1e9


def assemble(listing: Listing, reading: Reading, find_images: bool) -> Dataset:
    """Without `find_images`, images are opened only if the labels do not state their sizes."""
    entries = listing.entries
    if not entries:
        raise NoLabels(f"The labels in {reading.root} describe no image.")
    sizes = np.array([entry.size for entry in entries], np.float64)
    if not ((sizes >= 0) & (sizes < _LARGEST_NUMBER)).all():
        raise EdgecalError(
            f"{entries[0].source} gives an image a width or height that is negative or absurd."
        )
    sizes = sizes.astype(np.int32)
    names, labels, in_shares = _labels(listing, reading)

    needs_images = find_images or (in_shares and not sizes.all())
    if needs_images or not sizes.all():
        for entry in entries:
            entry.path = entry.path or reading.find(entry)
    kept = _in_split(entries, reading)
    opens_images = needs_images or all(entries[number].path for number in np.flatnonzero(kept))
    if opens_images:
        kept = _with_an_image(listing, kept, reading)
    entries, sizes = [entries[number] for number in np.flatnonzero(kept)], sizes[kept]
    paths = [entry.path for entry in entries if entry.path] if opens_images else []
    labels, sizes = _in_pixels(select_labels(labels, kept), sizes, paths, in_shares)
    # Beside one split's images, the other splits' are to be expected.
    is_one_split = reading.split or (listing.has_ids and innermost_split(stem_names(Path(listing.name).name)))
    if find_images and not is_one_split:
        reading.pass_over("images that the labels do not mention", _unmentioned(paths, reading))
    by_name = {entry.name: entry for entry in entries}
    return Dataset(
        name=listing.name,
        class_names=tuple(names.values()),
        class_ids=listing.class_ids or tuple(names),
        image_ids=tuple(entry.name if entry.id is None else entry.id for entry in entries),
        image_names=tuple(entry.name for entry in entries),
        image_sizes=sizes,
        labels=labels,
        image_paths=tuple(paths),
        split=reading.split,
        has_ids=listing.has_ids,
        find_image=lambda name: by_name[name].path or reading.find(by_name[name]),
    )


def _labels(listing: Listing, reading: Reading) -> tuple[dict[Id, str], Labels, bool]:
    """The class names, the labels in the files' own units, and whether those are shares."""
    names, offset = dict(listing.class_names), reading.options.class_offset or 0
    called = dict.fromkeys(box[1] for box in listing.boxes)
    if listing.class_ids is None:
        if offset:
            raise EdgecalError(
                f"--class-offset cannot apply to {listing.name}, whose boxes name their classes."
            )
        names |= {name: str(name) for name in sorted(called, key=str) if name not in names}
    number = {id_: index for index, id_ in enumerate(names)}
    if offset:
        number = {id_ - offset if isinstance(id_, int) else id_: index for id_, index in number.items()}
    if unknown := [id_ for id_ in called if id_ not in number]:
        raise _unknown_class(listing, unknown[0], list(called))

    def pairs(rows: list[tuple[int, Id]]) -> np.ndarray:
        return np.array([(entry, number[id_]) for entry, id_ in rows if id_ in number], np.int32).reshape(
            -1, 2
        )

    image = np.array([box[0] for box in listing.boxes], np.int32)
    class_id = np.array([number[box[1]] for box in listing.boxes], np.int32)
    numbers = np.array([box[2:6] for box in listing.boxes], np.float64).reshape(-1, 4)
    xyxy, in_shares = _corners(numbers, image, listing, reading)
    reading.pass_over(
        "points, lines and other marks that give no box",
        [f"{id_!r} in {listing.entries[entry].name}" for entry, id_ in listing.unboxed],
    )
    nameless = {id_ for id_, name in zip(number, names.values(), strict=True) if not name.strip()}
    reading.pass_over(
        "boxes of a class that has no name",
        [
            f"class {box[1]!r} in {listing.entries[box[0]].name}"
            for box in listing.boxes
            if box[1] in nameless
        ],
    )
    labels = Labels(
        image,
        class_id,
        xyxy,
        crowd=np.array([box[6] for box in listing.boxes], bool),
        labelled=np.ones(len(names), bool),
        # A detection of an object that is marked without a box is no false alarm.
        partial=pairs(listing.partial + listing.unboxed),
    )
    if listing.absent is not None:
        labels = replace(
            labels, checked=np.vstack([pairs(listing.absent), np.column_stack([image, class_id])])
        )
    return names, labels, in_shares


def _unknown_class(listing: Listing, unknown: Id, called: list[Id]) -> EdgecalError:
    entry = listing.entries[next(box[0] for box in listing.boxes if box[1] == unknown)]
    message = (
        f"{entry.source} has a box of the class id {unknown!r}, "
        f"but the class list has only the ids {first_few(list(listing.class_names), 8) or 'none'}."
    )
    for offset in (-1, 1):
        if all(isinstance(id_, int) and id_ + offset in listing.class_names for id_ in called):
            return EdgecalError(f"{message} If every box's id is one off, add --class-offset {offset}.")
    return EdgecalError(f"{message} Add the class to the list, or correct the box.")


def _corners(
    numbers: np.ndarray, image: np.ndarray, listing: Listing, reading: Reading
) -> tuple[np.ndarray, bool]:
    def refuse(wrong: np.ndarray | np.bool_, problem: str) -> None:
        if wrong.any():
            entry, stated = listing.entries[image[wrong][0]], numbers[wrong][0].tolist()
            raise EdgecalError(f"{entry.source} gives {entry.name!r} the box {stated}, {problem}")

    box_format = reading.options.box_format or listing.box_format
    refuse(np.any(~(np.abs(numbers) < _LARGEST_NUMBER), axis=1), "which has a missing or absurd number.")
    in_shares = listing.in_shares if reading.options.box_format is None else False
    if in_shares:
        refuse(
            (np.abs(numbers) > LARGEST_SHARE).any(axis=1),
            "but its numbers must be shares of the image's size, from 0 to 1, not pixels. "
            "If all of the boxes are in pixels, say what their numbers are with --box-format.",
        )
    elif (in_shares := are_shares(numbers)) and not listing.in_shares:
        reading.notes.append(
            "No box has a number much above 1, so they were read as shares of the image's size."
        )
    xyxy = to_corners(numbers, box_format)
    flipped = (xyxy[:, 2:] < xyxy[:, :2]).any(axis=1)
    if box_format not in CORNER_FORMATS:
        refuse(flipped, "whose width or height is negative. Correct or remove it.")
    elif flipped.any():
        files = list(dict.fromkeys(listing.entries[entry].source.name for entry in image[flipped]))
        reading.notes.append(
            f"Boxes whose corners were swapped, now put in order ({flipped.sum()}), in {first_few(files)}."
        )
    return in_order(xyxy), in_shares


def _in_split(entries: list[Entry], reading: Reading) -> np.ndarray:
    """Honour or refuse a split that the labels files did not settle, by the folders of the images."""
    wanted, finder = reading.options.split, reading.finder
    own_names = [folder.resolve().name for folder in (finder.root, finder.images) if folder]
    if wanted is None or reading.split_is_settled or matching_names(wanted, own_names):
        return np.ones(len(entries), bool)

    def folders(number: int) -> tuple[str, ...]:
        entry = entries[number]
        found = inside(entry.path, finder.images or finder.top).parts[:-1] if entry.path else ()
        return folder_names((*path_parts(entry.name)[:-1], *found))

    chosen = reading.choose(range(len(entries)), folders)
    if not reading.split_is_settled:
        raise EdgecalError(
            f"Cannot take the split {wanted!r}: neither {entries[0].source} nor the folders around it "
            "name any split. Leave out --split to use every image, or name that split's own labels."
        )
    return np.isin(np.arange(len(entries)), chosen)


def _with_an_image(listing: Listing, chosen: np.ndarray, reading: Reading) -> np.ndarray:
    entries = [listing.entries[number] for number in np.flatnonzero(chosen)]
    missing = [entry for entry in entries if entry.path is None]
    if missing and (len(missing) == len(entries) or not listing.images_may_lack):
        more = f", nor {len(missing) - 1} more of the {len(entries)}" if len(missing) > 1 else ""
        error = NoLabels if len(missing) == len(entries) else EdgecalError
        raise error(
            f"Cannot find the image {missing[0].name!r} that {missing[0].source} describes{more}. "
            "Name the images' folder with --images."
        )
    reading.pass_over("labels whose image is missing", [entry.name for entry in missing])
    first_of: dict[Path, Entry] = {}
    for entry in entries:
        first = first_of.setdefault(entry.path, entry) if entry.path else entry
        if (first.name, first.source) != (entry.name, entry.source):
            raise EdgecalError(
                f"{first.name!r} in {first.source} and {entry.name!r} in {entry.source} "
                f"both lead to the image {entry.path}. "
                "Remove one of them, or name the right folder with --images."
            )
    return chosen & np.array([entry.path is not None for entry in listing.entries])


def _in_pixels(
    labels: Labels, stated: np.ndarray, paths: list[Path], in_shares: bool
) -> tuple[Labels, np.ndarray]:
    """The labels in the pixels of the images at `paths`, if there are any, and the images' sizes."""
    headers = [read_header(path) for path in paths]
    sizes = np.array([header.size for header in headers], np.int32) if paths else stated
    stated = np.where(stated.all(axis=1, keepdims=True), stated, sizes)
    xyxy = labels.xyxy * np.tile(stated[labels.image], 2) if in_shares else labels.xyxy.copy()
    order = np.argsort(labels.image, kind="stable")
    starts = np.searchsorted(labels.image[order], np.arange(len(sizes) + 1))
    for image in np.flatnonzero((sizes != stated).any(axis=1) & (np.diff(starts) > 0)):
        rows = order[starts[image] : starts[image + 1]]
        xyxy[rows] = upright(xyxy[rows], stated[image], headers[image], paths[image])
    return replace(labels, xyxy=xyxy), sizes


def _unmentioned(paths: list[Path], reading: Reading) -> list[Path]:
    """The other images in the folders of these."""
    used: dict[Path, set[str]] = {}
    for path in paths:
        used.setdefault(path.parent, set()).add(path.name)
    return [
        folder / name
        for folder, own in used.items()
        for names in reading.finder.folder(folder).images.values()
        for name in names
        if name not in own
    ]
