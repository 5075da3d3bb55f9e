"""The choices that fit a model to where it will run: its batch, and whether it is frozen."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, TypedDict

from edgecal.runtime.common import defaults
from edgecal.runtime.common.keywords import pick_options
from edgecal.runtime.errors import EdgecalError

MAX_BATCH = 64
Consumer = Literal["deepstream", "triton"]


class FrozenKeywords(TypedDict, total=False):
    """The fields of `FrozenOptions`, as the keywords of a public call."""

    batch: int | None
    frozen: bool
    frame_size: tuple[int, int] | None
    threshold: float | str | Mapping[str, float | str] | None
    input_format: Literal["uint8", "float"] | None


@dataclass(frozen=True, kw_only=True)
class FrozenOptions:
    """What is built into a model."""

    batch: int | None = None
    """Frames per run. None leaves it as it is, which for a source model is one."""
    frozen: bool = False
    """Make the image the only input, by building in the tables and the three fields that follow."""
    frame_size: tuple[int, int] | None = None
    """Height and width of the frames; by default the content fills the input."""
    threshold: float | str | Mapping[str, float | str] = defaults.THRESHOLD
    input_format: Literal["uint8", "float"] = "uint8"

    def __post_init__(self) -> None:
        if self.batch is not None and not 1 <= self.batch <= MAX_BATCH:
            raise EdgecalError(f"Expected a batch of 1 to {MAX_BATCH}; got {self.batch}.")
        if self.input_format not in ("uint8", "float"):
            raise EdgecalError(f"The input format must be uint8 or float; got {self.input_format!r}.")
        if self.frame_size and min(self.frame_size) < 1:
            raise EdgecalError(f"The frame size must be positive; got {self.frame_size}.")


def frozen_options(keywords: Mapping[str, object]) -> FrozenOptions | None:
    """None if neither a frozen model nor a batch was asked for."""
    options = pick_options(FrozenOptions, keywords)
    if not options.frozen and options != FrozenOptions(batch=options.batch):
        raise EdgecalError(
            "--frame-size, --threshold and --input-format describe a frozen model. Add --frozen."
        )
    return options if options.frozen or options.batch else None
