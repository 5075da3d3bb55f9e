"""How far a partly quantised network's scores and boxes lie from FP32's. It needs no labels."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from edgecal.exporters.graph.builder import tensor_info
from edgecal.exporters.graph.editing import Index, rebuild, runner
from edgecal.exporters.precision.layers import descendants
from edgecal.exporters.precision.qdq import Quantiser
from edgecal.exporters.precision.ranges import Feeds
from edgecal.exporters.sources.layouts import BOXES, SCORES
from edgecal.runtime.common.reports import with_progress
from edgecal.runtime.inference.boxes import paired_iou

_NOTABLE_SCORE = 0.01
_RANKING_FRAMES = 3


@dataclass(frozen=True)
class _Expected:
    """FP32's outputs where it sees something. Whole tables of a large vocabulary would fill the memory."""

    feeds: Feeds
    anchors: np.ndarray
    scores: np.ndarray
    boxes: np.ndarray

    @classmethod
    def of(cls, feeds: Feeds, outputs: Feeds) -> "_Expected":
        anchors = np.flatnonzero(outputs[SCORES].max(axis=1) > _NOTABLE_SCORE)
        return cls(feeds, anchors, np.abs(outputs[SCORES][anchors]), outputs[BOXES][anchors])

    def squared_error(self, outputs: Feeds) -> float:
        """In the scores' roots, and in IoU weighted by score. An output that is left out has not changed."""
        total = 0.0
        if SCORES in outputs:
            total += ((np.sqrt(np.abs(outputs[SCORES][self.anchors])) - np.sqrt(self.scores)) ** 2).sum()
        if BOXES in outputs:
            total += self.scores.max(axis=1) @ (1 - paired_iou(outputs[BOXES][self.anchors], self.boxes)) ** 2
        return float(total)


class Judge:
    def __init__(self, quantiser: Quantiser, scored: onnx.ModelProto, frames: Sequence[Feeds]) -> None:
        """`scored` is the quantiser's body, extended to SCORES and BOXES."""
        self._quantiser, self._scored = quantiser, scored
        run = runner(scored)
        self._expected = [_Expected.of(feeds, run(feeds)) for feeds in frames]
        self.score_mass = float(sum(frame.scores.sum() for frame in self._expected))
        """The sum of FP32's notable scores: how much there is to judge by."""

    def error(self, integer: Collection[str]) -> float:
        """The squared error per unit of score, with the layers in `integer` in INT8."""
        run = runner(self._quantiser.apply(self._scored, integer, trial=True))
        return sum(frame.squared_error(run(frame.feeds)) for frame in self._expected) / (1 + self.score_mass)

    def errors_alone(self) -> dict[str, float]:
        """Each layer's squared error as the only one in INT8, on the frames that show the most.

        What comes before a layer stays as it is in FP32, so it is computed once for all of them.
        """
        frames = sorted(self._expected, key=lambda frame: -frame.scores.sum())[:_RANKING_FRAMES]
        index, quantiser = Index(self._scored), self._quantiser
        parts = {name: _affected(index, quantiser.tensors([name])) for name in quantiser.layers}
        starts = sorted({x for nodes in parts.values() for x in _starts(index, nodes)})
        untyped = [onnx.ValueInfoProto(name=x) for x in starts if x in index.producer]
        run = runner(rebuild(self._scored, outputs=untyped))
        # The copies let the session's arena go.
        known = [{**frame.feeds, **{k: x.copy() for k, x in run(frame.feeds).items()}} for frame in frames]
        del run

        def error_alone(name: str) -> float:
            nodes, first = parts[name], known[0]
            inputs = [tensor_info(x, first[x].shape, first[x].dtype.type) for x in _starts(index, nodes)]
            outputs = [x for node in nodes for x in node.output if x in (SCORES, BOXES)]
            part = rebuild(self._scored, nodes=nodes, inputs=inputs, outputs=outputs)
            part = quantiser.apply(part, [name], trial=True)
            run = runner(part)
            return sum(x.squared_error(run(feeds)) for x, feeds in zip(frames, known, strict=True))

        return {x: error_alone(x) for x in with_progress(parts, "Trying each layer in INT8", len(parts))}


def _affected(index: Index, rounded: set[str]) -> list[onnx.NodeProto]:
    """The nodes that rounding these tensors reaches. Pixels are taken from before their cast."""
    casts = [node for name in rounded if (node := index.made_by(name, "Cast"))]
    return descendants(index, rounded | {node.input[0] for node in casts})


def _starts(index: Index, nodes: Iterable[onnx.NodeProto]) -> list[str]:
    """The tensors that `nodes` take from the rest of the network."""
    made = {name for node in nodes for name in node.output}
    return sorted({x for node in nodes for x in node.input if x} - made - index.constants.keys())
