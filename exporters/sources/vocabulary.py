"""The prompts that a source has, and whether those that the user gives fit it."""

import ast
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from edgecal.runtime.common.files import PathLike
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.identity import is_padding, name_key
from edgecal.runtime.formats.vocabulary import ordered_names

_MOST_LISTED = 8
_NEW_PROMPTS = (
    "To detect other things, start from the checkpoint (.pt or .pth), where --classes sets the prompts."
)


def names_in_metadata(metadata: Mapping[str, str]) -> tuple[str, ...] | None:
    """Ultralytics stores the `str()` of a dictionary from index to name."""
    try:
        return ordered_names(ast.literal_eval(metadata["names"]))
    except (KeyError, ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None


def check_count(names: tuple[str, ...], outputs: int, model: PathLike) -> None:
    if len(names) == outputs:
        return
    if len(names) + 1 == outputs and not is_padding(names[-1]):
        # The official exporter's --add-padding appends a blank prompt that its class file lacks.
        advice = "If it was exported with a padding prompt, add --add-padding."
    elif len(names) - 1 == outputs and is_padding(names[-1]):
        advice = "The last of them is the blank padding prompt, which this model lacks: leave it out."
    else:
        advice = f"Give --classes the prompts that it was exported with, in order. {_NEW_PROMPTS}"
    raise EdgecalError(
        f"{Path(model).name} scores {outputs} classes, but {len(names)} names were given. {advice}"
    )


def check_same_names(given: tuple[str, ...], stored: tuple[str, ...], model: PathLike) -> None:
    """A graph's prompts are built in, so other names would only relabel what it finds."""
    for index, (new, old) in enumerate(zip(given, stored, strict=False)):
        # Ultralytics numbers the classes of a model that has no names.
        is_placeholder = old in (str(index), f"class{index}")
        if not (is_placeholder or is_padding(new) or name_key(new) == name_key(old)):
            listed = ", ".join(stored[:_MOST_LISTED]) + (", ..." if len(stored) > _MOST_LISTED else "")
            raise EdgecalError(
                f"{Path(model).name} detects its own classes ({listed}), so --classes would only give what "
                f"it finds as {old!r} the name {new!r}. {_NEW_PROMPTS} To keep these classes, leave "
                "--classes out; to relabel them on purpose, add --rename-classes."
            )


def read_embeddings(path: PathLike) -> np.ndarray:
    """A .npy file as (prompts, width)."""
    try:
        # Mapped, so that a false shape in its header allocates nothing.
        array = np.load(path, mmap_mode="r", allow_pickle=False)
        if array.dtype.kind not in "fiu":
            raise ValueError(f"it holds {array.dtype}")
    except Exception as error:  # NumPy parses the header as Python, which raises every kind.
        raise EdgecalError(
            f"Cannot read the text embeddings {path} as one array of numbers ({error}). "
            "Save them with numpy.save."
        ) from error
    with np.errstate(over="ignore"):
        rows = np.array(array[0] if array.ndim == 3 and len(array) == 1 else np.atleast_2d(array), np.float32)
    if rows.ndim != 2 or not np.isfinite(rows).all():
        raise EdgecalError(
            f"Expected finite text embeddings, one row per prompt; {path} has the shape {array.shape}"
            f"{'' if rows.ndim != 2 else ' and holds NaN or infinity'}."
        )
    return rows
