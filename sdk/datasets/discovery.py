"""Recognising the labels files in a folder."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from edgecal.runtime.common.kinds import first_bytes
from edgecal.runtime.errors import EdgecalError

if TYPE_CHECKING:
    from edgecal.sdk.datasets.formats import Format

# CSV is among them only so that a message can name it as passed over.
LABEL_SUFFIXES = (".json", ".xml", ".yaml", ".yml", ".txt", ".names", ".labels", ".data", ".csv")


@dataclass(frozen=True)
class Found:
    format: "Format"
    files: list[Path]


def is_label_name(name: str) -> bool:
    return name.lower().endswith(LABEL_SUFFIXES) and not name.startswith(".")


def label_candidates(folder: Path, depth: int | None = None) -> list[Path]:
    """The files that may hold labels, under `folder` and at most `depth` folders down."""
    found, seen = [], set()
    # Data sets are often put together from links, which may lead in a circle.
    for parent, folders, files in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        is_deepest = len(Path(parent).parts) - len(folder.parts) == depth
        folders[:] = [] if is_deepest else sorted(n for n in folders if not n.startswith((".", "__MACOSX")))
        found += [Path(parent, name) for name in files if is_label_name(name)]
    return sorted(found)


def recognise(files: Sequence[Path]) -> list[Found]:
    """The formats among `files`, the likeliest to be meant first."""
    if not files:
        return []
    # The readers and their parsers would slow the start of `detect` on a plain folder.
    from edgecal.sdk.datasets.formats import FORMATS

    by_format: dict[Format, list[Path]] = {}
    for file in files:
        start = _start_of(file)
        if (format_ := next((f for f in FORMATS if f.recognises(file, start)), None)) is not None:
            by_format.setdefault(format_, []).append(file)

    def rank(found: Found) -> tuple[int, ...]:
        # A file that describes a whole set is seldom a stray, while one that describes one image often is.
        if found.format.per_image:
            return 1, -len(found.files), FORMATS.index(found.format)
        return 0, min(len(file.parts) for file in found.files), FORMATS.index(found.format)

    return sorted((Found(format_, own) for format_, own in by_format.items()), key=rank)


def recognise_named(file: Path) -> list[Found]:
    """An unknown file that the user named goes to its suffix's usual reader, which says what is wrong."""
    from edgecal.sdk.datasets.formats import LAST_RESORTS, coco

    if found := recognise([file]):
        return found
    if coco.is_results(_start_of(file)):
        raise EdgecalError(
            f"{file} holds detections, not labels. Give it as --detections, with its --labels."
        )
    usual = LAST_RESORTS.get(file.suffix.lower())
    return [Found(usual, [file])] if usual else []


def _start_of(file: Path) -> str:
    """Enough to tell a format by its ASCII keywords, whatever the encoding."""
    try:
        start = first_bytes(file) if file.is_file() else b""
    except OSError as error:
        raise EdgecalError(f"Cannot read {file}: {error.strerror}.") from error
    return start.replace(b"\0", b"").decode("ascii", "ignore").lstrip()
