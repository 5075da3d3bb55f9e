"""What a method is given, and what it gives back."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from edgecal.exporters.tail.context import GRAPH_FEATURES
from edgecal.runtime.calibration.tables import CROSS_CLASS_FEATURES, Tables, sigmoid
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
    scene: np.ndarray | None = None
    """Near-duplicate images share one. None if each image is a scene of its own."""

    @classmethod
    def of(cls, matcher: Matcher, correctness: Correctness) -> "Samples":
        found, identity = matcher.run.survivors, matcher.run.info.identity
        outcome, counts = matcher.outcomes(found.logit, correctness)
        every_row = cls(
            logit=found.logit.astype(float),
            class_id=found.class_id,
            size=found.size,
            image=found.image,
            outcome=outcome,
            context=found.context,
            classes=matcher.classes,
            floor=identity.budget.floor if identity else None,
            scene=matcher.scenes[found.image],
        )
        return every_row[counts]

    def __len__(self) -> int:
        return len(self.logit)

    def __getitem__(self, rows: np.ndarray) -> "Samples":
        columns = {name: x[rows] for name, x in vars(self).items() if isinstance(x, np.ndarray)}
        return replace(self, **columns, context={name: x[rows] for name, x in self.context.items()})

    @property
    def score(self) -> np.ndarray:
        return sigmoid(self.logit)

    @property
    def group(self) -> np.ndarray:
        """The independent unit that each row belongs to. A fold takes all of a group's rows or none."""
        return self.image if self.scene is None else self.scene

    def images_in_group(self) -> np.ndarray:
        """For each row, how many of these samples' images its group has."""
        first_rows = np.unique(self.image, return_index=True)[1]
        return np.bincount(self.group[first_rows])[self.group]


@dataclass(frozen=True)
class Fitted:
    tables: Tables
    details: dict[str, Any] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    """What the user should be told about the fit."""
    with_only: Callable[[Collection[str]], Tables] | None = None
    """Fits again with only these context features. Cross-validation never asks, so it never pays."""

    @cached_property
    def results_tables(self) -> Tables | None:
        """For results files, if `tables` use features that those lack."""
        return self._without(GRAPH_FEATURES)

    @cached_property
    def portable_tables(self) -> Tables | None:
        """For other lists of prompts, if `tables` use features that look at other classes' boxes."""
        return self._without(CROSS_CLASS_FEATURES)

    def _without(self, features: Collection[str]) -> Tables | None:
        others = [name for name in self.tables.context if name not in features]
        if self.with_only is None or len(others) == len(self.tables.context):
            return None
        return self.with_only(others)


def image_folds(image: np.ndarray, folds: int, seed: int = 0) -> np.ndarray:
    """A fold for each row. The rows of one image, or one scene, stay together: they are not independent."""
    present = np.bincount(image) > 0
    fold_of = np.zeros(len(present), np.int8)
    fold_of[present] = np.random.default_rng(seed).permutation(present.sum()) % folds
    return fold_of[image]
