"""What several formats share."""

import math
from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException, ElementTree

from edgecal.runtime.common.files import read_bytes
from edgecal.runtime.errors import EdgecalError
from edgecal.sdk.datasets.dataset import first_few
from edgecal.sdk.datasets.locate import inside, path_parts
from edgecal.sdk.datasets.reading import Entry, Reading
from edgecal.sdk.datasets.splits import innermost_split, split_kind, stem_names


def only_file(files: Sequence[Path], reading: Reading) -> Path:
    """The file nearest to the top, of files that each describe a whole data set."""
    depth = min(len(file.parts) for file in files)
    top = [file for file in files if len(file.parts) == depth]
    if len(top) > 1:
        names = first_few([inside(file, reading.root) for file in top])
        raise EdgecalError(f"{reading.root} holds several labels files ({names}). Name one.")
    reading.pass_over("labels files in folders further down", [file for file in files if file not in top])
    return top[0]


def file_of_split(files: Sequence[Path], reading: Reading) -> tuple[Path, str]:
    """Of files that each describe a split, the one to read, and its split if its path names one."""

    def names_of(file: Path) -> tuple[str, ...]:
        return (*reading.folders_of(file), *stem_names(file.stem))

    # Between a file that names no split and one that does, only the user can choose.
    all_named = all(any(map(split_kind, names_of(file))) for file in files)
    if reading.options.split is not None or (all_named and len(files) > 1):
        files = reading.choose(files, names_of)
    file = only_file(files, reading)
    return file, innermost_split(names_of(file))


def entries_beside(files: Sequence[Path], reading: Reading) -> list[Entry]:
    """For files that each describe the image of their own name, an entry that tells each from the others."""
    are_distinct = len({file.stem for file in files}) == len(files)
    names = [
        file.stem if are_distinct else inside(file, reading.root).with_suffix("").as_posix() for file in files
    ]
    return [Entry(name, file, id=name) for name, file in zip(names, files, strict=True)]


def name_image(entry: Entry, stated: str) -> None:
    """Renamed images leave the name inside the file stale, while the file is renamed with its image."""
    entry.name += Path((path_parts(stated) or ("",))[-1]).suffix or ".jpg"
    entry.other_name = stated


def read_xml(file: Path, reading: Reading) -> Element:
    reading.files[file] = None
    try:
        return ElementTree.fromstring(read_bytes(file, "annotation file").lstrip())
    except DefusedXmlException as error:
        raise EdgecalError(f"{file} declares XML entities, which annotation files never need.") from error
    except (ParseError, ValueError, LookupError) as error:
        raise EdgecalError(f"{file} is not valid XML: {error}.") from error


def number(text: str | None, what: str, file: Path, default: float | None = None) -> float:
    text = (text or "").strip()
    if not text and default is not None:
        return default
    try:
        if math.isfinite(value := float(text)):
            return value
    except ValueError:
        pass
    raise EdgecalError(f"{file}: expected a number for {what}; got {text[:60]!r}.")


def is_true(text: str | None) -> bool:
    return (text or "").strip().lower() in ("1", "true")
