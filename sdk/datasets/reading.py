"""What a format's reader is given, and what it hands back."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeVar

from edgecal.runtime.common.files import read_text
from edgecal.runtime.errors import EdgecalError
from edgecal.sdk.datasets.boxes import Corners, around
from edgecal.sdk.datasets.dataset import Id, first_few
from edgecal.sdk.datasets.locate import Finder, file_key, inside, path_parts, stem_keys
from edgecal.sdk.datasets.options import LabelOptions
from edgecal.sdk.datasets.splits import (
    TRAIN,
    default_split,
    folder_names,
    matching_names,
    split_kind,
)

Item = TypeVar("Item")


@dataclass
class Entry:
    """One image, as the labels describe it."""

    name: str
    source: Path
    """The labels file."""
    size: tuple[float, float] = (0, 0)
    id: Id | None = None
    split: str = ""
    """The split's folder to look in, if the name does not say."""
    other_name: str = ""
    """Tried if no image has the name."""
    path: Path | None = None
    """Set by a reader that has found the image itself."""


class Shape(NamedTuple):
    label: str
    corners: Corners | None
    """None for a point or a line, which gives no box."""
    ignored: bool = False
    is_outline: bool = False
    group: Hashable = None
    """Outlines of one label and group are parts of one object."""


@dataclass
class Listing:
    """A data set as its files state it."""

    name: str
    box_format: str = "xyxy"
    in_shares: bool = False
    """Whether the format gives boxes as shares of the image's size, and not in pixels."""
    class_names: dict[Id, str] = field(default_factory=dict)
    """By what the boxes call each class. Names that only boxes mention are added."""
    class_ids: tuple[Id, ...] | None = None
    """For a format that numbers its classes, the numbers as they are written."""
    has_ids: bool = False
    """Whether the files give the images ids."""
    images_may_lack: bool = False
    """With a file per image, one whose image is gone is a leftover, and no sign of a wrong folder."""
    entries: list[Entry] = field(default_factory=list)
    boxes: list[tuple[int, Id, float, float, float, float, bool]] = field(default_factory=list)
    """The entry, the class, four numbers, and whether detections on the box count neither way."""
    unboxed: list[tuple[int, Id]] = field(default_factory=list)
    """The entry and class of objects that are marked without a box."""
    partial: list[tuple[int, Id]] = field(default_factory=list)
    """The entries in which a class is known to have boxes missing."""
    absent: list[tuple[int, Id]] | None = None
    """For a federated set, where each class was looked for in vain."""

    def add(self, entry: Entry, shapes: Iterable[Shape]) -> None:
        number, shapes = len(self.entries), list(shapes)
        self.entries.append(entry)
        boxed = {(s.label, s.group) for s in shapes if s.corners and not s.is_outline}
        outlines: dict[tuple[str, Hashable], list[float]] = {}
        for shape in shapes:
            if shape.corners is None:
                if shape.group is None or (shape.label, shape.group) not in boxed:
                    self.unboxed.append((number, shape.label))
            elif shape.group is None or not shape.is_outline or shape.ignored:
                self.boxes.append((number, shape.label, *shape.corners, shape.ignored))
            elif (shape.label, shape.group) not in boxed:
                outlines.setdefault((shape.label, shape.group), []).extend(shape.corners)
        self.boxes += [(number, label, *around(points), False) for (label, _), points in outlines.items()]


