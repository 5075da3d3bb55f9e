"""KITTI's object labels, which NVIDIA's TAO uses too: one text file per image."""

import re
from pathlib import Path

from edgecal.runtime.errors import EdgecalError
from edgecal.sdk.datasets.formats.common import entries_beside, number
from edgecal.sdk.datasets.reading import Listing, Reading, Shape

# The class, then truncation, occlusion, angle, the box's corners, seven numbers in 3D and perhaps a score.
_ROW = re.compile(r"([^\s\d.:-][^:]*?)((?:\s+[-+]?[\d.]+(?:[eE][-+]?\d+)?){14,15})")
_BOX_COLUMNS = slice(3, 7)


def recognises(file: Path, start: str) -> bool:
    return file.suffix.lower() == ".txt" and _ROW.fullmatch(start.partition("\n")[0].strip()) is not None


def read(files: list[Path], reading: Reading) -> Listing:
    listing = Listing(reading.name, images_may_lack=True)
    for entry in entries_beside(reading.choose_files(_with_siblings(files, reading)), reading):
        entry.name += ".png"
        lines = reading.lines(entry.source, "labels file")
        listing.add(entry, (_shape(line, entry.source) for line in lines))
    return listing


def _with_siblings(files: list[Path], reading: Reading) -> list[Path]:
    """The file of an image without objects is empty, and a damaged one must not pass unseen."""
    known, folders = set(files), {file.parent for file in files}
    beside = [file for file in reading.nearby if file.parent in folders and file.suffix.lower() == ".txt"]
    return sorted(
        known | {file for file in beside if file not in known and reading.finder.image(file.stem, file)}
    )


def _shape(line: str, file: Path) -> Shape:
    if (row := _ROW.fullmatch(line)) is None:
        raise EdgecalError(f"{file}: expected a class and 14 or 15 numbers, as in KITTI; got {line[:80]!r}.")
    left, top, right, bottom = (number(text, "a corner", file) for text in row[2].split()[_BOX_COLUMNS])
    return Shape(row[1], (left, top, right, bottom))
