"""The choices that say how to read a data set."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypedDict

from edgecal.runtime.common.files import PathLike
from edgecal.runtime.errors import EdgecalError
from edgecal.sdk.choices import BOX_FORMATS, RESULTS_IDS

ClassMap = Mapping[str, str] | PathLike | None

_RESULTS_OPTIONS = ("results_box_format", "results_ids")


class LabelKeywords(TypedDict, total=False):
    """The fields of `LabelOptions`, as the keywords of a public call."""

    images: PathLike | None
    split: str | None
    class_map: ClassMap
    box_format: str | None
    class_offset: int | None
    results_box_format: str | None
    results_ids: str | None


@dataclass(frozen=True, kw_only=True)
class LabelOptions:
    images: PathLike | None = None
    """The images' folder, if it is not beside the labels."""
    split: str | None = None
    """Which split of the data set to read."""
    class_map: ClassMap = None
    """Takes a label's name to the model's, or to "ignore" for regions that count neither way."""
    box_format: str | None = None
    """One of BOX_FORMATS, for labels whose four numbers are not what their format prescribes."""
    class_offset: int | None = None
    """Added to each box's class number, for labels that count from another number than their class list."""
    results_box_format: str | None = None
    """As `box_format`, for a results file."""
    results_ids: str | None = None
    """One of RESULTS_IDS: what a results file's `category_id` holds."""

    def __post_init__(self) -> None:
        choices = {"box_format": BOX_FORMATS, "results_box_format": BOX_FORMATS, "results_ids": RESULTS_IDS}
        for name, allowed in choices.items():
            if (value := getattr(self, name)) not in (None, *allowed):
                raise EdgecalError(f"{_flag(name)} must be one of {', '.join(allowed)}; got {value!r}.")

    @property
    def given(self) -> list[str]:
        return [name for name, value in vars(self).items() if value is not None]

    def refuse(self, subject: str) -> None:
        """Raise an EdgecalError if any option is set, for a `subject` that none of them can apply to."""
        self.refuse_results_options()
        if self.given:
            raise EdgecalError(
                f"{_flag(self.given[0])} says how to read a data set's files, so it cannot apply to "
                f"{subject}. Give it where the data set is read, as by 'edgecal collect'."
            )

    def refuse_results_options(self) -> None:
        if given := [name for name in self.given if name in _RESULTS_OPTIONS]:
            raise EdgecalError(f"{_flag(given[0])} applies only to a results file, and none was given.")


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
