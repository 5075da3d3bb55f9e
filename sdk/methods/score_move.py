"""How raw scores move when the prompts change, from two runs on the same frames, and tables that undo it.

No labels are needed, since a box that both runs find is right in both or in neither. The old logit
of such a box is modelled as one slope times its new logit, plus an offset for its class.
"""

import dataclasses
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from edgecal.runtime.calibration.tables import Curve, Surface, Tables, logit, sigmoid
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.run import Survivors
from edgecal.runtime.inference.boxes import paired_iou
from edgecal.sdk.methods.curves import through_supports
from edgecal.sdk.methods.logistic import Problem, Weights
from edgecal.sdk.scoring.metrics import WORKING_SCORE
from edgecal.sdk.scoring.validation import calibrated_scores

# Two runs' boxes of one class are the same box from this IoU up.
SAME_BOX_IOU = 0.7
# A class's offset stays near the common one until it has a few confident boxes.
_CLASS_PENALTY = 0.25
# For the slope and the common offset: only enough to keep them finite.
_SHARED_PENALTY = 0.1
# Of boxes above WORKING_SCORE. Fewer cannot show a move.
_LEAST_BOXES = 20
# Past these, two models differ by more than a move of the scores: a share of boxes, and points of confidence.
_LEAST_FOUND_AGAIN, _MOST_LEFT_OVER = 0.7, 10.0
_LEAST_SLOPE = 0.2

USE_LABELS = "Give a labelled data set and --refit."


@dataclass(frozen=True)
class MeasuredMove:
    """How the confidences of the kept prompts' boxes above 0.3 moved, on the frames given."""

    boxes: int
    uncorrected: float
    """Their mean absolute change in points, with the curves left as they were."""
    corrected: float
    """The same with the correction."""
    slope: float
    offset: float
    """With `slope`, takes a new raw logit to the old one. Each class adds a little of its own."""


@dataclass(frozen=True)
class ScoreMove:
    """The correction, in raw logits: old = slope * new + the class's offset."""

    slope: float
    offset: float
    """For a class without boxes of its own."""
    class_offsets: dict[int, float]

    @classmethod
    def between(cls, tables: Tables, old: Survivors, new: Survivors, classes: int) -> "ScoreMove":
        """`old` and `new` hold the same boxes, row by row. What the context adds is corrected too."""
        count, scaled = len(new), new.logit.astype(float) / tables.temperature
        problem = Problem(
            shared=np.column_stack([scaled, np.ones(count)]),
            own=np.ones((count, 1)),
            class_id=new.class_id,
            offset=tables.evidence(new.logit, new.context),
            outcome=sigmoid(tables.evidence(old.logit, old.context)),
            weight=np.ones(count),
            classes=classes,
        )
        penalty = Weights(_SHARED_PENALTY * np.eye(2), np.array([_CLASS_PENALTY]))
        best = problem.solve(penalty).minimum(penalty)
        added_slope, offset = best.shared.tolist()
        offsets = (offset + best.own[:, 0]) * tables.temperature
        return cls(
            slope=max(1 + added_slope, _LEAST_SLOPE),
            offset=offset * tables.temperature,
            class_offsets={index: float(offsets[index]) for index in np.unique(new.class_id).tolist()},
        )

    def undone_in(self, tables: Tables) -> Tables:
        """Tables that give a new score what `tables` gave the old one."""

        def moved(surface: Surface, offset: float) -> Surface:
            shift = offset / tables.temperature
            return replace(surface, curves=tuple(_shifted(x, shift, tables.space) for x in surface.curves))

        classes = {
            index: moved(tables.classes.get(index, tables.shared), self.class_offsets.get(index, self.offset))
            for index in sorted({*tables.classes, *self.class_offsets})
        }
        shared = moved(tables.shared, self.offset)
        return replace(tables, temperature=tables.temperature / self.slope, shared=shared, classes=classes)


def measure_move(
    tables: Tables, old: Survivors, new: Survivors, classes: int
) -> tuple[ScoreMove, MeasuredMove]:
    """`old` holds only the kept classes, numbered as in `new` and in `tables`."""
    confident = np.count_nonzero(calibrated_scores(tables, old) > WORKING_SCORE)
    if confident < _LEAST_BOXES:
        raise EdgecalError(
            f"These frames show only {confident} boxes of the kept prompts above {WORKING_SCORE}, and "
            f"measuring how their scores move takes {_LEAST_BOXES}. Give more frames that show those objects."
        )
    old_rows, new_rows = same_boxes(old, new)
    old, new = select_rows(old, old_rows), select_rows(new, new_rows)
    before = calibrated_scores(tables, old)
    found_again = np.count_nonzero(before > WORKING_SCORE)
    if found_again < _LEAST_FOUND_AGAIN * confident:
        raise EdgecalError(
            f"The new model finds only {found_again} of the old one's {confident} confident boxes, "
            f"so its scores cannot be mapped onto the old ones. {USE_LABELS}"
        )
    move = ScoreMove.between(tables, old, new, classes)
    uncorrected, corrected = calibrated_scores(tables, new), calibrated_scores(move.undone_in(tables), new)
    working = np.maximum(before, corrected) > WORKING_SCORE
    moved, left_over = (100 * float(np.abs(x - before)[working].mean()) for x in (uncorrected, corrected))
    if left_over > _MOST_LEFT_OVER:
        raise EdgecalError(
            f"Even after a correction, the two models' confidences for one box differ by {left_over:.0f} "
            f"points on average, so the old curves do not suit the new one. {USE_LABELS}"
        )
    return move, MeasuredMove(int(working.sum()), moved, left_over, move.slope, move.offset)


def select_rows(found: Survivors, rows: np.ndarray) -> Survivors:
    columns = {name: x[rows] for name, x in vars(found).items() if isinstance(x, np.ndarray)}
    return dataclasses.replace(found, **columns, context={name: x[rows] for name, x in found.context.items()})


def same_boxes(old: Survivors, new: Survivors) -> tuple[np.ndarray, np.ndarray]:
    """The rows of each that are one box: of one image and class, and each other's best match."""
    images = np.arange(max(old.image.max(initial=0), new.image.max(initial=0)) + 2)
    old_starts, new_starts = np.searchsorted(old.image, images), np.searchsorted(new.image, images)
    pairs = [np.zeros((2, 0), int)]
    for image in images[:-1]:
        ours, theirs = (np.arange(starts[image], starts[image + 1]) for starts in (old_starts, new_starts))
        if not (len(ours) and len(theirs)):
            continue
        iou = paired_iou(old.xyxy[ours, None], new.xyxy[theirs])
        iou[old.class_id[ours, None] != new.class_id[theirs]] = 0
        best = iou.argmax(axis=1)
        mutual = (iou.argmax(axis=0)[best] == np.arange(len(ours))) & (iou.max(axis=1) >= SAME_BOX_IOU)
        pairs.append(np.array([ours[mutual], theirs[best[mutual]]]))
    old_rows, new_rows = np.hstack(pairs)
    return old_rows, new_rows


def _shifted(curve: Curve, shift: float, space: str) -> Curve:
    """The curve that gives at a logit what `curve` gives `shift` higher. Over probabilities, at its knots."""
    x = np.array(curve.x)
    if space == "logit":
        return Curve(tuple((x - shift).tolist()), curve.y)
    return through_supports(np.where((x > 0) & (x < 1), sigmoid(logit(x) - shift), x), np.array(curve.y))
