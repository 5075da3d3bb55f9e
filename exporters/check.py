"""An export's check of itself against the source graph, before any file is written."""

from collections.abc import Sequence

import numpy as np
import onnx

from edgecal.exporters.assemble import Exported
from edgecal.exporters.graph.editing import runner
from edgecal.exporters.sources.layouts import BOXES, SCORES
from edgecal.exporters.sources.source import Source
from edgecal.runtime.calibration.tables import sigmoid
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats import spec as tensors
from edgecal.runtime.formats.identity import Identity
from edgecal.runtime.frames.letterbox import as_float_input, letterbox
from edgecal.runtime.frames.patterns import pattern_frames
from edgecal.runtime.inference.inputs import input_values

_TOLERANCES = {SCORES: 2e-4, BOXES: 0.1}
# A deep network magnifies rounding, so they widen with the source's own, up to this factor.
_MOST_WIDENING = 25
# Lower precision moves every score a little; losing this share of them means that it broke.
_MOST_LOST = 0.5


def check_frames(identity: Identity, count: int = 2) -> list[np.ndarray]:
    return [letterbox(frame, identity).image for frame in pattern_frames(*identity.input_size, count)]


def check_exact(exported: Exported, source: Source) -> None:
    """The candidates must be the source's best scores, and each survivor one of its boxes."""
    identity = exported.spec.identity
    ours, theirs = runner(exported.model), runner(source.layout.model)
    reordered = runner(source.layout.model, optimise=False)
    inputs = input_values(exported.spec, 0.0, None)
    limit = np.tile(identity.input_size[::-1], 2)
    for image in check_frames(identity):
        found = ours(inputs | {tensors.IMAGE: image})
        feeds = {source.layout.model.graph.input[0].name: as_float_input(image, identity)}
        expected, again = theirs(feeds), reordered(feeds)
        score_tolerance, box_tolerance = (
            np.clip(4 * np.abs(expected[name] - again[name]).max(), least, _MOST_WIDENING * least)
            for name, least in _TOLERANCES.items()
        )
        scores, boxes = expected[SCORES], np.clip(expected[BOXES], 0, limit)
        best = -np.sort(-scores[scores > identity.budget.floor])[: identity.budget.candidates]
        best = np.pad(best, (0, identity.budget.candidates - len(best)))
        error = np.abs(np.maximum(sigmoid(found[tensors.LOGITS][0]), identity.budget.floor) - best)
        _require(error.max() < score_tolerance + identity.budget.floor, f"scores differ by {error.max():.2g}")
        for *box, class_id, logit in found[tensors.SURVIVORS][0, :, :6]:
            if logit > tensors.EMPTY:
                alike = np.abs(scores[:, int(class_id)] - sigmoid(logit)) < score_tolerance
                gap = np.abs(boxes[alike] - box).max(axis=1).min(initial=np.inf)
                _require(gap < box_tolerance, f"a box is {gap:.2g} pixels from the source's")


def check_close(exported: Exported, exact: Exported, images: Sequence[np.ndarray]) -> None:
    """At another precision, the candidates' scores must stay near those of FP32."""
    runs = [(runner(graph.model), input_values(graph.spec, 0.0, None)) for graph in (exported, exact)]
    ours, theirs = (
        sigmoid(np.concatenate([run(inputs | {tensors.IMAGE: x})[tensors.LOGITS] for x in images]))
        for run, inputs in runs
    )
    lost = np.abs(ours - theirs).sum() / (theirs.sum() + len(images))
    _require(lost < _MOST_LOST, f"at {exported.spec.precision} the scores move by {lost:.0%}")


def check_frozen(model: onnx.ModelProto, spec: tensors.ModelSpec, original: Exported) -> None:
    images = check_frames(spec.identity, spec.batch)
    batch = np.concatenate(images)
    try:
        found = runner(model)(
            {tensors.IMAGE: as_float_input(batch, spec.identity) if spec.input_format == "float" else batch}
        )
    except Exception as error:  # ONNX Runtime's errors share no other base class.
        raise EdgecalError(f"This graph cannot be frozen with a batch of {spec.batch}: {error}") from error
    run = runner(original.model)
    inputs = input_values(spec, spec.threshold or 0.0, spec.frame_size)
    for image, rows in zip(images, found[tensors.DETECTIONS], strict=True):
        expected = run(inputs | {tensors.IMAGE: image})[tensors.DETECTIONS][0]
        gap = np.abs(rows[:, 4] - expected[:, 4]).sum() / (expected[:, 4].sum() + 1)
        _require(gap < (0.02 if spec.precision == "fp32" else 0.25), "the frozen graph's scores differ")


def _require(holds: bool | np.bool_, finding: str) -> None:
    if not holds:
        raise EdgecalError(
            f"The export failed its check against the source, so nothing was written: {finding}."
        )
