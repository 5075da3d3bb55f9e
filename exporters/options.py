"""The choices that shape an export."""

from dataclasses import dataclass, fields, replace
from typing import Any, TypedDict, get_args

from edgecal.runtime.common.files import PathLike
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.identity import NAME, Budget
from edgecal.runtime.formats.targets import DEFAULT_TARGET, PROFILES, Precision, Profile, Target
from edgecal.runtime.formats.vocabulary import Classes

MAX_INPUT_SIDE = 4096
MAX_PROMPTS = 4096


class GraphKeywords(TypedDict, total=False):
    """The fields of `GraphOptions`, as the keywords of a public call."""

    target: Target | None
    precision: Precision | None
    int8_tolerance: float | None
    classes: Classes | None
    add_padding: bool | None
    no_padding: bool | None
    rename_classes: bool | None
    template: str | None
    text_model: PathLike | None
    text_embeddings: PathLike | None
    max_prompts: int | None
    input_size: tuple[int, int] | None
    floor: float | None
    candidates: int | None
    nms_iou: float | None
    survivors: int | None
    nms_rounds: int | None
    no_calibration: bool | None


@dataclass(frozen=True, kw_only=True)
class GraphOptions:
    """How a source model becomes a graph. None leaves the default, or what an exported model has."""

    target: Target | None = None
    precision: Precision | None = None
    int8_tolerance: float | None = None
    """How far INT8 may move the scores and boxes. Infinity quantises every layer."""
    classes: Classes | None = None
    add_padding: bool | None = None
    """Append the blank padding prompt to `classes`."""
    no_padding: bool | None = None
    """Leave out the padding prompt that an official YOLO-World checkpoint gets by default."""
    rename_classes: bool | None = None
    """Let `classes` relabel the classes that a graph has built in."""
    template: str | None = None
    """What the text encoder reads for a class, with NAME in the place of its name."""
    text_model: PathLike | None = None
    """CLIP's folder or hub name, for a checkpoint that lacks a text tower or a tokenizer."""
    text_embeddings: PathLike | None = None
    """A .npy file with a row per prompt, in the place of a text encoder."""
    max_prompts: int | None = None
    """Make the prompts an input of the graph, with room for this many."""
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
        if self.int8_tolerance is not None and not (self.int8_tolerance > 0 and self.precision == "int8"):
            raise EdgecalError("--int8-tolerance takes a number above 0, and goes with --precision int8.")
        if self.max_prompts is not None and not 1 <= self.max_prompts <= MAX_PROMPTS:
            raise EdgecalError(f"--max-prompts must be from 1 to {MAX_PROMPTS}; got {self.max_prompts}.")
        if self.template is not None and NAME not in self.template:
            raise EdgecalError(
                f"The template must hold {NAME} where the class name goes, as in 'a photo of a {NAME}'; "
                f"got {self.template!r}."
            )
        if self.add_padding and self.no_padding:
            raise EdgecalError("--add-padding and --no-padding contradict each other. Leave one out.")
        self.budget()

    @property
    def profile(self) -> Profile:
        return PROFILES[self.target or DEFAULT_TARGET]

    def in_fp32(self) -> "GraphOptions":
        return replace(self, precision="fp32", int8_tolerance=None)

    def given(self) -> dict[str, Any]:
        return {f.name: getattr(self, f.name) for f in fields(self) if getattr(self, f.name) is not None}

    def budget(self) -> Budget:
        chosen = {name: value for name, value in self.given().items() if name in Budget.__struct_fields__}
        usual = Budget()
        chosen.setdefault("survivors", min(usual.survivors, chosen.get("candidates", usual.candidates)))
        return Budget(**chosen)
