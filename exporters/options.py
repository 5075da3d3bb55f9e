"""The choices that shape an export."""

from dataclasses import dataclass, fields
from typing import Any, Literal, get_args

from edgecal.exporters.vocabulary import Classes
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.files import PathLike
from edgecal.runtime.identity import Budget
from edgecal.runtime.spec import Precision, Target

MAX_INPUT_SIDE = 4096
MAX_BATCH = 64
DEFAULT_NMS_ROUNDS = 12


@dataclass(frozen=True, kw_only=True)
class GraphOptions:
    """How a source model becomes a graph. None leaves the default, or what an exported model has."""

    target: Target | None = None
    precision: Precision | None = None
    classes: Classes | None = None
    add_padding: bool | None = None
    """Append the blank padding prompt to `classes`."""
    text_embeddings: PathLike | None = None
    input_size: tuple[int, int] | None = None
    """Height and width."""
    floor: float | None = None
    candidates: int | None = None
    nms_iou: float | None = None
    survivors: int | None = None
    nms_rounds: int | None = None
    no_calibration: bool | None = None
    """Leave out the calibration nodes, to time what they cost."""

    def __post_init__(self) -> None:
        for name, allowed in (("target", get_args(Target)), ("precision", get_args(Precision))):
            if getattr(self, name) not in (None, *allowed):
                raise EdgecalError(
                    f"The {name} must be one of {', '.join(allowed)}; got {getattr(self, name)!r}."
                )
        if self.input_size and not all(
            side % 32 == 0 and 64 <= side <= MAX_INPUT_SIDE for side in self.input_size
        ):
            raise EdgecalError(
                f"Each side of the input size must be a multiple of 32 from 64 to {MAX_INPUT_SIDE}; "
                f"got {self.input_size[0]}x{self.input_size[1]}."
            )
        if self.nms_rounds is not None and not 1 <= self.nms_rounds <= 256:
            raise EdgecalError(f"Expected 1 to 256 NMS rounds; got {self.nms_rounds}.")
        self.budget()

    def given(self) -> dict[str, Any]:
        return {f.name: getattr(self, f.name) for f in fields(self) if getattr(self, f.name) is not None}

    def budget(self) -> Budget:
        chosen = {name: value for name, value in self.given().items() if name in Budget.__struct_fields__}
        usual = Budget()
        chosen.setdefault("survivors", min(usual.survivors, chosen.get("candidates", usual.candidates)))
        return Budget(**chosen)


@dataclass(frozen=True, kw_only=True)
class FrozenOptions:
    """What a frozen model fixes, since the image is its only input."""

    frame_size: tuple[int, int] | None = None
    """Height and width of the frames; by default the content fills the input."""
    threshold: float | str = 0.25
    batch: int = 1
    input_format: Literal["uint8", "float"] = "uint8"

    def __post_init__(self) -> None:
        if not 1 <= self.batch <= MAX_BATCH:
            raise EdgecalError(f"Expected a batch of 1 to {MAX_BATCH}; got {self.batch}.")
        if self.input_format not in ("uint8", "float"):
            raise EdgecalError(f"The input format must be uint8 or float; got {self.input_format!r}.")
        if self.frame_size and min(self.frame_size) < 1:
            raise EdgecalError(f"The frame size must be positive; got {self.frame_size}.")
