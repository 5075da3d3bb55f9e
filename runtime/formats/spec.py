"""How an exported model describes itself, and the tensors that it takes and gives."""

from collections.abc import Mapping
from typing import Literal

import msgspec
import numpy as np

from edgecal.runtime.calibration.calibrator import Calibrator
from edgecal.runtime.common.files import decode_versioned
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.identity import Identity, is_padding
from edgecal.runtime.formats.targets import PROFILES, Precision, Profile, Target

VERSION = 2
METADATA_KEY = "edgecal"
# How the names of the nodes after the body begin, and of those among them that calibrate.
TAIL_NODES = "edgecal/tail"
CALIBRATION_NODES = "edgecal/tail/calibration"

# Inputs. `runtime.calibration.table_inputs` names the calibrator's. A frozen model has only the image.
IMAGE = "image"  # uint8 (batch, height, width, 3), BGR, letterboxed
CONTENT = "content"  # float32 (4,): the frame's rectangle in the letterbox, as x1, y1, x2, y2
LONG_SIDE = "long_side"  # float32 (1,): what the root of a box's area is divided by, to give its size
# float32 (2,): the raw logits under which no box can pass its threshold, and no box that suppresses none.
USEFUL_LOGITS = "useful_logits"
CUTOFF = "cutoff"  # float32 (1,), CPU targets of version 1: raw logits below it skip NMS and calibration
# With live prompts.
TEXT = "edgecal/text"  # float32 (slots, width): the prompts' embeddings. Unused slots repeat a used one.
SLOTS_IN_USE = "slots_in_use"  # float32 (slots,): 1 or 0
# On CPU targets.
MOST_CANDIDATES = "most_candidates"  # int32 (1,): how far the candidates may grow in a crowd
# On the tensorrt target, where a frame that needs more work is run again.
NMS_START = "nms_start"  # float32 (1, candidates): ones, or the last NMS_STATE
GIVEN_PAIRS = "given_pairs"  # int32 (1, candidates): places in PAIR_SCORES; NO_PAIR first lets the graph pick
GIVEN_SURVIVORS = "given_survivors"  # int32 (1,): how many of GIVEN_PAIRS survived the last run
GIVEN_SUMS = "given_sums"  # float32 (1, 2, survivors): zeros, or the last SUPPRESSED_SUMS
# In a batch, these hold every frame's value, joined along the first axis.
PER_FRAME_INPUTS = (CONTENT, LONG_SIDE, MOST_CANDIDATES, NMS_START, GIVEN_PAIRS, GIVEN_SURVIVORS, GIVEN_SUMS)

# Outputs, all with the batch first. Boxes are in the letterbox's pixels.
DETECTIONS = "detections"  # float32 (survivors, DetectionColumn), most confident first
COUNT = "count"  # int32: the rows of DETECTIONS in use; the rest are zero
TRUNCATED = "truncated"  # int32: 1 where a box that might pass its threshold was left out
STATUS = "status"  # int32: a sum of Status flags
SETTLED = "settled"  # int32, tensorrt target: 0 where NMS needs more rounds
# These are absent from a frozen model.
SURVIVORS = "survivors"  # float32 (survivors, SurvivorColumn), by falling raw score
LOGITS = "logits"  # float32 (candidates,): raw logits of the best candidates before NMS, highest first
# On the tensorrt target, to go on from.
NMS_STATE = "nms_state"  # float32 (candidates,): who is kept after the last round
PAIR_SCORES = "pair_scores"  # float32 or float16 (anchors, classes): raw logits
PAIRS = "pairs"  # float32 (2, candidates): each one's anchor and class; survivors first, in order
SUPPRESSED_SUMS = "suppressed_sums"  # float32 (2, survivors): of suppressed scores, and of those times IoU

# The raw logit of an unused row of SURVIVORS or LOGITS.
EMPTY = -1e4
NO_PAIR = -1
# A raw score of 0.02. In a crowd every pair above it is a candidate, whatever the budget and threshold,
# so that each box's context is whole. Of 453 COCO images, none has that many.
CROWD_LOGIT = -3.8918203

BOX = slice(0, 4)
"""The columns x1, y1, x2, y2 of DETECTIONS and SURVIVORS."""


class DetectionColumn:
    CONFIDENCE, CLASS, RAW_CONFIDENCE = 4, 5, 6
    COUNT = 7


class SurvivorColumn:
    CLASS, LOGIT, SIZE = 4, 5, 6
    FIRST_CONTEXT = 7
    """The context features follow, in the order of `ModelSpec.context`."""


class Status:
    NEEDS_CANDIDATES = 1
    """Pairs beyond the candidates may change the result."""
    TOO_MANY_SURVIVORS = 2
    """A box that might pass its threshold lies beyond the limit on survivors."""
    NOT_FINITE = 4
    """The network gave NaN or an infinite logit."""


class LivePrompts(msgspec.Struct, frozen=True, kw_only=True):
    """What a model needs to take other prompts than those of its identity."""

    max_prompts: int
    """Not counting a padding prompt."""
    embeddings: bytes
    """Little-endian float32, one row for each prompt of the identity."""
    encoder: str | None
    """The hash of the text encoder's weights. None if the embeddings came from a file."""
    interact: bool
    """Whether one prompt moves the scores of the others."""

    def rows(self, prompts: int) -> np.ndarray:
        return np.frombuffer(self.embeddings, "<f4").reshape(prompts, -1)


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
    threshold: float | str | dict[str, float | str] | None = None
    """The threshold inside a frozen model."""
    batch: int = 1
    input_format: Literal["uint8", "float"] = "uint8"
    """`float` takes what the source graph took: (batch, 3, height, width), as `preprocessing` says."""
    calibrator: Calibrator | None = None
    regressor: bytes | None = None
    """An ONNX file that predicts the temperature without labels."""
    tail: bytes | None = None
    """For the openvino target, a copy of the tail as an ONNX file, since ONNX Runtime runs it faster."""
    prompts: LivePrompts | None = None
    """None where the vocabulary is fixed."""

    @property
    def class_slots(self) -> int:
        """How many classes the graph scores, in use or not."""
        vocabulary = self.identity.vocabulary
        if self.prompts is None:
            return len(vocabulary)
        return self.prompts.max_prompts + sum(map(is_padding, vocabulary))

    @property
    def profile(self) -> Profile:
        return PROFILES[self.target]

    def refuse_changes(self, options: Mapping[str, object], what: str) -> None:
        """Export options may repeat what this model has, but it is never rebuilt or requantised."""
        fixed = msgspec.structs.asdict(self.identity.budget)
        fixed |= {"target": self.target, "precision": self.precision, "input_size": self.identity.input_size}
        fixed["no_calibration"] = not self.calibrates
        fixed["max_prompts"] = self.prompts.max_prompts if self.prompts else None
        fixed["template"] = self.identity.template
        for name, value in options.items():
            if fixed.get(name) != value:
                raise EdgecalError(
                    f"{what} is exported already, and --{name.replace('_', '-')} cannot change it. "
                    "Leave that option out, or export again from the source model."
                )

    def encode(self) -> str:
        return msgspec.json.encode(self).decode()

    @classmethod
    def decode(cls, text: str | bytes, what: str) -> "ModelSpec":
        return decode_versioned(text, cls, "model", VERSION, f"The description of {what}")
