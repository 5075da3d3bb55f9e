"""Stored thresholds, and what each of them promises."""

from collections.abc import Iterable, Sequence
from typing import Literal

import msgspec

from edgecal.runtime.formats.identity import name_key

Figure = Literal["precision", "recall"]


class Promise(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """With probability `confidence`, `figure` is at least `goal` on new images like those tested."""

    figure: Figure
    goal: float
    confidence: float
    classes: tuple[str, ...]
    """It holds for these classes' boxes taken together, and for no part of them."""
    scenes: int
    """How many distinct scenes the evidence came from."""

    def __post_init__(self) -> None:
        if not (0 < self.goal < 1 and 0 < self.confidence < 1 and self.classes):
            raise ValueError("a promise needs a class, and a goal and a confidence between 0 and 1")

    @property
    def pooled(self) -> bool:
        return len(self.classes) > 1

    def __str__(self) -> str:
        subject = (
            f"pooled over {len(self.classes)} classes (a single class may fall short)"
            if self.pooled
            else f"for {self.classes[0]!r}"
        )
        return (
            f"{self.figure} at least {self.goal:g} {subject}, "
            f"with {self.confidence * 100:g}% confidence from {self.scenes} scenes"
        )


class Thresholds(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A stored operating point: one threshold on the calibrated score per class."""

    values: tuple[float, ...]
    description: str
    guaranteed: bool = False
    """Whether it promises a precision or recall, which adapting would void."""
    promises: tuple[Promise, ...] = ()
    """Empty in the first release's files, whose guarantee is pooled over every class."""

    @classmethod
    def promising(cls, values: Iterable[float], promises: Sequence[Promise]) -> "Thresholds":
        description = "; ".join(map(str, promises))
        if not any(promise.pooled for promise in promises):
            description += "; no promise for any other class"
        return cls(tuple(values), description, guaranteed=True, promises=tuple(promises))

    @property
    def pooled(self) -> bool:
        """Whether a promise is about several classes together, and so about none of them alone."""
        return self.guaranteed and (not self.promises or any(promise.pooled for promise in self.promises))

    def without_promises(self, reason: str) -> "Thresholds":
        if not self.guaranteed:
            return self
        return Thresholds(self.values, f"no longer a guarantee, since {reason}")

    def for_kept_classes(self, kept: Iterable[str], reason: str) -> "Thresholds":
        """With only the promises whose classes are all among `kept`."""
        keys = set(map(name_key, kept))
        left = [promise for promise in self.promises if keys.issuperset(map(name_key, promise.classes))]
        return Thresholds.promising(self.values, left) if left else self.without_promises(reason)
