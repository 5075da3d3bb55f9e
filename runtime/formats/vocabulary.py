"""Lists of class names, in every form in which users give them."""

import csv
import os
from collections.abc import Sequence

import msgspec

from edgecal.runtime.common.files import PathLike, decode_json, read_text
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.identity import is_padding

Classes = Sequence[str] | PathLike

_COCO = (
    "person,bicycle,car,motorcycle,airplane,bus,train,truck,boat,traffic light,fire hydrant,stop sign,"
    "parking meter,bench,bird,cat,dog,horse,sheep,cow,elephant,bear,zebra,giraffe,backpack,umbrella,handbag,"
    "tie,suitcase,frisbee,skis,snowboard,sports ball,kite,baseball bat,baseball glove,skateboard,surfboard,"
    "tennis racket,bottle,wine glass,cup,fork,knife,spoon,bowl,banana,apple,sandwich,orange,broccoli,carrot,"
    "hot dog,pizza,donut,cake,chair,couch,potted plant,bed,dining table,toilet,tv,laptop,mouse,remote,"
    "keyboard,cell phone,microwave,oven,toaster,sink,refrigerator,book,clock,vase,scissors,teddy bear,"
    "hair drier,toothbrush"
)
PADDING = " "
# ImageNet-21k fits.
MAX_CLASSES = 25_000


class _Category(msgspec.Struct):
    id: int
    name: str
    supercategory: str | None = None


class _Categories(msgspec.Struct):
    categories: list[_Category]


def read_classes(classes: Classes) -> tuple[str, ...]:
    """Names from a list, `a,b,c`, `coco`, or a file: text, a data set's YAML, prompts or COCO labels."""
    if isinstance(classes, str | os.PathLike):
        text = os.fspath(classes)
        if text.lower().endswith(".json"):
            names = _from_json(text)
        elif text.lower().endswith((".yaml", ".yml")):
            names = _from_yaml(text)
        elif text.lower().endswith((".csv", ".tsv", ".xlsx")):
            raise EdgecalError(f"{text} is a table. Save the names alone as a .txt file, one on each line.")
        elif text.lower().endswith((".txt", ".names")) or os.path.isfile(text):  # noqa: PTH113
            lines = read_text(text, "class list").strip().splitlines()
            names = _between_commas(lines[0]) if len(lines) == 1 else lines
        else:
            names = _between_commas(_COCO if text == "coco" else text)
    else:
        names = list(classes)
    if all(map(is_padding, names)):
        raise EdgecalError(f"Expected at least one class name; got {classes!r}.")
    if len(names) > MAX_CLASSES:
        raise EdgecalError(f"Expected at most {MAX_CLASSES} class names; got {len(names)}.")
    return tuple(name.strip() or PADDING for name in names)


def with_padding(names: tuple[str, ...]) -> tuple[str, ...]:
    return names if is_padding(names[-1]) else (*names, PADDING)


def ordered_names(names: object) -> tuple[str, ...] | None:
    """From a list of names, or a dictionary from index to name. None for anything else."""
    try:
        ordered = [names[key] for key in sorted(names, key=int)] if isinstance(names, dict) else names
    except (ValueError, TypeError):
        return None
    if isinstance(ordered, list | tuple) and ordered and all(isinstance(x, str | int) for x in ordered):
        return tuple(map(str, ordered))
    return None


def _between_commas(line: str) -> list[str]:
    try:
        return next(csv.reader([line], skipinitialspace=True), [])
    except csv.Error as error:
        raise EdgecalError(
            f"Expected class names on one line, with commas between them ({error})."
        ) from error


def _from_yaml(path: str) -> list[str]:
    import yaml

    try:
        # Every value stays text, so a class may be called "no" or "007".
        document = yaml.load(read_text(path, "class list"), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise EdgecalError(f"The class list {path} is not valid YAML: {error}") from error
    names = ordered_names(document.get("names") if isinstance(document, dict) else document)
    if names is None:
        raise EdgecalError(
            f"Expected {path} to list the classes under 'names', as Ultralytics' data.yaml does."
        )
    return list(names)


def _from_json(path: str) -> list[str]:
    schema: type = list[str | list[str]] | _Categories  # type: ignore[assignment]
    found: list[str | list[str]] | _Categories = decode_json(read_text(path, "class list"), schema, path)
    if isinstance(found, _Categories):
        # Roboflow lists the project's own name first, as the parent of the real classes.
        parents = {x.supercategory for x in found.categories if x.supercategory != "none"}
        real = [x for x in found.categories if not (x.supercategory == "none" and x.name in parents)]
        return [category.name for category in sorted(real, key=lambda category: category.id)]
    # The official files list each class's synonyms, and the model is prompted with the first.
    return [entry if isinstance(entry, str) else next(iter(entry), PADDING) for entry in found]
