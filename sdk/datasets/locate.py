"""Finding the files that labels name, wherever those were written. Every format looks here."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from pathlib import Path, PurePosixPath
from unicodedata import normalize
from urllib.parse import unquote

from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.frames.images import IMAGE_SUFFIXES
from edgecal.runtime.frames.sources import list_images
from edgecal.sdk.datasets.dataset import first_few
from edgecal.sdk.datasets.splits import innermost_split, matching_names, split_kind

IMAGE_FOLDER = re.compile(r"(jpeg|png)?(images?|imgs?)(_2)?|data|frames|photos|pictures", re.IGNORECASE)
LABEL_FOLDER = re.compile(r"(yolo_?)?labels?(_2)?|annotations?|annots?|anns?|xmls?|jsons?", re.IGNORECASE)
# Label Studio puts this before the name of each file that is uploaded to it.
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}(-|__)")


def path_parts(stated: str) -> tuple[str, ...]:
    return PurePosixPath(stated.strip().replace("\\", "/")).parts


def file_key(name: str) -> str:
    """The same for names that only a file system or an upload has made differ."""
    return normalize("NFC", name).casefold().replace(" ", "_")


def stem_keys(name: str) -> list[str]:
    """What the stem of the file that `name` means may be, the likeliest first."""
    stem, suffix = os.path.splitext(name)  # noqa: PTH122 (several times as fast as a Path)
    stems = [stem] if suffix.lower() in IMAGE_SUFFIXES else [name, stem]
    stems += [_UPLOAD_PREFIX.sub("", unquote(stem)) for stem in stems]
    return list(dict.fromkeys(map(file_key, stems)))


def closest(candidates: Sequence[Path], hints: Sequence[str], subject: str) -> Path:
    """The one of several files whose path shares the most names with `hints`."""
    wanted = {split_kind(hint) or file_key(hint) for hint in hints}
    scores = [
        len(wanted & {split_kind(part) or file_key(part) for part in path.parts}) for path in candidates
    ]
    best = [path for path, score in zip(candidates, scores, strict=True) if score == max(scores)]
    if len(best) > 1:
        raise EdgecalError(
            f"{len(best)} files could be {subject}: {first_few(best)}. "
            "Name the images' folder with --images, or remove the copies."
        )
    return best[0]


def in_other_splits(first: Sequence[str], second: Sequence[str]) -> bool:
    """Whether two paths, given by their parts, lie in different splits."""
    kinds = {split_kind(innermost_split(parts)) for parts in (first, second)}
    return len(kinds - {""}) == 2


class _Folder:
    def __init__(self, path: Path) -> None:
        _, folders, files = next(os.walk(path), ("", [], []))
        self.folders, self.files = set(folders), set(files)

    @cached_property
    def by_key(self) -> dict[str, str]:
        return {file_key(name): name for name in sorted(self.folders | self.files, reverse=True)}

    @cached_property
    def images(self) -> dict[str, list[str]]:
        """By `file_key` of the stem."""
        found = defaultdict(list)
        for name in sorted(self.files):
            stem, suffix = os.path.splitext(name)  # noqa: PTH122
            if suffix.lower() in IMAGE_SUFFIXES and not name.startswith("."):
                found[file_key(stem)].append(name)
        return dict(found)


class Finder:
    """Looks in the usual places first, and searches the whole data set only for what is not there."""

    def __init__(self, root: Path, images: Path | None, beside: Path | None = None) -> None:
        """`root` is the data set's folder, and `beside` the folder of the archive that it came out of."""
        self.root, self.images, self._beside = root, images, beside
        # Labels in annotations/ or labels/val/ have their images outside that folder.
        outer = [step for step in (root, parent_of(root)) if LABEL_FOLDER.fullmatch(step.resolve().name)]
        self.top = parent_of(outer[0]) if outer else root
        self.folder = cache(_Folder)
        self._named, self._usual = cache(self._list_named), cache(self._list_usual)
        self._places = cache(self._list_places)
        self._everywhere = cache(self._index_images)

    def image(self, stated: str, source: Path, split: str = "") -> Path | None:
        """The image that the labels file `source` calls `stated`, within `split` if that is known."""
        *folders, name = path_parts(stated) or ("",)
        if self.images is None and stated.startswith("/") and os.path.isfile(stated):  # noqa: PTH113 (never raises)
            return Path(stated)
        places, keys = self._places(source.parent, tuple(folders), split), stem_keys(name)
        for place in places:
            if name in self.folder(place).files:
                return place / name
        hints, subject = (*source.parent.parts, split, *folders, name), f"the image {stated!r} of {source}"
        for key in keys:
            for place in places:
                if names := self.folder(place).images.get(key):
                    return closest([place / found for found in names], hints, subject)
        own, top = (*inside(source, self.top).parts[:-1], split), self.images or self.top
        for key in keys:
            found = self._everywhere().get(key, [])
            if found := [path for path in found if not in_other_splits(own, inside(path, top).parts[:-1])]:
                return closest(found, hints, subject)
        return None

    def follow(self, start: Path, parts: Sequence[str]) -> Path | None:
        """The file or folder at `parts` from `start`, in whatever case Windows or macOS let it be written."""
        for part in parts:
            if part == "..":
                start = parent_of(start)
                continue
            folder = self.folder(start)
            name = (
                part if part in folder.files or part in folder.folders else folder.by_key.get(file_key(part))
            )
            if name is None:
                return None
            start = start / name
        return start

    def twins(self, folder: Path, own: re.Pattern[str], other: re.Pattern[str]) -> Iterator[Path]:
        """The folders that mirror `folder`, as labels/val/ does images/val/."""
        below: tuple[str, ...] = ()
        for _ in folder.absolute().parts[1:]:
            name, parent = folder.name or folder.resolve().name, parent_of(folder)
            if name == "..":
                name = folder.resolve().name
            if own.fullmatch(name):
                twins = (self.follow(parent, (twin, *below)) for twin in self._named(parent, other))
                yield from (twin for twin in twins if twin is not None)
            folder, below = parent, (name, *below)

    def _list_named(self, parent: Path, pattern: re.Pattern[str]) -> list[str]:
        names = sorted(name for name in self.folder(parent).folders if pattern.fullmatch(name))
        return sorted(names, key=lambda name: not re.search("image|label", name, re.IGNORECASE))

    def _list_usual(self, base: Path, split: str) -> list[Path]:
        """The folders in `base` where images are usually kept, the split's own first."""
        holders = [base / name for name in self._named(base, IMAGE_FOLDER)]
        own = [
            holder / name
            for holder in [*holders, base]
            for name in sorted(matching_names(split, self.folder(holder).folders))
        ]
        return [*own, base, *holders]

    def _list_places(self, home: Path, stated: tuple[str, ...], split: str) -> list[Path]:
        """The folders that may hold an image, for labels in `home` that put it in the folders `stated`."""
        starts = [] if self.images or split else [home, *self.twins(home, LABEL_FOLDER, IMAGE_FOLDER)]
        bases = [self.images] if self.images else [home, self.root, self.top, parent_of(home), self._beside]
        starts += [place for base in dict.fromkeys(bases) if base for place in self._usual(base, split)]
        # A path from another machine is right only from some folder on.
        ends = (stated[first:] for first in range(len(stated) + 1))
        found = (self.follow(start, end) for end in ends for start in starts)
        return list(dict.fromkeys(place for place in found if place is not None))

    def _index_images(self) -> dict[str, list[Path]]:
        found = defaultdict(list)
        for path in list_images(self.images or self.top):
            for key in stem_keys(path.name):
                found[key].append(path)
        return found


def parent_of(folder: Path) -> Path:
    """Also of "." and "..", whose `parent` is themselves or a child."""
    return folder / ".." if folder.name in ("", "..") else folder.parent


def inside(path: Path, folder: Path) -> Path:
    """`path` from `folder` on, or its last two parts if it lies elsewhere."""
    path, folder = Path(os.path.abspath(path)), Path(os.path.abspath(folder))  # noqa: PTH100 (keeps links)
    return path.relative_to(folder) if path.is_relative_to(folder) else Path(*path.parts[-2:])
