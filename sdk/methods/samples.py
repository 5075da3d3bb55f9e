"""What a method is given, and what it gives back."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from edgecal.runtime.calibration.tables import Tables, sigmoid
from edgecal.sdk.scoring.matching import Correctness, Matcher


@dataclass(frozen=True)
class Samples:
    """The detections that count, each with what its confidence should have been."""

    logit: np.ndarray
    class_id: np.ndarray
    size: np.ndarray
    image: np.ndarray
    outcome: np.ndarray
    context: dict[str, np.ndarray]
    classes: int
    floor: float | None = None
    """The raw score under which the detector reported nothing, if known."""

    @classmethod
    def of(cls, matcher: Matcher, correctness: Correctness) -> "Samples":
        found, identity = matcher.run.survivors, matcher.run.info.identity
        outcome, counts = matcher.outcomes(found.logit, correctness)
        columns = (found.logit.astype(float), found.class_id, found.size, found.image, outcome)
        return cls(*columns, found.context, matcher.classes, identity.budget.floor if identity else None)[
            counts
        ]

    def __len__(self) -> int:
        return len(self.logit)

    def __getitem__(self, rows: np.ndarray) -> "Samples":
        columns = {name: x[rows] for name, x in vars(self).items() if isinstance(x, np.ndarray)}
        return replace(self, **columns, context={name: x[rows] for name, x in self.context.items()})

    @property
    def score(self) -> np.ndarray:
        return sigmoid(self.logit)


@dataclass(frozen=True)
class Fitted:
    tables: Tables
    details: dict[str, Any] = field(default_factory=dict)
    results_tables: Tables | None = None


def image_folds(image: np.ndarray, folds: int, seed: int = 0) -> np.ndarray:
    """A fold for each row. An image's detections stay together, since they are not independent."""
    present = np.bincount(image) > 0
    fold_of = np.zeros(len(present), np.int8)
    fold_of[present] = np.random.default_rng(seed).permutation(present.sum()) % folds
    return fold_of[image]
