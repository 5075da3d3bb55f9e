"""The choices that say how to read a data set."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypedDict

from edgecal.runtime.common.files import PathLike
from edgecal.runtime.errors import EdgecalError

ClassMap = Mapping[str, str] | PathLike | None


class LabelKeywords(TypedDict, total=False):
    """The fields of `LabelOptions`, as the keywords of a public call."""

    images: PathLike | None
    split: str | None
    class_map: ClassMap


@dataclass(frozen=True, kw_only=True)
class LabelOptions:
    images: PathLike | None = None
    """The images' folder, if it is not beside the labels."""
    split: str | None = None
    """Which split of the data set to read."""
    class_map: ClassMap = None
    """Takes a label's name to the model's, or to "ignore" for regions that count neither way."""

    def refuse(self, subject: str) -> None:
        """Raise an EdgecalError if any option is set, for a `subject` that none of them can apply to."""
        for name, value in vars(self).items():
            if value is not None:
                raise EdgecalError(
                    f"--{name.replace('_', '-')} says how to read a data set's files, "
                    f"so it cannot apply to {subject}. Give it to 'edgecal collect' with the data set."
                )
