"""The context features: evidence about a survivor beyond its own score and size.

A feature may look at higher-ranked survivors and at any candidate, but never at a lower-ranked
survivor. That lets the runtime skip survivors which cannot reach the threshold.
"""

from dataclasses import dataclass

import numpy as np
import onnx

from edgecal.exporters.boxes import TINY_AREA, areas, intersections, ious
from edgecal.exporters.builder import Builder, Value

# Computed from the survivors alone, so a results file has them too.
SURVIVOR_FEATURES = ("overlap", "cover", "class_rank", "rival_overlap")
# These need what NMS threw away.
GRAPH_FEATURES = ("suppressed_mass", "suppressed_iou", "rival_gap")
FEATURES = SURVIVOR_FEATURES + GRAPH_FEATURES
# Higher ranks occur in a few crowd scenes only, and a fit would learn those scenes by heart.
_HIGHEST_RANK = 6


@dataclass(frozen=True)
class Boxes:
    """Candidates or survivors, by falling raw score. There is always at least one row."""

    xyxy: Value
    """(n, 4), clipped to the frame."""
    classes: Value
    """float32 (n,)."""
    logits: Value
    """(n,); `spec.EMPTY` in unused rows, which come last."""
    ranks: Value
    """float32 (n,): the place among the candidates, rising."""

    def take(self, rows: Value) -> "Boxes":
        return Boxes(*(column.take(rows) for column in vars(self).values()))


def survivor_features(survivors: Boxes) -> list[Value]:
    """SURVIVOR_FEATURES, each (n,)."""
    area = areas(survivors.xyxy)
    ahead = survivors.ranks < survivors.ranks.unsqueeze(1)
    same_class = survivors.classes.unsqueeze(1).op("Equal", survivors.classes)
    peers = (ahead & same_class).cast()
    shared = intersections(survivors.xyxy, survivors.xyxy)
    iou, scores = ious(shared, area, area), survivors.logits.sigmoid()
    return [
        (iou * peers).max(1),
        (shared * peers * scores).max(1) / (area + TINY_AREA),
        (peers.sum(1).clip(0, _HIGHEST_RANK) + 1.0).op("Log"),
        (iou * (ahead.cast() - peers) * scores).max(1),
    ]


def graph_features(survivors: Boxes, candidates: Boxes, anchor_best: Value, nms_iou: float) -> list[Value]:
    """GRAPH_FEATURES, each (n,). `anchor_best` is the best logit of any class at each survivor's anchor."""
    iou = ious(intersections(survivors.xyxy, candidates.xyxy), areas(survivors.xyxy), areas(candidates.xyxy))
    behind = candidates.ranks > survivors.ranks.unsqueeze(1)
    same_class = survivors.classes.unsqueeze(1).op("Equal", candidates.classes)
    suppressed = (behind & same_class & (iou > nms_iou)).cast() * candidates.logits.sigmoid()
    mass = suppressed.sum(1)
    mean_iou = (suppressed * iou).sum(1) / (mass + TINY_AREA)
    return [(mass / survivors.logits.sigmoid() + 1.0).op("Log"), mean_iou, anchor_best - survivors.logits]


def survivor_features_model() -> onnx.ModelProto:
    """The same nodes as a model of their own, for one image's rows of a results file."""
    graph = Builder()
    boxes = Boxes(
        graph.input("xyxy", ["n", 4]), *(graph.input(n, ["n"]) for n in ("classes", "logits", "ranks"))
    )
    for name, feature in zip(SURVIVOR_FEATURES, survivor_features(boxes), strict=True):
        graph.output(name, feature, ["n"], np.float32)
    return graph.model()
