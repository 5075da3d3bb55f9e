"""From candidates to the graph's outputs: NMS, features, calibration, threshold and order."""

import numpy as np

from edgecal.exporters.graph.boxes import Overlaps, areas
from edgecal.exporters.graph.builder import Builder, Value
from edgecal.exporters.tail.candidates import Candidates, Limits
from edgecal.exporters.tail.context import FEATURES, Boxes, context_features
from edgecal.exporters.tail.lowering import calibrated_logits
from edgecal.exporters.tail.nms import Survival, leading_rows, nms_by_operator, nms_by_rounds, row_numbers
from edgecal.runtime.calibration.table_inputs import THRESHOLDS, table_inputs
from edgecal.runtime.calibration.tables import Tables
from edgecal.runtime.formats import spec as tensors
from edgecal.runtime.formats.spec import CROWD_LOGIT, EMPTY, DetectionColumn, Status, SurvivorColumn
from edgecal.runtime.formats.targets import Profile

# Sorts behind every calibrated logit.
_LAST = -1e30


def add_tail(
    found: Candidates, limits: Limits, classes: int, profile: Profile, nms_rounds: int, calibrate: bool
) -> None:
    graph, budget = found.logits.graph, limits.budget
    shapes = {name: x.shape for name, x in table_inputs(Tables(), classes, FEATURES).items()}
    tables = {name: graph.input(name, shape) for name, shape in shapes.items()}
    thresholds, content = graph.input(THRESHOLDS, (classes,)), graph.input(tensors.CONTENT, (4,))
    if profile.fixed_shapes:
        survival = nms_by_rounds(found, budget, nms_rounds)
        candidate_ranks, ranks = (
            graph.constant(np.arange(float(n))) for n in (budget.candidates, budget.survivors)
        )
    else:
        survival = nms_by_operator(found, limits)
        candidate_ranks, ranks = row_numbers(found.logits), row_numbers(survival.logits)

    clipped = found.xyxy.op("Max", content.take([0, 1, 0, 1])).op("Min", content.take([2, 3, 2, 3]))
    candidates = Boxes(clipped, found.classes.cast(), found.logits, candidate_ranks)
    class_ids = found.classes.take(survival.rows)
    survivors = Boxes(clipped.take(survival.rows), class_ids.cast(), survival.logits, ranks)
    size = areas(survivors.xyxy).op("Sqrt") / graph.input(tensors.LONG_SIDE, (1,))
    graph.prefix = tensors.CALIBRATION_NODES if calibrate else tensors.TAIL_NODES
    if calibrate:
        sums = _suppressed_sums(candidates, survivors, survival, budget.nms_iou, profile)
    else:
        sums = [survivors.logits * 0.0, survivors.logits * 0.0]
    mass, weighted_iou = _with_earlier_runs(sums, budget.survivors) if profile.fixed_shapes else sums
    if calibrate:
        anchor_best = found.anchor_best.take(survival.rows)
        context = context_features(survivors, content, mass, weighted_iou, anchor_best)
        logits = calibrated_logits(tables, survivors.logits, class_ids, size, context)
    else:
        logits, context = survivors.logits, size * np.zeros(len(FEATURES))
    graph.prefix = tensors.TAIL_NODES

    def table(*columns: Value) -> Value:
        return graph.concat([survivors.xyxy, *(column.unsqueeze(1) for column in columns)], axis=1)

    def in_full(rows: Value, filler: float) -> Value:
        """Pad a CPU's rows to the fixed count."""
        if profile.fixed_shapes:
            return rows
        missing = [budget.survivors] - rows.op("Shape").take([0])
        return rows.op("Pad", graph.concat([[0, 0], missing, [0]]), filler)

    confidence = logits.sigmoid()
    passing = confidence.op("GreaterOrEqual", thresholds.take(class_ids)) & (survivors.logits > EMPTY)
    detections = table(confidence, survivors.classes, survivors.logits.sigmoid())
    order = in_full(passing.where(logits, _LAST).unsqueeze(1), _LAST).reshape(-1).top(budget.survivors)[1]
    ordered = in_full(passing.unsqueeze(1).where(detections, 0.0), 0.0).take(order)
    raw = in_full(graph.concat([table(survivors.classes, survivors.logits), size, context], axis=1), EMPTY)
    raw_columns = SurvivorColumn.FIRST_CONTEXT + len(FEATURES)
    graph.output(tensors.DETECTIONS, ordered.unsqueeze(0), (1, budget.survivors, DetectionColumn.COUNT))
    graph.output(tensors.COUNT, passing.cast().sum(0, keepdims=True).cast(np.int32), (1,), np.int32)
    graph.output(tensors.SURVIVORS, raw.unsqueeze(0), (1, budget.survivors, raw_columns))
    graph.output(
        tensors.LOGITS, found.logits.slice(0, budget.candidates).unsqueeze(0), (1, budget.candidates)
    )
    _add_flags(graph, found, survival, limits)


def _suppressed_sums(
    candidates: Boxes, survivors: Boxes, survival: Survival, nms_iou: float, profile: Profile
) -> list[Value]:
    """Over the candidates that each survivor suppresses: their scores, and score times IoU."""
    if not profile.fixed_shapes:
        # Here the evidence is the leading rows, so the others can be dropped.
        count = leading_rows(survival.evidence)
        candidates = Boxes(*(column.op("Slice", [0], count) for column in vars(candidates).values()))
    iou = Overlaps.of(survivors.xyxy, candidates.xyxy, signed=True).iou
    same_class = survivors.classes.unsqueeze(1).op("Equal", candidates.classes)
    behind = survival.rows.cast().unsqueeze(1) < candidates.ranks
    suppressed, scores = (iou > nms_iou) & (same_class & behind), candidates.logits.op("Sigmoid")
    if profile.fixed_shapes:
        # Where moves fewer bytes than a product, but a CPU runs it slowly.
        weights = suppressed.where(survival.evidence.where(scores, 0.0), 0.0)
    else:
        weights = suppressed.cast() * scores
    return [weights.sum(1), (weights * iou).sum(1)]


def _with_earlier_runs(sums: list[Value], survivors: int) -> list[Value]:
    graph, shape = sums[0].graph, (1, len(sums), survivors)
    totals = graph.input(tensors.GIVEN_SUMS, shape) + graph.concat(sums).reshape(*shape)
    graph.output(tensors.SUPPRESSED_SUMS, totals, shape)
    return totals.reshape(-1).split(*(survivors for _ in sums))


def _add_flags(graph: Builder, found: Candidates, survival: Survival, limits: Limits) -> None:
    # No pair that was left out has a higher logit than the last candidate.
    edge = found.logits.take([-1])
    needs_survivors = (edge > limits.reach) & survival.full.op("Not")
    needs_candidates = needs_survivors.op("Or", (edge > CROWD_LOGIT) & survival.extended)
    too_many = survival.next_logit > limits.useful
    flags = {
        Status.NEEDS_CANDIDATES: needs_candidates,
        Status.TOO_MANY_SURVIVORS: too_many,
        Status.NOT_FINITE: found.finite.op("Not"),
    }
    status = (graph.concat([flag.cast() for flag in flags.values()]) * np.array(list(flags), float)).sum(
        0, True
    )
    truncated = needs_candidates.op("Or", too_many).op("Or", edge > limits.useful_alone)
    if survival.settled is not None:
        truncated = truncated.op("Or", survival.settled.op("Not"))
    graph.output(tensors.STATUS, status.cast(np.int32), (1,), np.int32)
    graph.output(tensors.TRUNCATED, truncated.cast(np.int32), (1,), np.int32)
