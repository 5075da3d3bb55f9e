"""The context features: evidence about a survivor beyond its own score and size.

No feature may depend on the user's threshold, and the runtime skips survivors that cannot reach
it. So a feature looks only at the candidates, at higher-ranked survivors, and at those above
FRAME_FLOOR, which are never skipped. Calibrators name their features: never change what one means.
"""

from dataclasses import dataclass

import numpy as np
import onnx

from edgecal.exporters.graph.boxes import TINY_AREA, Overlaps
from edgecal.exporters.graph.builder import Builder, Value
from edgecal.runtime.calibration.tables import sigmoid
from edgecal.runtime.inference.observation import ALWAYS_OBSERVED_LOGIT

# From the survivors ahead of a box.
RANKED_FEATURES = ("overlap", "cover", "class_rank", "rival_overlap", "class_best", "overlap_mass")
# From the frame's leading survivors, ahead of a box or behind it, and from its place in the frame.
FRAME_FEATURES = (
    *("class_mass", "enclosed_mass", "rival_mass", "frame_mass"),
    *("likeness", "size_in_class", "size_in_frame", "off_centre"),
)
# Computed from the survivors alone, so a results file has them too.
SURVIVOR_FEATURES = RANKED_FEATURES + FRAME_FEATURES
# These need what NMS threw away.
GRAPH_FEATURES = ("suppressed_mass", "suppressed_iou", "rival_gap")
FEATURES = SURVIVOR_FEATURES + GRAPH_FEATURES
# All that a model of format version 1 computes.
FIRST_RELEASE_FEATURES = ("overlap", "cover", "class_rank", "rival_overlap", *GRAPH_FEATURES)

# A survivor speaks for its frame with the weight by which its raw score passes this.
FRAME_FLOOR = float(sigmoid(ALWAYS_OBSERVED_LOGIT))
# Only this many do. More gained nothing, and the cost of every frame feature grows with it.
LEADING_SURVIVORS = 64
# Higher ranks occur in a few crowd scenes only, and a fit would learn those scenes by heart.
_HIGHEST_RANK = 6
# Masses enter as log(1 + gain * mass), so that the first weak neighbour already shows.
_MASS_GAIN = 4.0
# Added to a mean's total weight, which draws the mean to zero where there is next to nothing to average.
_EMPTY_WEIGHT = 0.05
# As a share of the frame's long side. Keeps the logarithm of a flat box finite.
_SHORTEST_SIDE = 1e-3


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
    """float32 (n,): the place in that order."""

    def take(self, rows: Value) -> "Boxes":
        return Boxes(*(column.take(rows) for column in vars(self).values()))


def context_features(
    survivors: Boxes, content: Value, mass: Value, weighted_iou: Value, anchor_best: Value
) -> Value:
    """FEATURES, as (n, features).

    `content` is the frame's rectangle. Over the candidates that each survivor suppresses, `mass`
    sums the scores and `weighted_iou` score times IoU. `anchor_best` is the best logit of any
    class at each survivor's anchor.
    """
    scores = survivors.logits.sigmoid()
    from_nms = [
        (mass / (scores + TINY_AREA) + 1.0).op("Log"),
        weighted_iou / (mass + TINY_AREA),
        anchor_best - survivors.logits,
    ]
    graph = content.graph
    rows = _survivor_features(survivors, scores, content)
    return graph.concat([*rows, graph.concat(from_nms).reshape(len(GRAPH_FEATURES), -1)]).transpose(1, 0)


def survivor_features_model() -> onnx.ModelProto:
    """The nodes of SURVIVOR_FEATURES as a model of their own, for one image of a results file."""
    graph = Builder()
    boxes = Boxes(
        graph.input("xyxy", ["n", 4]), *(graph.input(n, ["n"]) for n in ("classes", "logits", "ranks"))
    )
    rows = _survivor_features(boxes, boxes.logits.sigmoid(), graph.input("content", [4]))
    for name, feature in zip(SURVIVOR_FEATURES, rows, strict=True):
        graph.output(name, feature.reshape(-1), ["n"], np.float32)
    return graph.model()


