"""The leading detections of each image, set against every label in it.

Nothing here depends on the scale of the scores, only on their order: OWL-ViT's best are near 0.3.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from edgecal.runtime.formats.run import ANY_CLASS, Labels, Survivors
from edgecal.runtime.inference.boxes import paired_iou

MATCHING_IOU = 0.5
# An image contributes this many detections, and two more for each of its labels.
_SPARE_DETECTIONS = 15
# Past this many pairs, images are sampled: more would cost time and settle nothing.
MOST_PAIRS = 400_000


@dataclass(frozen=True)
class Boxes:
    image: np.ndarray
    class_id: np.ndarray
    xyxy: np.ndarray

    def __len__(self) -> int:
        return len(self.image)


@dataclass(frozen=True)
class Evidence:
    images: np.ndarray
    """The images that were looked at."""
    found: Boxes
    logit: np.ndarray
    labels: Boxes
    crowd: np.ndarray
    detection: np.ndarray
    """With `label`, every pair within an image, by label and then by falling score."""
    label: np.ndarray

    @classmethod
    def of(
        cls, found: Survivors, labels: Labels, images: int, counted: np.ndarray, most_pairs: int = MOST_PAIRS
    ) -> "Evidence":
        """From the detections where the mask `counted` holds."""
        rows = np.flatnonzero(counted)
        image, boxes = found.image[rows], np.bincount(labels.image, minlength=images)
        starts = np.searchsorted(image, np.arange(images + 1))
        taken = np.minimum(np.diff(starts), _SPARE_DETECTIONS + 2 * boxes)
        # A fixed shuffle, since data sets come sorted by class or by camera.
        order = np.random.default_rng(0).permutation(images)
        chosen = np.sort(order[: np.searchsorted(np.cumsum((taken * boxes)[order]), most_pairs) + 1])
        taken[~np.isin(np.arange(images), chosen)] = 0
        rows = rows[_ranges(starts[:-1], taken)]
        own = np.flatnonzero(np.isin(labels.image, chosen))
        counts = taken[labels.image[own]]
        return cls(
            images=chosen,
            found=Boxes(found.image[rows], found.class_id[rows], found.xyxy[rows].astype(np.float64)),
            logit=found.logit[rows],
            labels=Boxes(labels.image[own], labels.class_id[own], labels.xyxy[own]),
            crowd=labels.crowd[own],
            detection=_ranges((np.cumsum(taken) - taken)[labels.image[own]], counts),
            label=np.repeat(np.arange(len(own)), counts),
        )

    @cached_property
    def iou(self) -> np.ndarray:
        """Of each pair. Against a crowd or a region, the share of the detection inside it."""
        found, labels = self.found.xyxy.take(self.detection, 0), self.labels.xyxy.take(self.label, 0)
        return paired_iou(found, labels, self.crowd[self.label])

    @cached_property
    def on_object(self) -> np.ndarray:
        """The pairs of a detection, of any class, and the single object that it is on."""
        return (self.iou >= MATCHING_IOU) & ~self.crowd[self.label]

    @cached_property
    def same_class(self) -> np.ndarray:
        return self.found.class_id[self.detection] == self.labels.class_id[self.label]

    @cached_property
    def correct(self) -> np.ndarray:
        """The detections that are on an object of their class."""
        return self.detections_in(self.on_object & self.same_class)

    @cached_property
    def excused(self) -> np.ndarray:
        """The other detections that lie in a crowd of their class, or in an ignored region."""
        applies = self.same_class | (self.labels.class_id[self.label] == ANY_CLASS)
        return (
            self.detections_in((self.iou >= MATCHING_IOU) & self.crowd[self.label] & applies) & ~self.correct
        )

    def detections_in(self, pairs: np.ndarray) -> np.ndarray:
        return np.bincount(self.detection[pairs], minlength=len(self.found)) > 0

    def leading_pairs(self, pairs: np.ndarray) -> np.ndarray:
        """Of the pairs in this mask, the index of each label's best-scored one."""
        rows = np.flatnonzero(pairs)
        return rows[np.unique(self.label[rows], return_index=True)[1]]

    def best_iou(self) -> np.ndarray:
        """For each single object, with a detection of its class: others fit too often by luck."""
        best = np.zeros(len(self.labels))
        if len(starts := np.flatnonzero(np.diff(self.label, prepend=-1))):
            best[self.label[starts]] = np.maximum.reduceat(np.where(self.same_class, self.iou, 0), starts)
        return best[~self.crowd]

    def seen_as(self) -> tuple[np.ndarray, np.ndarray]:
        """For the objects that were detected: their labelled class, and their best detection's."""
        pairs = self.leading_pairs(self.on_object)
        return self.labels.class_id[self.label[pairs]], self.found.class_id[self.detection[pairs]]


@dataclass(frozen=True)
class Problem:
    message: str
    """What is wrong, and what to do."""
    images: np.ndarray | None = None
    """The images that show it best, if a picture helps the user to decide."""
    classes: np.ndarray | None = None
    """The classes to draw; None for all."""


def _ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The ranges of these starts and lengths, end to end."""
    return np.arange(counts.sum()) + np.repeat(starts - (np.cumsum(counts) - counts), counts)
