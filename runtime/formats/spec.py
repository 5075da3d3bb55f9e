"""How an exported model describes itself, and the tensors that it takes and gives."""

from collections.abc import Mapping
from typing import Literal

import msgspec

from edgecal.runtime.calibration.calibrator import Calibrator
from edgecal.runtime.common.files import decode_versioned
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.identity import Identity
from edgecal.runtime.formats.targets import PROFILES, Precision, Profile, Target

VERSION = 1
METADATA_KEY = "edgecal"
# How the names of the nodes after the body begin, and of those among them that calibrate.
TAIL_NODES = "edgecal/tail"
CALIBRATION_NODES = "edgecal/tail/calibration"


# Inputs. `runtime.calibration.table_inputs` names the calibrator's. A frozen model has only the image.
IMAGE = "image"  # uint8 (batch, height, width, 3), BGR, letterboxed
CONTENT = "content"  # float32 (4,): the frame's rectangle in the letterbox, as x1, y1, x2, y2
CUTOFF = "cutoff"  # float32 (1,), CPU targets: raw logits below it skip NMS and calibration
NMS_START = "nms_start"  # float32 (1, candidates), tensorrt target: ones, or the last NMS_STATE

# Outputs, all with the batch first. Boxes are in the letterbox's pixels.
DETECTIONS = "detections"  # float32 (survivors, 7): box, confidence, class, raw confidence; best first
COUNT = "count"  # int32: the rows of DETECTIONS in use; the rest are zero
SETTLED = "settled"  # int32, tensorrt target: 0 where NMS needs more rounds
# These are absent from a frozen model.
NMS_STATE = "nms_state"  # float32 (candidates,), tensorrt target: who is kept after the last round
SURVIVORS = "survivors"  # float32 (survivors, 7 + context): box, class, raw logit, size, context; raw order
LOGITS = "logits"  # float32 (candidates,): raw logits of the candidates before NMS, highest first

# The raw logit of an unused row of SURVIVORS or LOGITS.
EMPTY = -1e4


class ModelSpec(msgspec.Struct, frozen=True, kw_only=True):
    format: str = "edgecal.model"
    version: int = VERSION
    identity: Identity
    target: Target = "cpu"
    precision: Precision = "fp32"
    head: str
    """The source's layout, and whether its head was folded."""
    context: tuple[str, ...]
    """The context features, in the order of SURVIVORS' last columns."""
    calibrates: bool = True
    """False for a timing baseline, which has no calibration nodes and gives raw scores."""
    frozen: bool = False
    frame_size: tuple[int, int] | None = None
    """Height and width of the frames that a frozen model was made for; None for the whole input."""
    threshold: float | str | None = None
    """The threshold inside a frozen model."""
    batch: int = 1
    input_format: Literal["uint8", "float"] = "uint8"
    """`float` takes what the source graph took: (batch, 3, height, width), as `preprocessing` says."""
    calibrator: Calibrator | None = None
    regressor: bytes | None = None
    """An ONNX file that predicts the temperature without labels."""
    tail: bytes | None = None
    """For the openvino target, a copy of the tail as an ONNX file, since ONNX Runtime runs it faster."""

    @property
    def profile(self) -> Profile:
        return PROFILES[self.target]

    def refuse_changes(self, options: Mapping[str, object], what: str) -> None:
        """Export options may repeat what this model has, but it is never rebuilt or requantised."""
        fixed = msgspec.structs.asdict(self.identity.budget)
        fixed |= {"target": self.target, "precision": self.precision, "input_size": self.identity.input_size}
        for name, value in options.items():
            if fixed.get(name) != value:
                raise EdgecalError(
                    f"{what} is exported already, so its {name.replace('_', ' ')} cannot become {value}. "
                    "Start from the source model."
                )

    def encode(self) -> str:
        return msgspec.json.encode(self).decode()

    @classmethod
    def decode(cls, text: str | bytes, what: str) -> "ModelSpec":
        return decode_versioned(text, cls, "model", VERSION, f"The description of {what}")
