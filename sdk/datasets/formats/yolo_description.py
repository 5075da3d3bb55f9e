"""What names a YOLO data set's classes and splits: data.yaml, Darknet's obj.data, or a class list."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from edgecal.runtime.errors import EdgecalError
from edgecal.sdk.datasets.dataset import NoLabels
from edgecal.sdk.datasets.formats.common import only_file
from edgecal.sdk.datasets.locate import LABEL_FOLDER, parent_of, path_parts
from edgecal.sdk.datasets.reading import Reading
from edgecal.sdk.datasets.splits import split_kind

NAME_FILES = ("classes.txt", "_darknet.labels", "darknet.labels")
MOST_ALIASES = 20
MOST_YAML_CHARACTERS = 4_000_000
_YAML_SUFFIXES = (".yaml", ".yml")
_MOST_CLASS_DIGITS = 5


@dataclass(frozen=True)
class Description:
    file: Path
    name: str
    folder: Path
    class_names: tuple[str, ...]
    splits: dict[str, list[str]] = field(default_factory=dict)
    """Each split's folders, lists of images or images, as they are written."""
    root: str = ""
    """Where those are said to start."""
    has_keypoints: bool = False


class _Loader(yaml.BaseLoader):
    """Keeps every value as text, so that a class named "no" or "007" stays so, and counts aliases."""

    aliases = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.aliases += self.check_event(yaml.AliasEvent)
        if self.aliases > MOST_ALIASES:
            raise yaml.YAMLError(f"it has more than {MOST_ALIASES} aliases, which no data set needs")
        return super().compose_node(parent, index)


def is_description(file: Path, start: str) -> bool:
    suffix = file.suffix.lower()
    if suffix in _YAML_SUFFIXES:
        return re.search(r"(^|[{,])\s*['\"]?(names|nc|train|val)['\"]?\s*:", start, re.MULTILINE) is not None
    if suffix == ".data":
        return re.search(r"^\s*names\s*=", start, re.MULTILINE) is not None
    return suffix == ".names" or file.name.lower() in NAME_FILES


def read_description(files: list[Path], reading: Reading) -> Description:
    """From the most telling kind of file that there is."""
    if described := [file for file in files if file.suffix.lower() in _YAML_SUFFIXES]:
        # Training leaves its settings in args.yaml, which has `val` too.
        documents = {file: _load_yaml(file, reading) for file in described}
        named = [file for file in described if isinstance(documents[file].get("names"), dict | list)]
        if named:
            file = only_file(named, reading)
            return _from_yaml(file, documents[file], reading)
        if len(described) == len(files):
            raise NoLabels(f"{described[0]} has no list of 'names', so it does not describe a YOLO data set.")
    if described := [file for file in files if file.suffix.lower() == ".data"]:
        return _from_darknet(only_file(described, reading), reading)
    lists = [file for file in files if file.suffix.lower() not in _YAML_SUFFIXES]
    # LabelImg and Roboflow put a copy of the list in each split's folder.
    distinct = {_read_names(file, reading): file for file in sorted(lists, key=lambda file: -len(file.parts))}
    file = only_file(list(distinct.values()), reading)
    folder = reading.finder.top if len(lists) > 1 else _outside_labels(file.parent)
    return Description(file, folder.resolve().name, folder, _read_names(file, reading))


def _outside_labels(folder: Path) -> Path:
    """The data set's folder, for a class list in labels/ or labels/val/."""
    for step in (folder, parent_of(folder)):
        if LABEL_FOLDER.fullmatch(step.resolve().name):
            return parent_of(step)
    return folder


def _load_yaml(file: Path, reading: Reading) -> dict[str, Any]:
    text = reading.text(file, "data set file")
    if len(text) > MOST_YAML_CHARACTERS:
        raise EdgecalError(
            f"{file} has more than {MOST_YAML_CHARACTERS:,} characters, which no data set needs."
        )
    try:
        document = yaml.load(text, _Loader)
    except (yaml.YAMLError, RecursionError) as error:
        raise NoLabels(f"Cannot read {file} as YAML: {' '.join(str(error).split())}.") from error
    return document if isinstance(document, dict) else {}


def _from_yaml(file: Path, document: dict[str, Any], reading: Reading) -> Description:
    splits = {}
    for key, value in document.items():
        entries = value if isinstance(value, list) else [value]
        if split_kind(key) or key == reading.options.split:
            if not all(isinstance(entry, str) for entry in entries):
                raise EdgecalError(f"{key!r} in {file} must be a path or a list of paths.")
            if entries := [entry for entry in entries if entry not in ("", "null", "~", "None")]:
                splits[key] = entries
    if not isinstance(root := document.get("path", ""), str):
        raise EdgecalError(f"'path' in {file} must be a path.")
    names = _class_names(document["names"], file)
    return Description(file, file.stem, file.parent, names, splits, root, "kpt_shape" in document)


def _class_names(names: dict[str, Any] | list[Any], file: Path) -> tuple[str, ...]:
    by_id = {str(number): name for number, name in enumerate(names)} if isinstance(names, list) else names
    are_numbered = all(key.isdecimal() and len(key) <= _MOST_CLASS_DIGITS for key in by_id)
    if not (by_id and are_numbered and all(isinstance(name, str) for name in by_id.values())):
        raise EdgecalError(f"The 'names' of {file} must be a list of names, or map class numbers to names.")
    by_number = {int(key): name for key, name in by_id.items()}
    return tuple(by_number.get(number, "") for number in range(max(by_number) + 1))


def _from_darknet(file: Path, reading: Reading) -> Description:
    pairs = (line.partition("=") for line in reading.lines(file, "data set file"))
    settings = {key.strip(): value.strip() for key, _, value in pairs}
    parts = path_parts(settings.get("names", ""))
    found = (reading.finder.follow(file.parent, parts[first:]) for first in range(len(parts)))
    if (names := next(filter(None, found), None)) is None:
        raise EdgecalError(f"Cannot find the class list {settings.get('names')!r} that {file} names.")
    # CVAT names each list after its subset, whatever that is called.
    splits = {
        key: [value] for key, value in settings.items() if key != "names" and value.lower().endswith(".txt")
    }
    return Description(file, file.resolve().parent.name, file.parent, _read_names(names, reading), splits)


def _read_names(file: Path, reading: Reading) -> tuple[str, ...]:
    names = tuple(line.strip() for line in reading.text(file, "class list").strip().splitlines())
    if not names:
        raise NoLabels(f"The class list {file} is empty.")
    return names
