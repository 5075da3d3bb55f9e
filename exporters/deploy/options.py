"""The choices that shape a model for another runtime."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, TypedDict

from edgecal.runtime.common import defaults
from edgecal.runtime.common.keywords import pick_options
from edgecal.runtime.errors import EdgecalError

MAX_BATCH = 64


class FrozenKeywords(TypedDict, total=False):
    """`frozen` and the fields of `FrozenOptions`, as the keywords of a public call."""

    frozen: bool
    frame_size: tuple[int, int] | None
    threshold: float | str | None
    batch: int | None
    input_format: Literal["uint8", "float"] | None


@dataclass(frozen=True, kw_only=True)
class FrozenOptions:
    """What a frozen model fixes, since the image is its only input."""

    frame_size: tuple[int, int] | None = None
    """Height and width of the frames; by default the content fills the input."""
    threshold: float | str = defaults.THRESHOLD
    batch: int = 1
    input_format: Literal["uint8", "float"] = "uint8"

    def __post_init__(self) -> None:
        if not 1 <= self.batch <= MAX_BATCH:
            raise EdgecalError(f"Expected a batch of 1 to {MAX_BATCH}; got {self.batch}.")
        if self.input_format not in ("uint8", "float"):
            raise EdgecalError(f"The input format must be uint8 or float; got {self.input_format!r}.")
        if self.frame_size and min(self.frame_size) < 1:
            raise EdgecalError(f"The frame size must be positive; got {self.frame_size}.")


def frozen_options(keywords: Mapping[str, object]) -> FrozenOptions | None:
    """None unless a frozen model was asked for."""
    options = pick_options(FrozenOptions, keywords)
    if keywords.get("frozen"):
        return options
    if options != FrozenOptions():
        raise EdgecalError(
            "--frame-size, --threshold, --batch and --input-format describe a frozen model. Add --frozen."
        )
    return None
