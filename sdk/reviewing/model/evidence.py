"""Finding the boxes that were answered among a detector's own."""

import hashlib
from dataclasses import dataclass

import numpy as np

from edgecal.runtime.calibration.calibrator import Calibrator
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.run import NO, UNSURE, YES, Answers, Run
from edgecal.runtime.inference.boxes import paired_iou
from edgecal.sdk.reviewing.model.estimates import Sample
from edgecal.sdk.scoring.scenes import scene_index

# From this IoU on, another model's box is taken for the one that was shown.
_SAME_BOX = 0.7
# An answer depends on the box's rivals, so it does not carry over where a close rival has come or gone.
_CLOSE_RIVAL, _RIVAL_CHANGE = 0.4, 0.2
_KEY_BYTES = 8
LEAST_ANSWERS = 5


@dataclass(frozen=True)
class Tally:
    yes: int
    no: int
    unsure: int
    unmatched: int
    """Answers on boxes that this model does not draw."""


@dataclass(frozen=True)
class Answered:
    """A run's answers, placed among its detections."""

    run: Run
    answers: Answers
    rows: np.ndarray
    """Per answer: its detection, or -1."""
    scene: np.ndarray
    """Per answer."""

    @classmethod
    def of(cls, run: Run) -> "Answered":
        assert run.answers is not None
        placed = cls(run, run.answers, locate(run.answers, run), scene_index(run)[run.answers.image])
        if placed.counted.sum() < LEAST_ANSWERS:
            tally = placed.tally()
            raise EdgecalError(
                f"Expected at least {LEAST_ANSWERS} answers of yes or no on this model's boxes; got "
                f"{tally.yes + tally.no}, with {tally.unsure} unsure and {tally.unmatched} on boxes that it "
                "does not draw. Run 'edgecal review' with this model, and answer more."
            )
        return placed

    @property
    def counted(self) -> np.ndarray:
        return (self.rows >= 0) & (self.answers.answer != UNSURE)

    @property
    def sample(self) -> Sample:
        """Of every answer. Unsure is not correct."""
        return Sample(self.answers.answer == YES, self.answers.weight, self.scene)

    def tally(self, among: np.ndarray | bool = True) -> Tally:
        placed, said = among & (self.rows >= 0), self.answers.answer
        yes, no, unsure = (int((placed & (said == answer)).sum()) for answer in (YES, NO, UNSURE))
        return Tally(yes, no, unsure, int((among & (self.rows < 0)).sum()))


def locate(answers: Answers, run: Run) -> np.ndarray:
    """For each answer, its row among the run's survivors, or -1. Of two on one box, the later wins."""
    found = run.survivors
    starts = np.searchsorted(found.image, np.arange(len(run.image_names) + 1))
    boxes = answers.box * np.tile(run.image_sizes[answers.image], 2)
    answer_of: dict[int, int] = {}
    for number, image in enumerate(answers.image.tolist()):
        first = starts[image]
        peers = first + np.flatnonzero(found.class_id[first : starts[image + 1]] == answers.class_id[number])
        iou = paired_iou(found.xyxy[peers], boxes[number])
        if iou.max(initial=0) < _SAME_BOX:
            continue
        row = int(peers[iou.argmax()])
        then, now = answers.overlap[number], found.context["overlap"][row]
        if max(then, now) < _CLOSE_RIVAL or abs(then - now) < _RIVAL_CHANGE:
            answer_of[row] = number
    rows = np.full(len(answers), -1)
    rows[list(answer_of.values())] = list(answer_of)
    return rows


def answer_keys(answers: Answers) -> bytes:
    """By which a calibrator tells the answers that it has seen."""
    return b"".join(hashlib.blake2b(box.tobytes(), digest_size=_KEY_BYTES).digest() for box in answers.box)


def has_seen(calibrator: Calibrator, answers: Answers) -> bool:
    if calibrator.answers is None:
        return False
    seen, given = (np.frombuffer(keys, np.uint64) for keys in (calibrator.answers.keys, answer_keys(answers)))
    return bool(np.isin(given, seen).any())
