"""What every target's choice of (anchor, class) pairs starts from, and what it gives.

Pairs are chosen before any sigmoid or box decoding. The best K pairs always lie on the K anchors
with the best logits, so only those anchors are looked at.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from edgecal.exporters.graph.builder import Builder, Value
from edgecal.runtime.calibration.tables import PROBABILITY_MARGIN
from edgecal.runtime.formats.identity import Budget
from edgecal.runtime.formats.spec import CROWD_LOGIT, EMPTY, USEFUL_LOGITS

# Pairs are searched in blocks of this many classes.
BLOCK = 16
# Above any finite sum of logits.
_OVERFLOW = 1e30


@dataclass(frozen=True)
class Limits:
    """How far down the logits matter. Each Value is (1,)."""

    budget: Budget
    useful: Value
    """Under this logit, no box can pass its threshold."""
    useful_alone: Value
    """Under this one, no box that suppresses nothing can."""
    reach: Value
    """Every pair above this logit must be a candidate, whatever the budget."""

    @classmethod
    def declare(cls, graph: Builder, budget: Budget) -> "Limits":
        useful, alone = graph.input(USEFUL_LOGITS, (2,)).split(1, 1)
        # A pair beyond the budget and under CROWD_LOGIT has no candidate beneath it to suppress.
        return cls(budget, useful, alone, alone.op("Min", CROWD_LOGIT).op("Max", floor_logit(budget)))


@dataclass(frozen=True)
class Candidates:
    """At least `budget.candidates` rows, best first. Rows at or under the floor have the logit EMPTY."""

    xyxy: Value
    anchors: Value
    """int64."""
    classes: Value
    """int64."""
    logits: Value
    anchor_best: Value
    """The best logit of any class at the row's anchor."""
    finite: Value
    """bool (1,): whether every anchor's best logit is a number."""


@dataclass(frozen=True)
class ScoreTable:
    """Every anchor's score for every class, and the way to its box."""

    scores: Value
    anchors: int
    classes: int
    boxes_at: Callable[[Value], Value]
    are_logits: bool = True
    """If not, they are probabilities, which keep the logits' order."""
    dtype: type = np.float32

    def to_logits(self, scores: Value) -> Value:
        return scores if self.are_logits else scores.logit(PROBABILITY_MARGIN)

    def as_float(self, scores: Value) -> Value:
        return scores if self.dtype is np.float32 else scores.cast()


def floor_logit(budget: Budget) -> float:
    return float(np.log(budget.floor / (1 - budget.floor)))


def in_whole_blocks(classes: int) -> int:
    return classes + -classes % BLOCK


def with_empty_columns(table: Value, extra: int) -> Value:
    return table.op("Pad", [0, 0, 0, extra], EMPTY) if extra else table


def all_finite(values: Value) -> Value:
    # NaN fails every comparison.
    return values.sum(0, keepdims=True).op("Abs") < _OVERFLOW
