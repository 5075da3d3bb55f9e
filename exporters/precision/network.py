"""A network at the precision that the user asked for."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx

from edgecal.exporters.precision.fp16 import to_fp16
from edgecal.exporters.precision.int8 import to_int8
from edgecal.runtime.formats.spec import IMAGE
from edgecal.runtime.formats.targets import INT8_TOLERANCE, Precision, Profile


@dataclass(frozen=True)
class Trial:
    """What INT8 needs to take its ranges and to judge its effect."""

    ends: Sequence[str]
    """The body's outputs that the tail reads. The others serve only `with_scores`."""
    with_scores: Callable[[onnx.ModelProto], onnx.ModelProto]
    """Extends the body to a model whose outputs are SCORES and BOXES."""
    frames: Sequence[np.ndarray]
    """Letterboxed uint8 images, each with a batch axis."""
    feeds: Mapping[str, np.ndarray] = field(default_factory=dict)
    """Values for every input but the image, such as live prompts."""
    tolerance: float | None = None
    """The largest error that INT8 may cause; by default INT8_TOLERANCE."""


@dataclass(frozen=True)
class Network:
    model: onnx.ModelProto
    int8_ranges: str | None = None
    """A hash of the ranges and rounded weights, for the identity."""


def at_precision(body: onnx.ModelProto, precision: Precision, profile: Profile, trial: Trial) -> Network:
    """Inputs and outputs stay float32 at every precision."""
    if precision == "int8":
        frames = [{IMAGE: frame, **trial.feeds} for frame in trial.frames]
        tolerance = INT8_TOLERANCE if trial.tolerance is None else trial.tolerance
        return Network(*to_int8(body, trial.ends, trial.with_scores, frames, profile, tolerance))
    return Network(to_fp16(body) if precision == "fp16" else body)
