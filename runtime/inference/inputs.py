"""The values of an exported graph's inputs."""

import numpy as np

from edgecal.runtime.calibration.table_inputs import (
    THRESHOLDS,
    class_thresholds,
    lowest_useful_logit,
    table_inputs,
)
from edgecal.runtime.calibration.tables import Tables
from edgecal.runtime.formats import spec as tensors
from edgecal.runtime.formats.spec import ModelSpec
from edgecal.runtime.frames.letterbox import Placement


def input_values(
    spec: ModelSpec, threshold: float | str, frame_size: tuple[int, int] | None
) -> dict[str, np.ndarray]:
    """A value for every input but the image, whatever the target."""
    identity = spec.identity
    values = table_inputs(
        spec.calibrator.tables if spec.calibrator else Tables(), len(identity.vocabulary), spec.context
    )
    values[THRESHOLDS] = class_thresholds(threshold, identity.vocabulary, spec.calibrator)
    height, width = frame_size or identity.input_size
    return values | {
        tensors.CUTOFF: np.array([lowest_useful_logit(values)], np.float32),
        tensors.CONTENT: Placement.of(width, height, identity).content,
        tensors.NMS_START: np.ones((1, identity.budget.candidates), np.float32),
    }
