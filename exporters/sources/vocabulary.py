"""A model's class names: from its metadata, or as the user gives them."""

import ast
import csv
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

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


class _Category(msgspec.Struct):
    id: int
    name: str


class _Categories(msgspec.Struct):
    categories: list[_Category]


def read_classes(classes: Classes) -> tuple[str, ...]:
    """Names from a list, `a,b,c`, `coco`, a text file with one per line, or a JSON file of prompts."""
    if isinstance(classes, str | os.PathLike):
        text = os.fspath(classes)
        if text.lower().endswith(".json"):
            names = _from_json(text)
        elif text.lower().endswith((".txt", ".names")) or os.path.isfile(text):  # noqa: PTH113
            names = read_text(text, "class list").strip().splitlines()
        else:
            names = next(csv.reader([_COCO if text == "coco" else text], skipinitialspace=True), [])
    else:
        names = list(classes)
    if all(map(is_padding, names)):
        raise EdgecalError(f"Expected at least one class name; got {classes!r}.")
    return tuple(name.strip() or PADDING for name in names)


def names_in_metadata(metadata: Mapping[str, str]) -> tuple[str, ...] | None:
    """Ultralytics stores the `str()` of a dictionary from index to name."""
    try:
        names = ast.literal_eval(metadata["names"])
        ordered = [names[key] for key in sorted(names, key=int)] if isinstance(names, dict) else names
        return tuple(map(str, ordered))
    except (KeyError, ValueError, SyntaxError, TypeError, RecursionError):
        return None


def fit_to_outputs(names: tuple[str, ...], outputs: int, model: PathLike) -> tuple[str, ...]:
    """The official exporter's --add-padding appends a blank prompt that its class file lacks."""
    if len(names) + 1 == outputs and not is_padding(names[-1]):
        raise EdgecalError(
            f"{Path(model).name} scores {outputs} classes, but {len(names)} names were given. "
            "If it was exported with a padding prompt, add --add-padding."
        )
    if len(names) != outputs:
        raise EdgecalError(
            f"{Path(model).name} scores {outputs} classes, but {len(names)} names were given. "
            "Give --classes the prompts that it was exported with, in order."
        )
    return names


def _from_json(path: str) -> list[str]:
    schema: type = list[str | list[str]] | _Categories  # type: ignore[assignment]
    found: list[str | list[str]] | _Categories = decode_json(read_text(path, "class list"), schema, path)
    if isinstance(found, _Categories):
        return [category.name for category in sorted(found.categories, key=lambda category: category.id)]
    # The official files list each class's synonyms, and the model is prompted with the first.
    return [entry if isinstance(entry, str) else next(iter(entry), PADDING) for entry in found]
