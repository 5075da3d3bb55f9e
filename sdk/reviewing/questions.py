"""Choosing the boxes to ask about."""

from dataclasses import dataclass

import numpy as np

from edgecal.runtime.calibration.tables import sigmoid
from edgecal.runtime.formats.run import UNSURE, YES, Run
from edgecal.runtime.inference.boxes import paired_iou
from edgecal.sdk.reviewing.answers import Corners
from edgecal.sdk.reviewing.footage import COPY_IOU, SAME_VIEW
from edgecal.sdk.reviewing.model.belief import Terms, learn
from edgecal.sdk.reviewing.model.starts import Start
from edgecal.sdk.scoring.metrics import WORKING_SCORE
from edgecal.sdk.scoring.scenes import scene_index

# A box is a candidate from this confidence on. A prompt that scores low keeps its best boxes anyway.
_LOWEST_CONFIDENCE, _ALWAYS_CANDIDATES = 0.01, 500
# Its chance goes with p^a (1 - p)^b: an answer says most where p is middling, and matters where p is high.
_CONFIDENCE_POWER, _DOUBT_POWER = 2.3, 1.0
# At first p may be far too low, so a starts here. It is halfway up after this many answers.
_FIRST_POWER, _HALFWAY_ANSWERS = 1.3, 25
# No confident box is out of reach, or the report could say nothing of such boxes.
_LEAST_DOUBT = 0.04
# 0 asks about a class in proportion to its boxes, and 1 about all classes alike.
_CLASS_EVENNESS = 0.1
# Nor is a box with a high raw score, by which the report says how things stood before.
_RAW_SHARE = 0.5
# For choosing, one rate of wrong answers will do, in a third of the time of the fit's three.
_ONE_WRONG_RATE = ((0.02, 1.0),)
_CERTAINTY_BANDS = (WORKING_SCORE, 0.55, 0.8, 1.01)
_Z_90 = 1.645
MORE_ANSWERS, _WORTHWHILE_POINTS = 50, 0.75


@dataclass(frozen=True)
class Question:
    """Is this box on an object of the class, at IoU 0.5 or more, that none of its rivals already boxes?"""

    image: str
    """The frame's name: its path within a folder or data set, or NAME#NUMBER in a video."""
    class_name: str
    xyxy: Corners
    """In the frame's pixels."""
    rivals: tuple[Corners, ...]
    """The corners of the higher-scored boxes of the class that overlap this one."""
    path: str
    """The frame's picture, as kept beside the answers file."""


@dataclass(frozen=True)
class Draw:
    row: int
    """Among the run's survivors."""
    chance: float
    frames: int
    copies: int


@dataclass(frozen=True)
class Certainty:
    """How far the confidences in a range may be from the share of its boxes that are right."""

    margin: float
    """In points, with 90% probability."""
    later_margin: float
    """What 50 more answers would bring it to."""

    @property
    def pays(self) -> bool:
        return self.margin - self.later_margin >= _WORTHWHILE_POINTS


@dataclass(frozen=True)
class Candidates:
    """The boxes of a run that may be asked about."""

    run: Run
    start: Start
    rows: np.ndarray
    terms: Terms
    scene: np.ndarray
    """Per image."""
    looks: np.ndarray | None
    """float32: the run's thumbnails."""

    @classmethod
    def of(cls, run: Run, start: Start, eligible: np.ndarray) -> "Candidates":
        found = run.survivors
        rows = np.flatnonzero(eligible[found.class_id] & (found.size > 0))
        logits = start.logits(found, rows)
        floor = min(np.log(_LOWEST_CONFIDENCE), np.sort(logits)[-_ALWAYS_CANDIDATES:].min(initial=0))
        rows = rows[(logits >= floor) | (sigmoid(found.logit[rows]) > WORKING_SCORE)]
        looks = None if run.thumbnails is None else run.thumbnails.astype(np.float32)
        return cls(run, start, rows, Terms.of(start, found, rows), scene_index(run), looks)


