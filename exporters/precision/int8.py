"""Choosing which layers run in INT8, by measuring what each does to the detections."""

import logging
from collections.abc import Callable, Mapping, Sequence

import onnx

from edgecal.exporters.graph.editing import rebuild
from edgecal.exporters.precision.judge import Judge
from edgecal.exporters.precision.qdq import Quantiser
from edgecal.exporters.precision.ranges import Feeds
from edgecal.exporters.precision.smoothing import smoothed
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.targets import Profile

log = logging.getLogger("edgecal")

_TRIAL_FRAMES = 16
# With less of the work in INT8, FP16 serves as well on hardware that has it.
_WORTHWHILE_SHARE = 0.65
# Under this sum of scores, about one object's, the images cannot show what INT8 does.
_LEAST_SCORE_MASS = 1.0


def to_int8(
    body: onnx.ModelProto,
    ends: Sequence[str],
    with_scores: Callable[[onnx.ModelProto], onnx.ModelProto],
    frames: Sequence[Feeds],
    profile: Profile,
    tolerance: float,
) -> tuple[onnx.ModelProto, str]:
    """The body up to `ends` in INT8 as far as `tolerance` allows, and a hash of its ranges."""
    trial_frames = frames[:: max(len(frames) // _TRIAL_FRAMES, 1)][:_TRIAL_FRAMES]
    body = smoothed(body, trial_frames)
    scored, body = with_scores(body), rebuild(body, outputs=ends)
    quantiser = Quantiser(body, frames, profile)
    work = {name: layer.work for name, layer in quantiser.layers.items()}
    if not work:
        raise EdgecalError("This network has no layer that INT8 could speed up. Use --precision fp32.")
    judge = Judge(quantiser, scored, trial_frames)
    integer = choose_layers(work, judge.error, judge.errors_alone, tolerance)
    share = sum(work[name] for name in integer) / sum(work.values())
    if judge.score_mass < _LEAST_SCORE_MASS:
        log.warning(
            "The detector finds almost nothing in these images, so INT8's accuracy could not be checked. "
            "Export again with images that show your classes."
        )
    if share < _WORTHWHILE_SHARE:
        log.warning(
            "Only %.0f%% of the network's work runs in INT8, since more would move its scores and boxes too "
            "far. Expect little gain in speed; use --precision fp16, or raise --int8-tolerance.",
            100 * share,
        )
    return quantiser.apply(body, integer), quantiser.digest(integer)


def choose_layers(
    work: Mapping[str, float],
    error: Callable[[Sequence[str]], float],
    errors_alone: Callable[[], Mapping[str, float]],
    tolerance: float,
) -> list[str]:
    """The layers that do the least harm for their work, as many as keep `error` within `tolerance`."""
    if error(list(work)) <= tolerance:
        return list(work)
    harm = errors_alone()
    ranked = sorted(work, key=lambda name: harm[name] / work[name])
    within, beyond = 0, len(ranked)
    # Usually only a few layers must stay in float, so the bisection starts near the end.
    middle = beyond * 7 // 8
    while beyond - within > 1:
        if error(ranked[:middle]) <= tolerance:
            within = middle
        else:
            beyond = middle
        middle = (within + beyond) // 2
    return ranked[:within]
