"""The one table format that every method writes, and its NumPy evaluator.

A detection's evidence is its raw logit over the temperature, plus each context curve at its own
feature. Its confidence is its class's surface at that evidence and its size. The surface comes
last so that it has the final word on what a box of each size is worth.
"""

from collections.abc import Mapping
from itertools import pairwise
from math import isfinite
from typing import Literal

import msgspec
import numpy as np

MAX_SIZES = 6
MAX_KNOTS = 16
LOGIT_LIMIT = 40.0
NO_CONTEXT_LIMIT = 1e6
# Keeps the logit of a probability table's 0 and 1 finite in float32.
PROBABILITY_MARGIN = 1e-7
SMALLEST_SIZE = 1e-4
# Context features that look at other classes, and so move with the prompts even where no raw score does.
CROSS_CLASS_FEATURES = ("rival_overlap", "rival_mass", "frame_mass", "size_in_frame", "rival_gap")


def sigmoid(logits: np.ndarray | float) -> np.ndarray:
    return 1 / (1 + np.exp(-np.clip(logits, -80, 80)))


def logit(probabilities: np.ndarray | float) -> np.ndarray:
    clipped = np.clip(np.asarray(probabilities, np.float64), PROBABILITY_MARGIN, 1 - PROBABILITY_MARGIN)
    return np.log(clipped / (1 - clipped))


class Curve(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Straight lines between knots, flat beyond the ends."""

    x: tuple[float, ...]
    y: tuple[float, ...]

    def __post_init__(self) -> None:
        if not 1 <= len(self.x) == len(self.y) <= MAX_KNOTS:
            raise ValueError(f"a curve needs 1 to {MAX_KNOTS} knots with one value each")
        if not all(isfinite(value) and abs(value) < 1e6 for value in self.x + self.y):
            raise ValueError("a curve's numbers must be finite and below a million")
        if any(left >= right for left, right in pairwise(self.x)):
            raise ValueError("a curve's knots must increase")

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return np.interp(x, self.x, self.y)


class Surface(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One score curve per size.

    Blended, `sizes` are knots, and curves mix linearly in log size. Otherwise each is the left
    edge of its curve's bin, and smaller boxes fall in the first.
    """

    sizes: tuple[float, ...]
    curves: tuple[Curve, ...]

    def __post_init__(self) -> None:
        if not 1 <= len(self.sizes) == len(self.curves) <= MAX_SIZES:
            raise ValueError(f"a surface needs 1 to {MAX_SIZES} sizes with one curve each")
        if not all(left < right for left, right in pairwise((-1e-30, *self.sizes, 1e6))):
            raise ValueError("a surface's sizes must increase from 0 or above")

    def __call__(self, x: np.ndarray, size: np.ndarray, blended: bool) -> np.ndarray:
        if blended:
            knots = np.log(np.maximum(self.sizes, SMALLEST_SIZE))
            position = np.interp(np.log(np.maximum(size, SMALLEST_SIZE)), knots, np.arange(len(knots)))
        else:
            edges = np.asarray(self.sizes[1:], np.float32)
            position = np.searchsorted(edges, np.asarray(size, np.float32), side="right")
        result = np.zeros(len(x))
        for index, curve in enumerate(self.curves):
            result += np.maximum(1 - np.abs(position - index), 0) * curve(x)
        return result


IDENTITY_SURFACE = Surface((1.0,), (Curve((-LOGIT_LIMIT, LOGIT_LIMIT), (-LOGIT_LIMIT, LOGIT_LIMIT)),))


class Tables(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """With no arguments, the tables leave every score as it is."""

    temperature: float = 1.0
    space: Literal["logit", "probability"] = "logit"
    blended: bool = True
    shared: Surface = IDENTITY_SURFACE
    """Serves each class that has no surface of its own."""
    classes: dict[int, Surface] = {}
    """By index into the calibrator's class names."""
    context: dict[str, Curve] = {}
    """Logit offsets, by the name of a context feature."""
    context_limit: float | msgspec.UnsetType = msgspec.UNSET
    """The most that the offsets may add up to. It lets the runtime prove that a weak box cannot pass."""

    def __post_init__(self) -> None:
        if not abs(self.most_context) <= NO_CONTEXT_LIMIT:
            raise ValueError("the context limit must be finite and below a million")
        if not 1e-3 <= self.temperature <= 1e3:
            raise ValueError("the temperature must lie between 0.001 and 1000")

    @property
    def most_context(self) -> float:
        return NO_CONTEXT_LIMIT if self.context_limit is msgspec.UNSET else self.context_limit

    def logits(
        self, raw_logit: np.ndarray, class_id: np.ndarray, size: np.ndarray, context: Mapping[str, np.ndarray]
    ) -> np.ndarray:
        """Calibrated logits. `context` must hold every feature that the tables use."""
        x = self.evidence(raw_logit, context)
        if self.space == "probability":
            x = sigmoid(x)
        result = np.empty(len(x))
        order = np.argsort(class_id, kind="stable")
        present, starts = np.unique(class_id[order], return_index=True)
        for index, rows in zip(present.tolist(), np.split(order, starts[1:]), strict=False):
            result[rows] = self.classes.get(index, self.shared)(x[rows], size[rows], self.blended)
        return logit(result) if self.space == "probability" else result

    def evidence(self, raw_logit: np.ndarray, context: Mapping[str, np.ndarray]) -> np.ndarray:
        """The logit that enters the surface."""
        offsets = sum(curve(context[name]) for name, curve in self.context.items())
        return np.asarray(raw_logit, np.float64) / self.temperature + np.minimum(offsets, self.most_context)
