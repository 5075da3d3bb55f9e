"""What the graph saw in one frame before calibration: the input of fitting and of drift."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from edgecal.runtime.formats.run import Survivors
from edgecal.runtime.formats.spec import BOX, EMPTY, LOGITS, SURVIVORS, SurvivorColumn
from edgecal.runtime.frames.letterbox import Letterboxed

# Survivors with a raw score of 0.05 or more are computed whatever the user's threshold.
ALWAYS_OBSERVED_LOGIT = -2.944439


@dataclass(frozen=True)
class Observation:
    survivors: Survivors
    """In the frame's pixels, with `image` all zero."""
    logits: np.ndarray
    """The candidates' raw logits before NMS, highest first: those above the floor, up to the budget."""
    frame: Letterboxed

    @classmethod
    def from_outputs(
        cls, outputs: Mapping[str, np.ndarray], frame: Letterboxed, context: Sequence[str]
    ) -> "Observation":
        rows, logits = outputs[SURVIVORS][0], outputs[LOGITS][0]
        rows = rows[rows[:, SurvivorColumn.LOGIT] > EMPTY]
        survivors = Survivors(
            image=np.zeros(len(rows), np.int32),
            class_id=rows[:, SurvivorColumn.CLASS].astype(np.int32),
            xyxy=frame.placement.to_frame(rows[:, BOX]),
            logit=rows[:, SurvivorColumn.LOGIT],
            size=rows[:, SurvivorColumn.SIZE],
            context=dict(zip(context, rows[:, SurvivorColumn.FIRST_CONTEXT :].T, strict=True)),
        )
        return cls(survivors, logits[logits > EMPTY], frame)
