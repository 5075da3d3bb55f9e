"""Telling a data set's splits by their names, and choosing one. Every format chooses here."""

import re
from collections.abc import Iterable, Sequence

VAL, TEST, TRAIN = "val", "test", "train"
_SPELLINGS = {
    **dict.fromkeys(("val", "valid", "validation", "minival"), VAL),
    **dict.fromkeys(("test", "testing"), TEST),
    **dict.fromkeys(("train", "training", "trainval"), TRAIN),
}
# With any other word beside it, as in "train_station", a split's name means something else.
_FILLERS = {"obj", "data", "dataset", "set", "split", "images", "imgs", "labels", "annotations", "xml", "dev"}


def split_kind(name: str) -> str:
    """VAL, TEST or TRAIN for a name such as "Validation", "test2017" or "obj_train_data", and else ""."""
    words = [word for word in re.findall(r"[^\W\d_]+", name.casefold()) if word not in _FILLERS]
    return _SPELLINGS.get(words[0], "") if len(words) == 1 else ""


def innermost_split(names: Iterable[str]) -> str:
    """The last of these names that is a split's, or ""."""
    return next((name for name in reversed(list(names)) if split_kind(name)), "")


def folder_names(folders: Sequence[str]) -> tuple[str, ...]:
    """The folders that may name a file's split. Of nested splits' folders, the inner counts."""
    inner = innermost_split(folders)
    return tuple(name for name in folders if name == inner or not split_kind(name))


def stem_names(stem: str) -> tuple[str, ...]:
    """The names that a file such as instances_val2017.json answers to."""
    return (stem, *re.split(r"[\s_.-]+", stem))


def matching_names(wanted: str, names: Iterable[str]) -> set[str]:
    """The names that are `wanted`, or failing that its other spellings."""
    distinct, kind = set(names), split_kind(wanted)
    exact = {name for name in distinct if name.casefold() == wanted.casefold()}
    return exact or {name for name in distinct if kind and split_kind(name) == kind}


def default_split(groups: Iterable[tuple[str, ...]]) -> set[tuple[str, ...]]:
    """Of items grouped by the names that they answer to, the groups to read when no split is asked for.

    Calibration needs images that the detector was not trained on, so the training split comes last.
    """
    kinds = {names: set(map(split_kind, names)) for names in groups}
    for kind in (VAL, TEST):
        if chosen := {names for names in kinds if kind in kinds[names]}:
            return chosen
    return {names for names in kinds if TRAIN not in kinds[names]} or set(kinds)
