"""The answers file: frames of some footage, and what was said of boxes in them.

It names classes and places, and holds no score, so it serves any model that finds those boxes.
"""

import hashlib
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np

from edgecal.runtime.common.files import PathLike, decode_versioned, read_text
from edgecal.runtime.common.kinds import json_kind
from edgecal.runtime.common.outputs import Output
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.identity import Identity
from edgecal.runtime.formats.run import NO, UNSURE, YES, Answers, Labels
from edgecal.runtime.inference.boxes import paired_iou
from edgecal.sdk.datasets.dataset import Dataset

VERSION = 1
ANSWERS = json_kind("answers file", "answers")
ANSWER_CODES = {True: YES, False: NO, None: UNSURE}

_Coordinate = Annotated[float, msgspec.Meta(ge=-1e6, le=1e6)]
Corners = tuple[_Coordinate, _Coordinate, _Coordinate, _Coordinate]
_Count = Annotated[int, msgspec.Meta(ge=1, lt=2**31)]
_Index = Annotated[int, msgspec.Meta(ge=0)]


class StoredFrame(msgspec.Struct, frozen=True):
    name: str
    """As the footage names it."""
    file: str
    """Its picture, from the answers file's folder."""
    width: _Count
    height: _Count


class Scope(msgspec.Struct, frozen=True):
    """What a question was drawn from."""

    detector: str
    """`detector_digest` of the model that drew the boxes."""
    classes: tuple[str, ...]


class Answer(msgspec.Struct, frozen=True, kw_only=True):
    frame: _Index
    class_name: str
    xyxy: Corners
    rivals: tuple[Corners, ...] = ()
    """The higher-scored boxes of the class that overlap it."""
    correct: bool | None
    """None for "unsure"."""
    scope: _Index
    chance: Annotated[float, msgspec.Meta(ge=1e-15, le=1)]
    """The probability with which this box was drawn."""
    frames: _Count
    """How many frames it was drawn from."""
    copies: _Count = 1
    """In how many of those frames the same box stood."""


class AnswersFile(msgspec.Struct, kw_only=True):
    format: str = "edgecal.answers"
    version: int = VERSION
    source: str
    frames: list[StoredFrame] = []
    scopes: list[Scope] = []
    answers: list[Answer] = []
    """In the order of asking."""

    def __post_init__(self) -> None:
        for number, answer in enumerate(self.answers, 1):
            if answer.frame >= len(self.frames) or answer.scope >= len(self.scopes):
                raise ValueError(f"answer {number} names a frame or a scope that is not listed")
            if answer.class_name not in self.scopes[answer.scope].classes:
                raise ValueError(f"answer {number} is on {answer.class_name!r}, which its scope lacks")

    @classmethod
    def load(cls, path: PathLike) -> "AnswersFile":
        text = read_text(path, "answers file")
        return decode_versioned(text, cls, "answers", VERSION, f"The answers file {path}")

    def save(self, output: Output) -> None:
        output.write(msgspec.json.encode(self) + b"\n")

    @property
    def class_names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for scope in self.scopes for name in scope.classes))

    def labels(self) -> Labels:
        """No boxes, and nothing checked: all that is known of these frames is in `answers`."""
        none, no_pairs = np.zeros(0, np.int32), np.zeros((0, 2), np.int32)
        return Labels(
            image=none,
            class_id=none,
            xyxy=np.zeros((0, 4)),
            crowd=np.zeros(0, bool),
            labelled=np.zeros(len(self.class_names), bool),
            checked=no_pairs,
            answers=self.answer_table(self.answers),
        )

    def answer_table(self, answers: Sequence[Answer]) -> Answers:
        """Answers on this file's frames, with `class_id` indexing its `class_names`."""
        ids = {name: number for number, name in enumerate(self.class_names)}
        image = np.array([answer.frame for answer in answers], np.int32)
        xyxy = np.array([answer.xyxy for answer in answers]).reshape(-1, 4)
        used = [self.scopes[scope] for scope in {answer.scope for answer in answers}]
        return Answers(
            image=image,
            class_id=np.array([ids[answer.class_name] for answer in answers], np.int32),
            box=xyxy / np.tile(self.frame_sizes()[image], 2),
            overlap=np.array([_largest_overlap(answer) for answer in answers]),
            answer=np.array([ANSWER_CODES[answer.correct] for answer in answers], np.int8),
            weight=self._weights(answers),
            detector=np.array([self.scopes[answer.scope].detector for answer in answers], str),
            eligible=np.isin(list(ids), [name for scope in used for name in scope.classes]),
        )

    def frame_sizes(self) -> np.ndarray:
        return np.array([(frame.width, frame.height) for frame in self.frames], np.int32).reshape(-1, 2)

    def _weights(self, answers: Sequence[Answer]) -> np.ndarray:
        """Des Raj's estimator for draws without replacement.

        Each draw estimates a total over the boxes as its own box over its chance, plus the boxes that
        were drawn before it. The weights average those estimates over the draws open to the class.
        """
        draws_in_scope = Counter(answer.scope for answer in answers)
        scopes_of = {
            name: [number for number, scope in enumerate(self.scopes) if name in scope.classes]
            for name in {answer.class_name for answer in answers}
        }
        still_to_come, weights = draws_in_scope.copy(), []
        for answer in answers:
            still_to_come[answer.scope] -= 1
            scopes = scopes_of[answer.class_name]
            draws, later = (
                sum(count[scope] for scope in scopes) for count in (draws_in_scope, still_to_come)
            )
            weights.append(answer.copies * (1 / answer.chance + later) / (answer.frames * draws))
        return np.array(weights)


def detector_digest(identity: Identity | None) -> str:
    return hashlib.sha256(msgspec.json.encode(identity)).hexdigest()[:16] if identity else ""


def read_answers(path: Path) -> Dataset:
    """The file as a data set. Its images are named by their paths from the file's folder."""
    stored = AnswersFile.load(path)
    if not stored.answers:
        raise EdgecalError(f"{path} holds no answers yet. Run 'edgecal review' again, and answer some.")
    return Dataset(
        name=f"{stored.source} ({path.name})",
        class_names=stored.class_names,
        class_ids=tuple(range(1, len(stored.class_names) + 1)),
        image_ids=tuple(range(1, len(stored.frames) + 1)),
        image_names=tuple(frame.file for frame in stored.frames),
        image_sizes=stored.frame_sizes(),
        labels=stored.labels(),
    )


def _largest_overlap(answer: Answer) -> float:
    return float(paired_iou(np.array(answer.xyxy), np.array(answer.rivals).reshape(-1, 4)).max(initial=0))
