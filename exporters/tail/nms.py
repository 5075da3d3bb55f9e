"""Greedy per-class NMS on candidates that are already sorted, in the form that suits each target."""

from dataclasses import dataclass

import numpy as np

from edgecal.exporters.graph.boxes import areas, corners, shared_sides
from edgecal.exporters.graph.builder import Value
from edgecal.exporters.tail.candidates import Candidates, Limits
from edgecal.runtime.formats import spec as tensors
from edgecal.runtime.formats.identity import Budget
from edgecal.runtime.formats.spec import CROWD_LOGIT, EMPTY

# The candidates are cut into this many groups. Only 53% of the pairs of groups can hold a suppression.
_GROUPS = 16
# Larger than any area or row number.
_HUGE = 1e30


@dataclass(frozen=True)
class Survival:
    """What NMS found. The flags are bool (1,)."""

    rows: Value
    """The survivors' rows among the candidates, in order."""
    logits: Value
    """Theirs, with EMPTY in any unused rows."""
    next_logit: Value
    """(1,): that of the first survivor beyond their limit, or EMPTY."""
    full: Value
    """Whether the survivors have reached their limit."""
    extended: Value
    """Whether the pairs above CROWD_LOGIT count as context, beyond the budget too.

    They do unless the budget alone fills the survivors.
    """
    evidence: Value
    """bool per candidate: whether it counts in the context of the survivors that suppress it."""
    settled: Value | None = None


def leading_rows(mask: Value) -> Value:
    """How many rows `mask` holds for, and at least one, as a (1,) tensor."""
    return mask.cast(np.int64).sum(0, keepdims=True).op("Max", [1])


def row_numbers(column: Value) -> Value:
    """float32."""
    return column.graph.op("Range", 0.0, column.op("Size").cast(), 1.0)


def nms_by_operator(candidates: Candidates, limits: Limits) -> Survival:
    """Between one and `budget.survivors` rows. Candidates too weak to matter are skipped."""
    graph, budget = candidates.logits.graph, limits.budget
    count = leading_rows(candidates.logits > limits.useful.op("Min", CROWD_LOGIT))
    boxes, classes = (column.op("Slice", [0], count) for column in (candidates.xyxy, candidates.classes))
    # One row of scores per class present: moving boxes apart by class instead would round their corners.
    (present,) = graph.ops("Unique", 1, classes, sorted=1)
    priority = graph.op("Range", count.op("Squeeze").cast(), 0.0, -1.0)
    scores = present.unsqueeze(1).op("Equal", classes).cast() * priority
    most = [budget.survivors + 1]
    picked = graph.op(
        "NonMaxSuppression", boxes.unsqueeze(0), scores.unsqueeze(0), most, [budget.nms_iou], [0.5]
    ).take(2, axis=1)
    picked = picked.take((picked.cast() * -1.0).top(picked.op("Shape").op("Min", most))[1])

    rows, logits = picked.slice(0, budget.survivors), candidates.logits.take(picked)
    beyond = graph.concat([logits, np.full(budget.survivors, EMPTY)])
    last_logit, next_logit = beyond.slice(budget.survivors - 1, budget.survivors + 1).split(1, 1)
    full = last_logit > EMPTY
    extended = (full & (rows.take([-1]) < budget.candidates)).op("Not")
    in_budget = (row_numbers(candidates.logits) < float(budget.candidates)) & (candidates.logits > EMPTY)
    evidence = in_budget.op("Or", extended & (candidates.logits > CROWD_LOGIT))
    return Survival(rows, logits.slice(0, budget.survivors), next_logit, full, extended, evidence)


def nms_by_rounds(candidates: Candidates, budget: Budget, rounds: int) -> Survival:
    """Fixed shapes: exactly `budget.survivors` rows."""
    graph, count = candidates.logits.graph, budget.candidates
    groups, real = _Groups(count), candidates.logits > EMPTY
    kept, settled = _fixed_point(_suppressions(candidates, groups, budget.nms_iou), groups, rounds)
    order, total = _kept_first(kept * real.cast(), groups)
    pairs = graph.concat([candidates.anchors, candidates.classes]).cast().reshape(1, 2, count)
    graph.output(tensors.PAIRS, pairs.take(order, axis=2), (1, 2, count))

    ranks = graph.constant(np.arange(float(count)))
    logits = graph.concat([(ranks < total).where(candidates.logits.take(order), EMPTY), [EMPTY]])
    # The survivors that a rerun is given have been counted as evidence already.
    given = graph.input(tensors.GIVEN_SURVIVORS, (1,), np.int32).cast()
    rerun = given > 0.0
    return Survival(
        rows=order.slice(0, budget.survivors),
        logits=logits.slice(0, budget.survivors),
        next_logit=logits.slice(budget.survivors, budget.survivors + 1),
        full=total > budget.survivors - 0.5,
        extended=rerun,
        evidence=(ranks + 1.0 > given) & (candidates.logits > rerun.where(CROWD_LOGIT, EMPTY)),
        settled=settled,
    )


