"""Matching a data set's classes to a model's, by name."""

import csv
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path

import numpy as np

from edgecal.runtime.common.files import decode_json, read_text
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.identity import is_padding, name_key
from edgecal.runtime.formats.run import ANY_CLASS, Labels
from edgecal.sdk.datasets.dataset import first_few
from edgecal.sdk.datasets.options import ClassMap

IGNORE = "ignore"
_REGION_NAMES = ("dontcare", "ignoredregions")
_UNMATCHED = -2
_MOST_LISTED = 12
# Only for suggestions: these are names for one thing in COCO, VOC and KITTI that share no spelling.
_SYNONYMS = (
    {"sofa", "couch"},
    {"pedestrian", "person", "people"},
    {"motorbike", "motorcycle"},
    {"tvmonitor", "tv", "television"},
)


@dataclass(frozen=True)
class ClassMatch:
    to_model: np.ndarray
    """For each of the data set's classes: the model's index, ANY_CLASS, or lower for no match."""
    model_classes: int
    notes: tuple[str, ...]

    def relabel(self, labels: Labels) -> Labels:
        """The labels in the model's class numbers, without those of classes that it lacks."""

        def pairs(rows: np.ndarray) -> np.ndarray:
            mapped = np.column_stack([rows[:, 0], self.to_model[rows[:, 1]]]).astype(np.int32)
            return mapped[mapped[:, 1] >= 0]

        class_id, answers = self.to_model[labels.class_id], labels.answers
        kept = class_id != _UNMATCHED
        return replace(
            labels,
            image=labels.image[kept],
            class_id=class_id[kept].astype(np.int32),
            xyxy=labels.xyxy[kept],
            crowd=(labels.crowd | (class_id == ANY_CLASS))[kept],
            labelled=np.isin(np.arange(self.model_classes), self.to_model[labels.labelled]),
            checked=None if labels.checked is None else pairs(labels.checked),
            partial=pairs(labels.partial),
            answers=None if answers is None else answers.for_classes(self.to_model, self.model_classes),
        )


def match_classes(theirs: Sequence[str], ours: Sequence[str], class_map: ClassMap = None) -> ClassMatch:
    """`class_map` takes a label's name to the model's, or to "ignore" for regions that count neither way."""
    index = {
        name_key(name): number for number, name in reversed(list(enumerate(ours))) if not is_padding(name)
    }
    index = dict.fromkeys((IGNORE, *_REGION_NAMES), ANY_CLASS) | index
    renamed = {}
    for label, prompt in read_class_map(class_map).items():
        if name_key(label) not in map(name_key, theirs):
            raise EdgecalError(f"--class-map: the data set has no class {with_hint(label, theirs)}.")
        if name_key(prompt) not in index:
            raise EdgecalError(f"--class-map: the model has no class {with_hint(prompt, ours)}.")
        renamed[name_key(label)] = name_key(prompt)
    keys = [renamed.get(name_key(name), name_key(name)) for name in theirs]
    to_model = np.array([index.get(key, _UNMATCHED) for key in keys], int)
    matched = set(to_model.tolist())
    unlabelled = [name for number, name in enumerate(ours) if number not in matched and not is_padding(name)]
    unknown = [name for name, number in zip(theirs, to_model, strict=True) if number == _UNMATCHED and name]
    hinted = [with_hint(name, unlabelled) for name in unknown[:_MOST_LISTED]]
    strangers = first_few([*hinted, *unknown[_MOST_LISTED:]], _MOST_LISTED)
    spare = first_few([repr(name) for name in unlabelled], _MOST_LISTED)
    if not (to_model >= 0).any():
        raise EdgecalError(
            f"The labels share no class with the model. The labels have {strangers or 'none'}; the model has "
            f"{spare}. Pair them with --class-map LABEL=MODEL."
        )
    notes = []
    if unknown:
        notes.append(f"Labelled classes that the model lacks, left out (see --class-map): {strangers}.")
    if unlabelled:
        notes.append(f"Classes of the model that these labels do not cover: {spare}.")
    return ClassMatch(to_model, len(ours), tuple(notes))


def renamed_classes(names: Sequence[str], class_map: ClassMap) -> tuple[str, ...]:
    """For a results file, whose detector has no names but those that the labels and `class_map` give it."""
    renamed = {}
    for label, prompt in read_class_map(class_map).items():
        if name_key(label) not in map(name_key, names):
            raise EdgecalError(f"--class-map: the data set has no class {with_hint(label, names)}.")
        if prompt != IGNORE:
            renamed[name_key(label)] = prompt
    return tuple(renamed.get(name_key(name), name) for name in names)


def read_class_map(class_map: ClassMap) -> Mapping[str, str]:
    """From a mapping, `sofa=couch,table=dining table`, a file of such lines, or a JSON object."""
    if class_map is None or isinstance(class_map, Mapping):
        return class_map or {}
    text = str(class_map)
    if "=" not in text and Path(text).suffix:
        content = read_text(text, "class map")
        if text.lower().endswith(".json"):
            return decode_json(content, dict[str, str], f"The class map {text}")
        entries = content.splitlines()
    else:
        entries = next(csv.reader([text], skipinitialspace=True), [])
    pairs = [entry.split("=") for entry in entries if entry.strip()]
    if broken := [pair for pair in pairs if len(pair) != 2]:
        raise EdgecalError(f"--class-map: expected LABEL=MODEL; got {'='.join(broken[0])!r}.")
    return {label.strip(): prompt.strip() for label, prompt in pairs}


def with_hint(name: str, others: Sequence[str]) -> str:
    related = next((group for group in _SYNONYMS if name_key(name) in group), set())
    close = [
        other for other in others if name_key(other) in related or name.casefold() in other.casefold().split()
    ]
    close += get_close_matches(name.casefold(), others, n=1, cutoff=0.75)
    return f"{name!r} (is it {close[0]!r}?)" if close else repr(name)
