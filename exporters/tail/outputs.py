"""From candidates to the graph's outputs: NMS, features, calibration, threshold and order."""

from dataclasses import replace

import numpy as np

from edgecal.exporters.graph.boxes import areas
from edgecal.exporters.graph.builder import Builder, Value
from edgecal.exporters.tail.candidates import Candidates
from edgecal.exporters.tail.context import FEATURES, Boxes, Pairs, graph_features, survivor_features
from edgecal.exporters.tail.lowering import calibrated_logits
from edgecal.exporters.tail.nms import leading_rows, nms_by_operator, nms_by_rounds
from edgecal.runtime.calibration.table_inputs import THRESHOLDS, table_inputs
from edgecal.runtime.calibration.tables import Tables
from edgecal.runtime.formats import spec as tensors
from edgecal.runtime.formats.identity import Identity
from edgecal.runtime.formats.spec import EMPTY
from edgecal.runtime.formats.targets import Profile

# Sorts behind every calibrated logit.
_LAST = -1e30


def add_tail(
    graph: Builder, found: Candidates, identity: Identity, profile: Profile, nms_rounds: int, calibrate: bool
) -> None:
    budget, classes = identity.budget, len(identity.vocabulary)
    tables = {
        name: graph.input(name, x.shape) for name, x in table_inputs(Tables(), classes, FEATURES).items()
    }
    thresholds, content = graph.input(THRESHOLDS, (classes,)), graph.input(tensors.CONTENT, (4,))

    low, high = content.take([0, 1, 0, 1]), content.take([2, 3, 2, 3])
    ranks = graph.constant(np.arange(float(budget.candidates)))
    candidates = Boxes(found.xyxy.op("Max", low).op("Min", high), found.classes.cast(), found.logits, ranks)
    if not profile.fixed_shapes:
        rows = nms_by_operator(found, budget)
        survivors = candidates.take(rows)
        candidates = candidates.take(
            graph.op("Range", 0, leading_rows(found.logits > EMPTY).op("Squeeze"), 1)
        )
    else:
        rows, real = nms_by_rounds(found, budget, nms_rounds)
        picked = candidates.take(rows)
        last = float(budget.candidates)
        survivors = Boxes(
            picked.xyxy, picked.classes, real.where(picked.logits, EMPTY), real.where(picked.ranks, last)
        )

    size = areas(survivors.xyxy).op("Sqrt") / (high - low).max(0)
    class_ids = found.classes.take(rows)
    if calibrate:
        graph.prefix = tensors.CALIBRATION_NODES
        pairs = Pairs.of(candidates, survivors)
        among_survivors = replace(pairs.take(rows), ranks=survivors.ranks.unsqueeze(1))
        features = survivor_features(among_survivors, survivors)
        features += graph_features(pairs, survivors, found.anchor_best.take(rows), budget.nms_iou)
        context = graph.concat(features).transpose(1, 0)
        logits = calibrated_logits(tables, survivors.logits, class_ids, size, context)
        graph.prefix = tensors.TAIL_NODES
    else:
        logits, context = survivors.logits, size * np.zeros(len(FEATURES))
    confidence = logits.sigmoid()
    passing = confidence.op("GreaterOrEqual", thresholds.take(class_ids)) & (survivors.logits > EMPTY)

    def table(*columns: Value) -> Value:
        return graph.concat([survivors.xyxy, *(column.unsqueeze(1) for column in columns)], axis=1)

    def in_full(rows: Value, filler: float) -> Value:
        """Pad a CPU's rows to the fixed count."""
        if profile.fixed_shapes:
            return rows
        missing = [budget.survivors] - rows.op("Shape").take([0])
        return rows.op("Pad", graph.concat([[0, 0], missing, [0]]), filler)

    detections = table(confidence, survivors.classes, survivors.logits.sigmoid())
    keys = passing.where(logits, _LAST).unsqueeze(1)
    order = in_full(keys, _LAST).reshape(-1).top(budget.survivors)[1]
    ordered = in_full(passing.unsqueeze(1).where(detections, 0.0), 0.0).take(order)
    raw = in_full(graph.concat([table(survivors.classes, survivors.logits), size, context], axis=1), EMPTY)
    graph.output(tensors.DETECTIONS, ordered.unsqueeze(0), (1, budget.survivors, 7))
    graph.output(tensors.COUNT, passing.cast().sum(0, keepdims=True).cast(np.int32), (1,), np.int32)
    graph.output(tensors.SURVIVORS, raw.unsqueeze(0), (1, budget.survivors, 7 + len(FEATURES)))
    graph.output(tensors.LOGITS, found.logits.unsqueeze(0), (1, budget.candidates))