class Chooser:
    """Draws boxes at random, with known chances that follow the answers so far."""

    def __init__(self, candidates: Candidates) -> None:
        self._candidates, found = candidates, candidates.run.survivors
        self._classes = len(candidates.run.info.class_names)
        self._class_id, self._image = found.class_id[candidates.rows], found.image[candidates.rows]
        self._scene = candidates.scene[self._image]
        self._least_confidence = _RAW_SHARE * sigmoid(found.logit[candidates.rows])
        self._open = np.ones(len(candidates.rows), bool)
        self._asked_in_scene = np.zeros(len(candidates.scene))
        self.follow(np.zeros(0, int), np.zeros(0, int))

    @property
    def supply(self) -> int:
        """How many confident boxes are left to ask about."""
        return int(np.count_nonzero(self._open & (self._confidence > WORKING_SCORE)))

    def follow(self, rows: np.ndarray, answers: np.ndarray) -> None:
        """Refit to `answers` (YES, NO or UNSURE) on these rows of the survivors."""
        known = np.isin(rows, self._candidates.rows)
        places, answers = np.searchsorted(self._candidates.rows, rows[known]), answers[known]
        sure = answers != UNSURE
        terms = self._candidates.terms[places[sure]]
        self._belief = learn(terms, answers[sure] == YES, self._classes, rates=_ONE_WRONG_RATE)
        self._answers = len(terms)
        self._confidence = sigmoid(self._belief.logits(self._candidates.terms))
        power = np.average([_FIRST_POWER, _CONFIDENCE_POWER], weights=[_HALFWAY_ANSWERS, self._answers])
        interest = np.maximum(self._confidence, self._least_confidence) ** power
        interest *= np.maximum(1 - self._confidence, _LEAST_DOUBT) ** _DOUBT_POWER
        class_interest = np.bincount(self._class_id, interest, self._classes)
        asked = np.bincount(self._class_id[places], minlength=self._classes)
        # A class that nobody can judge in these pictures gets fewer and fewer questions.
        judged = (np.bincount(terms.class_id, minlength=self._classes) + 1) / (asked + 1)
        self._interest = interest * (judged**2 / (class_interest + 0.1) ** _CLASS_EVENNESS)[self._class_id]

    def draw(self, random: np.random.Generator) -> Draw | None:
        """The next box, or None if there is none left."""
        chances = self._interest * self._open / (1 + self._asked_in_scene)[self._scene]
        running = np.cumsum(chances)
        if not len(running) or running[-1] <= 0:
            return None
        place = np.searchsorted(running, (1 - random.random()) * running[-1])
        row = int(self._candidates.rows[place])
        copies = self.take(row)
        chance = float(np.clip(chances[copies].sum() / running[-1], 1e-15, 1))
        return Draw(row, chance, len(self._candidates.scene), max(len(copies), 1))

    def take(self, row: int) -> np.ndarray:
        """Never draw this box again, nor its copies. Returns their places among the candidates."""
        run, rows = self._candidates.run, self._candidates.rows
        found, image = run.survivors, run.survivors.image[row]
        same_view = np.arange(len(run.image_names)) == image
        if (looks := self._candidates.looks) is not None:
            same_view |= looks @ looks[image] > SAME_VIEW
        peers = np.flatnonzero(same_view[self._image] & (self._class_id == found.class_id[row]))
        in_place = paired_iou(found.xyxy[rows[peers]], found.xyxy[row]) >= COPY_IOU
        # In the box's own frame, a second box on the object is a different question.
        is_copy = np.where(self._image[peers] == image, rows[peers] == row, in_place)
        copies = peers[is_copy & self._open[peers]]
        self._asked_in_scene[self._candidates.scene[image]] += 1
        self._open[copies] = False
        return copies

    def certainty(self) -> Certainty | None:
        """None until there are answers, and boxes that users would act on."""
        band = np.digitize(self._confidence, _CERTAINTY_BANDS)
        groups = [self._candidates.terms[band == number] for number in np.unique(band[band > 0])]
        if not groups or not self._answers:
            return None

        def margin(more: float) -> float:
            deviations = [self._belief.deviation(group, more) for group in groups]
            return 100 * _Z_90 * float(np.average(deviations, weights=list(map(len, groups))))

        return Certainty(margin(1), margin(1 + MORE_ANSWERS / self._answers))


def is_time_to_refit(answers: int, at_last_refit: int) -> bool:
    """After every answer at first, and later whenever they have grown by a tenth."""
    return abs(answers - at_last_refit) > at_last_refit // 10


def rivals_of(run: Run, row: int) -> np.ndarray:
    """The corners of the higher-scored boxes of the class that overlap the box."""
    found = run.survivors
    ahead = slice(int(np.searchsorted(found.image, found.image[row])), row)
    peers = found.xyxy[ahead][found.class_id[ahead] == found.class_id[row]]
    return peers[paired_iou(peers, found.xyxy[row]) > 0]
