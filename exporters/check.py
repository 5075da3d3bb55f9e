"""An export's check of itself against the source graph, before any file is written."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import msgspec
import numpy as np

from edgecal.exporters.assemble import Exported, resize_refusal
from edgecal.exporters.graph.builder import Builder, tensor_info
from edgecal.exporters.graph.editing import opset_of, rebuild, runner
from edgecal.exporters.rewrites.attention import rewrite_attention
from edgecal.exporters.sources.head import Level
from edgecal.exporters.sources.layouts import BOXES, SCORES, Grid, decode_maps, require_finite
from edgecal.exporters.sources.source import Source
from edgecal.runtime.calibration.tables import sigmoid
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats import spec as tensors
from edgecal.runtime.formats.identity import Identity
from edgecal.runtime.formats.spec import BOX, SurvivorColumn
from edgecal.runtime.frames.letterbox import as_float_input, letterbox
from edgecal.runtime.frames.patterns import pattern_frames
from edgecal.runtime.inference.inputs import input_values

Tensors = Mapping[str, np.ndarray]

# In probability and in pixels.
_TOLERANCES = {SCORES: 2e-4, BOXES: 0.1}
# A deep network magnifies rounding, so they may widen to a multiple of the source's own, up to a limit.
_ROUNDING_MULTIPLE = 4
_MOST_WIDENING = 25
# Lower precision moves every score a little; losing this share of them means that it broke.
_MOST_LOST = 0.5


def check_frames(identity: Identity, count: int = 2) -> list[np.ndarray]:
    return [letterbox(frame, identity).image for frame in pattern_frames(*identity.input_size, count)]


def check_exact(exported: Exported, source: Source) -> None:
    """The candidates must be the source's best scores, and each survivor one of its boxes."""
    identity, model = exported.spec.identity, source.layout.model
    ours, theirs = runner(exported.model), runner(model)
    inputs = input_values(exported.spec, 0.0, None)
    for image in check_frames(identity):
        feeds = {model.graph.input[0].name: as_float_input(image, identity)}
        expected = theirs(feeds)
        require_finite(expected, "The model")
        found = ours(inputs | {tensors.IMAGE: image})
        if _disagreement(found, expected, identity, _TOLERANCES):
            widened = _widened(expected, runner(model, optimise=False)(feeds))
            if finding := _disagreement(found, expected, identity, widened):
                raise _failure(finding)


def _widened(expected: Tensors, again: Tensors) -> dict[str, float]:
    """Tolerances that allow for how far the source differs from itself when its sums are reordered."""
    own = {name: float(np.abs(expected[name] - again[name]).max()) for name in _TOLERANCES}
    return {
        name: min(max(_ROUNDING_MULTIPLE * own[name], tight), _MOST_WIDENING * tight)
        for name, tight in _TOLERANCES.items()
    }


def _disagreement(
    found: Tensors, expected: Tensors, identity: Identity, tolerances: Mapping[str, float]
) -> str | None:
    budget, scores = identity.budget, expected[SCORES]
    boxes = np.clip(expected[BOXES], 0, np.tile(identity.input_size[::-1], 2))
    best = -np.sort(-scores[scores > budget.floor])[: budget.candidates]
    best = np.pad(best, (0, budget.candidates - len(best)))
    error = np.abs(np.maximum(sigmoid(found[tensors.LOGITS][0]), budget.floor) - best).max()
    if not error < tolerances[SCORES] + budget.floor:
        return f"scores differ by {error:.2g}"
    for row in found[tensors.SURVIVORS][0]:
        if (logit := row[SurvivorColumn.LOGIT]) > tensors.EMPTY:
            alike = np.abs(scores[:, int(row[SurvivorColumn.CLASS])] - sigmoid(logit)) < tolerances[SCORES]
            gap = np.abs(boxes[alike] - row[BOX]).max(axis=1).min(initial=np.inf)
            if not gap < tolerances[BOXES]:
                return f"a box is {gap:.2g} pixels from the source's"
    return None


def resized_source(source: Source, head: Sequence[Level], size: tuple[int, int]) -> Source:
    """What to check a resized export against: the source's own layers at `size`, and a plain, whole head.

    Only the attention is rewritten, since exporters build the input size into it.
    """
    layout = source.layout
    assert layout.grid is not None
    grid, image = Grid(size, layout.grid.strides), layout.model.graph.input[0].name
    branches = ([level.classes for level in head], [level.box for level in head])
    body = rebuild(layout.model, outputs=list({x.input: None for layers in branches for x in layers}))
    body = rebuild(rewrite_attention(body, size, False), inputs=[tensor_info(image, (1, 3, *size))])
    try:
        maps = runner(body)({image: np.zeros((1, 3, *size), np.float32)})
    except Exception as error:  # ONNX Runtime's errors share no other base class.
        raise resize_refusal(source) from error
    if any([maps[x.input].shape[2:] for x in layers] != grid.levels for layers in branches):
        raise resize_refusal(source)

    graph = Builder("edgecal/resized", opset_of(body))
    logit_maps, side_maps = (
        [graph.value(x.input).op("Conv", x.weights, x.bias) for x in layers] for layers in branches
    )
    logits, boxes = decode_maps(logit_maps, side_maps, len(head[0].box.bias) // 4, grid)
    ends = {SCORES: logits.op("Sigmoid").name, BOXES: boxes.name}
    model = rebuild(body, graph, outputs=list(ends), replace=ends)
    resized = replace(layout, model=model, grid=grid, anchors=grid.count, has_logits=False)
    return Source(resized, msgspec.structs.replace(source.identity, input_size=size))


def check_close(exported: Exported, exact: Exported, images: Sequence[np.ndarray]) -> None:
    """At another precision, the candidates' scores must stay near those of FP32."""
    runs = [(runner(graph.model), input_values(graph.spec, 0.0, None)) for graph in (exported, exact)]
    ours, theirs = (
        sigmoid(np.concatenate([run(inputs | {tensors.IMAGE: x})[tensors.LOGITS] for x in images]))
        for run, inputs in runs
    )
    lost = np.abs(ours - theirs).sum() / (theirs.sum() + len(images))
    if not np.isfinite(lost):
        raise _failure(f"at {exported.spec.precision} the network overflows; use --precision fp32")
    if lost >= _MOST_LOST:
        raise _failure(f"at {exported.spec.precision} the scores move by {lost:.0%}; use --precision fp32")


def _failure(finding: str) -> EdgecalError:
    return EdgecalError(f"The export failed its check against the source, so nothing was written: {finding}.")