class _Groups:
    """The candidates in runs of equal length, and the tiles: each group against itself and each later one."""

    def __init__(self, candidates: int) -> None:
        self.candidates, self.length = candidates, -(-candidates // _GROUPS)
        self.count = -(-candidates // self.length)
        self.ranks = np.arange(self.count * self.length).reshape(self.count, self.length)
        self.rows = np.minimum(self.ranks, candidates - 1)
        """Where the last group is short, it repeats the last candidate."""
        self.ahead, self.behind = np.triu_indices(self.count)

    def flattened(self, grouped: Value) -> Value:
        return grouped.reshape(-1).slice(0, self.candidates)


def _suppressions(candidates: Candidates, groups: _Groups, nms_iou: float) -> Value:
    """FP16 (tiles, length, length): 1 where the row's box, if it is kept, removes the column's."""
    graph = candidates.logits.graph
    ahead, behind = groups.rows[groups.ahead][:, :, None], groups.rows[groups.behind][:, None, :]
    columns = [column.reshape(-1) for column in corners(candidates.xyxy, axis=1)]
    width, height = shared_sides(*([column.take(side) for column in columns] for side in (ahead, behind)))
    # shared / (a + b - shared) > t is shared > (a + b) t / (1 + t), which needs no division.
    share = areas(candidates.xyxy).reshape(-1).op("Relu") * (nms_iou / (1 + nms_iou))
    share = (candidates.logits > EMPTY).where(share, _HUGE)
    overlapping = width.op("Relu") * height > share.take(ahead) + share.take(behind)
    classes = candidates.classes.cast()
    in_order = graph.constant(ahead.astype(np.float32)) < behind.astype(np.float32)
    return (overlapping & (classes.take(ahead).op("Equal", classes.take(behind)) & in_order)).cast(np.float16)


def _fixed_point(suppressions: Value, groups: _Groups, rounds: int) -> tuple[Value, Value]:
    """1 for each candidate that is kept, and whether that is final.

    A box is kept if no kept box ahead of it overlaps it. Repeating that rule from any start reaches
    greedy NMS's answer, its only fixed point, so a round that changes nothing proves the result.
    All the numbers are counts, and in FP16 a count of 0 still differs from any other.
    """
    graph = suppressions.graph
    start = graph.input(tensors.NMS_START, (1, groups.candidates)).reshape(-1).cast(np.float16)
    # Each tile holds the state of its group ahead, which adds up the tiles that have this group behind.
    feeds = graph.constant((groups.ahead[:, None] == groups.behind).astype(np.float16))
    before = kept = start.take(groups.rows[groups.ahead])
    for _ in range(rounds):
        hits = (kept.unsqueeze(1) @ suppressions).reshape(-1, groups.length)
        before, kept = kept, (feeds @ hits).op("HardSigmoid", alpha=-1.0, beta=1.0)
    own_tiles = np.flatnonzero(groups.ahead == groups.behind)
    before, kept = (groups.flattened(state.take(own_tiles)).cast() for state in (before, kept))
    settled = (kept - before).op("Abs").sum(0, keepdims=True) < 0.5
    graph.output(tensors.NMS_STATE, kept.unsqueeze(0), (1, groups.candidates))
    graph.output(tensors.SETTLED, settled.cast(np.int32), (1,), np.int32)
    return kept, settled


def _kept_first(kept: Value, groups: _Groups) -> tuple[Value, Value]:
    """The rows in an order that begins with those kept, and how many those are. It needs no sort."""
    graph, ranks = kept.graph, np.arange(float(groups.candidates))
    grouped = kept.take(groups.rows) * (groups.ranks < groups.candidates).astype(np.float32)
    earlier_groups = graph.constant(np.tri(groups.count, k=-1)) @ grouped.sum(1, keepdims=True)
    kept_before = groups.flattened(grouped @ np.tri(groups.length, k=-1).T + earlier_groups)
    total = kept.sum(0, keepdims=True)
    places = (kept > 0.5).where(kept_before, total + ranks - kept_before).cast(np.int64)
    return graph.op("ScatterElements", np.zeros(len(ranks), np.float32), places, ranks).cast(np.int64), total
