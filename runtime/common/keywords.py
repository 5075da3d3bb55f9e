"""Sharing a public call's keyword arguments among the option classes that they belong to."""

from collections.abc import Mapping
from dataclasses import fields
from typing import TYPE_CHECKING, TypeVar

from edgecal.runtime.errors import EdgecalError

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Options = TypeVar("Options", bound="DataclassInstance")


def check_keywords(function: str, given: Mapping[str, object], allowed: type) -> None:
    """Raise the TypeError that Python would, for a keyword that the TypedDict `allowed` lacks."""
    for name in given:
        if name not in allowed.__annotations__:
            raise TypeError(f"{function}() got an unexpected keyword argument {name!r}")


def pick_options(kind: type[Options], given: Mapping[str, object]) -> Options:
    """The dataclass `kind`, from those keywords that are its fields. None leaves a field's default."""
    names = {field.name for field in fields(kind)}
    return kind(**{name: value for name, value in given.items() if name in names and value is not None})


def refuse_with_detector(**options: object) -> None:
    """Options that choose how a model is opened come too late for a `Detector` that is open already."""
    for name, value in options.items():
        if value is not None and value is not False:
            raise EdgecalError(
                f"A Detector is open already, so {name}={value!r} would have no effect. "
                "Give that to Detector(...), or pass the model's path in its place."
            )
