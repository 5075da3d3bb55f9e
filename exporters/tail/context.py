"""The context features: evidence about a survivor beyond its own score and size.

A feature may look at higher-ranked survivors and at any candidate, but never at a lower-ranked
survivor. That lets the runtime skip survivors which cannot reach the threshold.
"""

from dataclasses import dataclass, replace

import numpy as np
import onnx

from edgecal.exporters.graph.boxes import TINY_AREA, Overlaps
from edgecal.exporters.graph.builder import Builder, Value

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


@dataclass(frozen=True)
class Pairs:
    """Other boxes in the rows, against the survivors in the columns."""

    overlaps: Overlaps
    same_class: Value
    ranks: Value
    """(rows, 1)."""
    scores: Value
    """(rows, 1)."""

    @classmethod
    def of(cls, others: Boxes, survivors: Boxes) -> "Pairs":
        return cls(
            Overlaps.of(others.xyxy, survivors.xyxy),
            others.classes.unsqueeze(1).op("Equal", survivors.classes).cast(),
            others.ranks.unsqueeze(1),
            others.logits.unsqueeze(1).op("Sigmoid"),
        )

    def take(self, rows: Value) -> "Pairs":
        """Cheaper than comparing those rows afresh: on a CPU, the number of nodes is what costs."""
        overlaps = replace(
            self.overlaps, iou=self.overlaps.iou.take(rows), shared=self.overlaps.shared.take(rows)
        )
        return Pairs(overlaps, *(table.take(rows) for table in (self.same_class, self.ranks, self.scores)))


def survivor_features(pairs: Pairs, survivors: Boxes) -> list[Value]:
    """SURVIVOR_FEATURES, each (1, n), from the survivors against themselves."""
    overlaps, ahead = pairs.overlaps, (pairs.ranks < survivors.ranks).cast()
    peers = ahead * pairs.same_class
    return [
        (overlaps.iou * peers).max(0, keepdims=True),
        (overlaps.shared * peers * pairs.scores).max(0, keepdims=True) / overlaps.column_areas,
        (peers.sum(0, keepdims=True).clip(0, _HIGHEST_RANK) + 1.0).op("Log"),
        (overlaps.iou * (ahead - peers) * pairs.scores).max(0, keepdims=True),
    ]


def graph_features(pairs: Pairs, survivors: Boxes, anchor_best: Value, nms_iou: float) -> list[Value]:
    """GRAPH_FEATURES, each (1, n), from the candidates against the survivors.

    `anchor_best` is the best logit of any class at each survivor's anchor.
    """
    iou = pairs.overlaps.iou
    suppressed = ((pairs.ranks > survivors.ranks) & (iou > nms_iou)).cast() * pairs.same_class * pairs.scores
    mass = suppressed.sum(0, keepdims=True)
    return [
        (mass / (survivors.logits.op("Sigmoid") + TINY_AREA) + 1.0).op("Log"),
        (suppressed * iou).sum(0, keepdims=True) / (mass + TINY_AREA),
        (anchor_best - survivors.logits).unsqueeze(0),
    ]


def survivor_features_model() -> onnx.ModelProto:
    """The same nodes as a model of their own, for one image's rows of a results file."""
    graph = Builder()
    boxes = Boxes(
        graph.input("xyxy", ["n", 4]), *(graph.input(n, ["n"]) for n in ("classes", "logits", "ranks"))
    )
    for name, feature in zip(
        SURVIVOR_FEATURES, survivor_features(Pairs.of(boxes, boxes), boxes), strict=True
    ):
        graph.output(name, feature.reshape(-1), ["n"], np.float32)
    return graph.model()