def _survivor_features(survivors: Boxes, scores: Value, content: Value) -> list[Value]:
    """Each is (1, n). In every table, a column is the box described and a row another box."""
    overlaps = Overlaps.of(survivors.xyxy, survivors.xyxy)
    same_class = survivors.classes.unsqueeze(1).op("Equal", survivors.classes).cast()
    ahead = (survivors.ranks.unsqueeze(1) < survivors.ranks).cast()
    score_row = scores.unsqueeze(0)
    return [
        *_ranked_features(overlaps, same_class, ahead, score_row),
        *_frame_features(survivors, overlaps, same_class, score_row, content),
    ]


def _ranked_features(overlaps: Overlaps, same_class: Value, ahead: Value, scores: Value) -> list[Value]:
    peers, scores_ahead = ahead * same_class, ahead * scores.reshape(-1, 1)
    peer_iou, peer_scores = overlaps.iou * peers, scores_ahead * same_class
    return [
        peer_iou.max(0, keepdims=True),
        (overlaps.shared * peer_scores).max(0, keepdims=True) / overlaps.column_areas,
        (peers.sum(0, keepdims=True).clip(0, _HIGHEST_RANK) + 1.0).op("Log"),
        (overlaps.iou * (scores_ahead - peer_scores)).max(0, keepdims=True),
        peer_scores.max(0, keepdims=True).op("Max", scores).op("Log"),
        _log_mass(scores @ (peer_iou * peer_iou)),
    ]


def _frame_features(
    survivors: Boxes, overlaps: Overlaps, same_class: Value, scores: Value, content: Value
) -> list[Value]:
    def leading(values: Value, axis: int = 0) -> Value:
        return values.slice(0, LEADING_SURVIVORS, axis)

    frame_low, frame_high = content.reshape(4, 1).split(2, 2)
    low, high = survivors.xyxy.transpose(1, 0).split(2, 2)
    frame_sides = frame_high - frame_low
    from_centre = ((low + high) * 0.5 - frame_low) / frame_sides - 0.5
    sides = ((high - low) / frame_sides.max(0)).op("Max", _SHORTEST_SIDE)
    width, height = sides.split(1, 1)
    area = width * height
    log_size = area.op("Sqrt").op("Log")

    # The IoU that two boxes would have if they shared a centre.
    lead_width, lead_height = leading(sides, axis=1).transpose(1, 0).split(1, 1, axis=1)
    common = lead_width.op("Min", width) * lead_height.op("Min", height)
    shape_iou = common / (lead_width * lead_height + area - common)

    own_class, iou = leading(same_class), leading(overlaps.iou)
    peers = leading(survivors.ranks).unsqueeze(1).op("Equal", survivors.ranks).where(0.0, own_class)
    weight = (leading(scores, axis=1) - FRAME_FLOOR).op("Relu")
    weighted_size = weight * leading(log_size, axis=1)
    class_mass, frame_mass = weight @ peers, weight.sum(1, keepdims=True)
    class_total = class_mass + _EMPTY_WEIGHT
    return [
        _log_mass(class_mass),
        _log_mass((weight / leading(overlaps.column_areas, axis=1)) @ (leading(overlaps.shared) * peers)),
        ((weight @ (iou * iou * (1.0 - own_class))) / (scores + TINY_AREA) + 1.0).op("Log"),
        (frame_mass + 1.0).op("Log") + scores * 0.0,
        (weight @ (shape_iou * peers)) / class_total,
        (log_size * class_mass - weighted_size @ peers) / class_total,
        (log_size * frame_mass - weighted_size.sum(1, keepdims=True)) / (frame_mass + _EMPTY_WEIGHT),
        (from_centre * from_centre).sum(0, keepdims=True).op("Sqrt"),
    ]


def _log_mass(mass: Value) -> Value:
    return (mass * _MASS_GAIN + 1.0).op("Log")