class Reading:
    """One attempt to read a data set, with a record of what it read, chose and passed over."""

    def __init__(self, finder: Finder, options: LabelOptions, nearby: Sequence[Path]) -> None:
        self.finder, self.root, self.options = finder, finder.root, options
        self.nearby = nearby
        """Every file in the data set's folder that may hold labels."""
        self.name = self.root.resolve().name
        self.files: dict[Path, None] = {}
        self.notes: list[str] = []
        self.split = ""
        self.split_is_settled = False

    def text(self, path: Path, kind: str) -> str:
        self.files[path] = None
        return read_text(path, kind)

    def lines(self, path: Path, kind: str) -> list[str]:
        return [line.strip() for line in self.text(path, kind).splitlines() if line.strip()]

    def find(self, entry: Entry) -> Path | None:
        names = [name for name in (entry.name, entry.other_name) if name]
        return next(
            filter(None, (self.finder.image(name, entry.source, entry.split) for name in names)), None
        )

    def note(self, what: str, items: Sequence[object]) -> None:
        """Count the items and name the first, if there are any."""
        if items:
            names = [inside(item, self.finder.top) if isinstance(item, Path) else item for item in items]
            self.notes.append(f"{what} ({len(items)}): {first_few(names)}.")

    def pass_over(self, what: str, items: Sequence[object]) -> None:
        self.note(f"Left out {what}", items)

    def folders_of(self, path: Path) -> tuple[str, ...]:
        return folder_names(inside(path, self.finder.top).parts[:-1])

    def choose(
        self, items: Sequence[Item], names_of: Callable[[Item], tuple[str, ...]], declared: bool = False
    ) -> list[Item]:
        """The items of the split that was asked for, or of the default one.

        `names_of` gives the names that an item answers to. If they are `declared`, each is a split's.
        All items come back if none names a split, which leaves the choice to a later call.
        """
        wanted, groups = self.options.split, [names_of(item) for item in items]
        names = {name for group in set(groups) for name in group}
        splits = sorted(name for name in names if declared or split_kind(name))
        if self.split_is_settled or not (splits or matching_names(wanted or "", names)):
            return list(items)
        if wanted is None:
            kept = default_split(groups)
            used = sorted({name for group in kept for name in group if name in splits}, key=len)
        else:
            used = sorted(matching_names(wanted, names))
            kept = {group for group in groups if not set(used).isdisjoint(group)}
            if not kept:
                raise EdgecalError(f"{self.root} has no split {wanted!r}. It has {first_few(splits, 8)}.")
        self.split_is_settled = True
        others = {name for group in set(groups) - kept for name in group if name in splits} - set(used)
        chosen = [item for item, group in zip(items, groups, strict=True) if group in kept]
        if declared or len(chosen) < len(items):
            self._note_split(used[0] if used else "", sorted(others), len(items) - len(chosen), declared)
        return chosen

    def choose_files(self, files: Sequence[Path]) -> list[Path]:
        """Of files that each stand for one image, a split's: by lists of names, or else by folder."""
        member_of: dict[str, tuple[str, ...]] = {}
        for listing in filter(self._lists_a_split, self.nearby):
            for line in self.lines(listing, "list of a split's images"):
                key = stem_keys((path_parts(line) or ("",))[-1])[0]
                member_of[key] = (*member_of.get(key, ()), listing.stem)
        if any(file_key(file.stem) in member_of for file in files):
            return self.choose(files, lambda file: member_of.get(file_key(file.stem), ()))
        by_folder = {folder: self.folders_of(folder / "_") for folder in {file.parent for file in files}}
        return self.choose(files, lambda file: by_folder[file.parent])

    def _lists_a_split(self, file: Path) -> bool:
        """As VOC's ImageSets/Main/val.txt, KITTI's ImageSets/val.txt, or val.txt at the top."""
        if file.suffix != ".txt" or not (split_kind(file.stem) or file.stem == self.options.split):
            return False
        folders = [part.casefold() for part in inside(file, self.finder.top).parts[:-1]]
        return not folders or folders[-1] == "imagesets" or folders[-2:] == ["imagesets", "main"]

    def _note_split(self, used: str, others: list[str], left_out: int, declared: bool) -> None:
        self.split = used or "unnamed"
        note = f"Using the split {used!r}" if used else "Using the images outside the training split"
        if others:
            note += f", and not {first_few([repr(name) for name in others])} (see --split)"
        note += "." if declared else f". Files or images left out: {left_out}."
        if split_kind(used) == TRAIN:
            note += " If the detector was trained on these images, the fit will overstate probabilities."
        self.notes.append(note)
