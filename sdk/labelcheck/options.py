"""What the user says of what labels can leave open."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypedDict

from edgecal.runtime.errors import EdgecalError
from edgecal.sdk.choices import EMPTY_IMAGES

EmptyImages = Literal["skip", "background"]


class CheckKeywords(TypedDict, total=False):
    """The fields of `CheckOptions`, as the keywords of a public call."""

    unlabelled: Sequence[str] | str
    absent: Sequence[str] | str
    empty_images: EmptyImages | None
    reviewed: bool


@dataclass(frozen=True, kw_only=True)
class CheckOptions:
    unlabelled: Sequence[str] | str = ()
    """Classes that the images may show without a box, to leave out. In a string, commas part them."""
    absent: Sequence[str] | str = ()
    """Classes that are absent wherever they have no box, so that detections of them there are false."""
    empty_images: EmptyImages | None = None
    """Images without any box: "skip" if they are not annotated yet, "background" if they hold no objects."""
    reviewed: bool = False
    """The labels began as this detector's boxes, and a person has checked every image since."""

    def __post_init__(self) -> None:
        if self.empty_images not in (None, *EMPTY_IMAGES):
            raise EdgecalError(f"--empty-images must be skip or background; got {self.empty_images!r}.")
