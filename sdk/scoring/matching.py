"""COCO's matching of detections to labels, over arrays.

The overlaps are found once. Matching in any score order and at any IoU threshold then costs
milliseconds, which cross-validation, method comparison and the bootstrap all rely on.
"""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.run import ANY_CLASS, Labels, Run
from edgecal.runtime.inference.boxes import paired_iou
from edgecal.sdk.scoring.scenes import scene_index

COCO_THRESHOLDS = np.linspace(0.5, 0.95, 10)
_ROWS_PER_PIECE = 200_000


@dataclass(frozen=True)
class Correctness:
    """What "correct" means."""

    name: str
    thresholds: tuple[float, ...]

    @classmethod
    def parse(cls, text: str | float) -> "Correctness":
        if text in ("0.5:0.95", "iou"):
            return cls(str(text), tuple(COCO_THRESHOLDS) if text == "0.5:0.95" else (0.0,))
        with suppress(ValueError):
            if 0 < float(text) < 1:
                return cls(f"{float(text):g}", (float(text),))
        raise EdgecalError(
            f"Expected --correct to be an IoU between 0 and 1, '0.5:0.95' or 'iou'; got {text!r}."
        )

    @property
    def is_binary(self) -> bool:
        return self.name not in ("0.5:0.95", "iou")

    @property
    def iou(self) -> float:
        """The threshold for counts such as precision and recall."""
        return self.thresholds[0] if self.is_binary else 0.5

    def __str__(self) -> str:
        soft = {"iou": "judged by their IoU", "0.5:0.95": "judged by the mean over IoU 0.5:0.95"}
        return soft.get(self.name, f"correct at IoU {self.name}")


class Matcher:
    """A labelled run, with each detection's overlaps. `judged` marks those whose class is labelled."""

    def __init__(self, run: Run) -> None:
        if run.labels is None:
            raise EdgecalError(
                f"The run on {run.info.source} has no labels. Collect it from a labelled data set."
            )
        self.run, labels, found = run, run.labels, run.survivors
        self.classes, self.images = len(run.info.class_names), len(run.image_names)
        self.object_image, self.object_class = labels.image[~labels.crowd], labels.class_id[~labels.crowd]
        self.objects = np.bincount(self.object_class, minlength=self.classes)

        keys = self._key(found.image, found.class_id)
        self.judged = labels.labelled[found.class_id]
        if labels.checked is not None:
            self.judged &= np.isin(keys, self._key(*labels.checked.T))
        self._excused = np.isin(keys, self._key(*labels.partial.T))
        self._crowd_cover = np.zeros(len(found))
        regions = labels.class_id == ANY_CLASS
        self._overlaps(found.image, labels.image, np.flatnonzero(regions), labels)
        label_keys = self._key(labels.image, labels.class_id)
        self._pairs = self._overlaps(keys, label_keys, np.flatnonzero(~regions), labels)

    @cached_property
    def scenes(self) -> np.ndarray:
        """Each image's scene, from 0. Near-duplicate frames share one."""
        return scene_index(self.run)

    @property
    def scene_count(self) -> int:
        return int(self.scenes.max(initial=-1)) + 1

    @cached_property
    def distinct_objects(self) -> np.ndarray:
        """Each class's labelled objects, with the frames of a scene counting as one frame."""
        share = 1 / np.bincount(self.scenes)[self.scenes[self.object_image]]
        return np.ceil(np.bincount(self.object_class, share, self.classes).round(6)).astype(int)

    def match(self, scores: np.ndarray, threshold: float) -> tuple[np.ndarray, np.ndarray]:
        """Each detection's IoU with the object that it takes (else 0), and whether it counts at all."""
        detection, truth, iou = (column[self._pairs[2] >= threshold] for column in self._pairs)
        # As in pycocotools: best score first, then the largest IoU, then the later label.
        order = np.lexsort((-truth, -iou, detection, -scores[detection]))
        detection, truth, iou = detection[order], truth[order], iou[order]
        matched = np.zeros(len(scores))
        taken = np.zeros(truth.max(initial=0) + 1, bool)
        while len(detection):
            # A pair is final once it is both its detection's first choice and its object's first suitor.
            first_choice = np.r_[True, detection[1:] != detection[:-1]]
            first_suitor = np.unique(truth, return_index=True)[1]
            final = first_suitor[first_choice[first_suitor]]
            matched[detection[final]], taken[truth[final]] = iou[final], True
            still_open = (matched[detection] == 0) & ~taken[truth]
            detection, truth, iou = detection[still_open], truth[still_open], iou[still_open]
        excused = self._excused | (self._crowd_cover >= max(threshold, 1e-9))
        return matched, self.judged & ((matched > 0) | ~excused)

    def outcomes(self, scores: np.ndarray, correctness: Correctness) -> tuple[np.ndarray, np.ndarray]:
        """What each confidence should have been, and whether the detection counts."""
        iou, counts = self.match(scores, correctness.thresholds[0])
        if correctness.name == "iou":
            return iou, counts
        hits = (iou > 0).astype(float)
        for threshold in correctness.thresholds[1:]:
            hits += self.match(scores, threshold)[0] > 0
        return hits / len(correctness.thresholds), counts

    def _key(self, image: np.ndarray, class_id: np.ndarray) -> np.ndarray:
        return image.astype(np.int64) * self.classes + class_id

    def _overlaps(
        self, keys: np.ndarray, label_keys: np.ndarray, rows: np.ndarray, labels: Labels
    ) -> tuple[np.ndarray, ...]:
        """Detection, label and IoU of each overlapping pair with one key. Crowds go to `_crowd_cover`."""
        rows = rows[np.argsort(label_keys[rows], kind="stable")]
        sorted_keys = label_keys[rows]
        pieces = [(np.zeros(0, int), np.zeros(0, int), np.zeros(0))]
        for first in range(0, len(keys) if len(rows) else 0, _ROWS_PER_PIECE):
            piece = keys[first : first + _ROWS_PER_PIECE]
            start = np.searchsorted(sorted_keys, piece)
            counts = np.searchsorted(sorted_keys, piece, side="right") - start
            detection = first + np.repeat(np.arange(len(piece)), counts)
            truth = rows[np.arange(counts.sum()) + np.repeat(start - (np.cumsum(counts) - counts), counts)]
            crowd = labels.crowd[truth]
            iou = paired_iou(self.run.survivors.xyxy[detection].astype(float), labels.xyxy[truth], crowd)
            np.maximum.at(self._crowd_cover, detection[crowd], iou[crowd])
            kept = ~crowd & (iou > 0)
            pieces.append((detection[kept], truth[kept], iou[kept]))
        return tuple(np.concatenate(column) for column in zip(*pieces, strict=True))
