"""Choosing which convolutions run in INT8, by measuring what each does to the detections."""

import hashlib
from collections.abc import Collection, Sequence

import numpy as np
import onnx

from edgecal.exporters.graph.editing import rebuild, runner
from edgecal.exporters.precision.qdq import Quantiser
from edgecal.exporters.sources.layouts import BOXES, SCORES
from edgecal.runtime.common.reports import with_progress
from edgecal.runtime.formats.spec import IMAGE
from edgecal.runtime.formats.targets import Profile
from edgecal.runtime.inference.boxes import paired_iou

_RANKING_FRAMES, _TRIAL_FRAMES = 5, 16
# See `_Judge.error`. On the stand-in, the mAP lost at this error is within the noise of 450 images.
_TOLERANCE = 0.012
# Beyond this share of the work in float, FP16 serves better than INT8.
_MOST_IN_FLOAT = 0.35
# Writing and activating one output costs about as much as this many multiplications.
_WORK_PER_OUTPUT = 50
_NOTABLE_SCORE = 0.01


def to_int8(
    body: onnx.ModelProto,
    ends: Sequence[str],
    scored: onnx.ModelProto,
    frames: Sequence[np.ndarray],
    profile: Profile,
) -> tuple[onnx.ModelProto, str]:
    """The body up to `ends` in INT8, and a hash of its ranges. `scored` also gives scores and boxes."""
    body = rebuild(body, outputs=ends)
    quantiser = Quantiser(body, frames, profile)
    judge = _Judge(quantiser, scored, frames[:: max(len(frames) // _TRIAL_FRAMES, 1)][:_TRIAL_FRAMES])
    work = {
        name: np.prod(quantiser.index.shape(name), dtype=float) * (weights[0].size + _WORK_PER_OUTPUT)
        for name, (weights, _, _) in quantiser.weights.items()
    }
    layers = with_progress(work, "Trying each layer in INT8", len(work))
    harm = {name: judge.error([name], _RANKING_FRAMES) / work[name] for name in layers}
    integer = sorted(work, key=harm.__getitem__)
    while judge.error(integer, _TRIAL_FRAMES) > _TOLERANCE:
        if sum(work[name] for name in integer[:-1]) < (1 - _MOST_IN_FLOAT) * sum(work.values()):
            break
        integer.pop()
    quantised = quantiser.apply(body, integer)
    digest = hashlib.sha256(profile.name.encode())
    for name in sorted(integer):
        digest.update(np.float32(quantiser.scales[quantiser.convolutions[name].input[0]].step).tobytes())
        digest.update(quantiser.weights[name][0].tobytes())
    return quantised, digest.hexdigest()


class _Judge:
    """Compares a partly quantised network with FP32, at the anchors where FP32 sees something."""

    def __init__(self, quantiser: Quantiser, scored: onnx.ModelProto, frames: Sequence[np.ndarray]) -> None:
        self.quantiser, self.scored, self.frames = quantiser, scored, frames
        run = runner(scored)
        # Only the scores that count are kept: whole tables of a large vocabulary would fill the memory.
        self.expected = [_notable(run({IMAGE: frame})) for frame in frames]

    def error(self, integer: Collection[str], frames: int) -> float:
        """Squared change in root score plus squared loss of IoU, per unit of score. It needs no labels."""
        run = runner(self.quantiser.apply(self.scored, integer))
        total, mass = 0.0, 1.0
        for frame, (anchors, scores, boxes) in zip(self.frames[:frames], self.expected, strict=False):
            found = run({IMAGE: frame})
            total += ((np.sqrt(np.abs(found[SCORES][anchors])) - np.sqrt(scores)) ** 2).sum()
            total += scores.max(axis=1) @ (1 - paired_iou(found[BOXES][anchors], boxes)) ** 2
            mass += scores.sum()
        return total / mass


def _notable(outputs: dict[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    anchors = np.flatnonzero(outputs[SCORES].max(axis=1) > _NOTABLE_SCORE)
    return anchors, np.abs(outputs[SCORES][anchors]), outputs[BOXES][anchors]
