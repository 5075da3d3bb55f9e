"""Where a fit to answers begins: a calibrator, the general context terms, or the raw scores."""

from dataclasses import dataclass, replace
from typing import Literal

import msgspec
import numpy as np

from edgecal.runtime.calibration.calibrator import Calibrator
from edgecal.runtime.calibration.tables import LOGIT_LIMIT, Curve, Surface, Tables, sigmoid
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.identity import is_padding
from edgecal.runtime.formats.run import Answers, Run, Survivors
from edgecal.sdk.reviewing.model import general
from edgecal.sdk.reviewing.model.evidence import has_seen

Origin = Literal["calibrator", "general", "raw"]

# The prior deviation of a class's own offset, in logits: beside its peers, and for a new prompt.
_CLASS_SPREAD, _NEW_CLASS_SPREAD = 0.35, 0.85
# How far the general curves may be scaled, as a share; and how far each may tilt over its range, in logits.
_CONTEXT_SCALE_SPREAD, _CONTEXT_TILT_SPREAD = 0.15, 0.2
# The context curves together may add what they add to this share of the boxes, and no more.
_UNDER_LIMIT = 0.995


@dataclass(frozen=True)
class Start:
    origin: Origin
    tables: Tables
    class_traits: np.ndarray
    """(classes, 3): each class's `class_statistics`, less the usual ones. Zero where the tables know it."""
    class_spread: np.ndarray
    """(classes,): the prior deviation of each class's own offset."""
    changeable: np.ndarray
    """bool per class. The others keep their scores exactly."""
    context_moves: tuple[dict[str, Curve], ...] = ()
    """The ways in which the context curves may change, each by one prior deviation, on their own knots."""

    @property
    def class_offsets(self) -> np.ndarray:
        """Logits that are added to the tables'."""
        return self.class_traits @ general.CLASS_WEIGHTS

    def logits(self, found: Survivors, rows: np.ndarray) -> np.ndarray:
        context = {name: found.context[name][rows] for name in self.tables.context}
        class_id = found.class_id[rows]
        own = self.tables.logits(found.logit[rows], class_id, found.size[rows], context)
        return own + self.class_offsets[class_id]


def covers_all(eligible: np.ndarray, class_names: tuple[str, ...]) -> bool:
    return all(asked or is_padding(name) for asked, name in zip(eligible, class_names, strict=True))


@dataclass(frozen=True)
class Prior:
    """A calibrator in a run's class order, as it was before it saw any of the run's answers."""

    calibrator: Calibrator
    tables: Tables

    @classmethod
    def of(cls, calibrator: Calibrator | None, run: Run, answers: Answers) -> "Prior | None":
        if calibrator is None:
            return None
        if calibrator.correct != "0.5":
            raise EdgecalError(
                f"The calibrator was fitted with --correct {calibrator.correct}, but answers judge boxes at "
                "IoU 0.5, so they cannot build on it. Use the model without its calibrator."
            )
        identity = run.info.identity
        bound = calibrator.bound_to(identity) if identity else calibrator.relisted(run.info.class_names)
        choices = [bound.tables, bound.results_tables]
        if bound.answers is not None and has_seen(bound, answers):
            if bound.answers.start is None:
                return None
            choices = [bound.answers.start]
        for tables in choices:
            if tables is not None and tables.context.keys() <= run.survivors.context.keys():
                return cls(bound, tables)
        raise EdgecalError(
            "The calibrator uses context features that these detections lack. Collect them again."
        )

    def start(self, run: Run, eligible: np.ndarray, tables: Tables | None = None) -> Start:
        tables = tables or self.tables
        bases = enumerate(self.calibrator.basis)
        new = np.array([basis != "labels" and index not in tables.classes for index, basis in bases])
        return _calibrator_start(tables, new, eligible, run.survivors)


def starts_for(run: Run, prior: Prior | None, eligible: np.ndarray) -> list[Start]:
    """The starts that may compete to explain the answers, the likeliest first."""
    starts = [prior.start(run, eligible)] if prior else []
    # Only the prior can leave the classes that were not reviewed as they are.
    if prior is None or covers_all(eligible, run.info.class_names):
        starts += [*general_starts(run.survivors, len(eligible)), _raw_start(len(eligible))]
    return starts


def _raw_start(classes: int) -> Start:
    spread, every = np.full(classes, _CLASS_SPREAD), np.ones(classes, bool)
    return Start("raw", Tables(), np.zeros((classes, 3)), spread, every)


def general_starts(found: Survivors, classes: int) -> list[Start]:
    """For a detector whose scores are about right on average, and for one that understates them."""
    level, lift = general_start(found, classes), general.USUAL_LIFT
    x = np.array([-LOGIT_LIMIT, *lift.x, LOGIT_LIMIT])
    # On the same knots, so that their fits can be averaged.
    surfaces = [Surface((1.0,), (Curve(tuple(x.tolist()), tuple(y.tolist())),)) for y in (x, x + lift(x))]
    return [replace(level, tables=msgspec.structs.replace(level.tables, shared=own)) for own in surfaces]


def general_start(found: Survivors, classes: int) -> Start:
    """Every term is zero on average over the boxes that users act on, so only answers move the level."""
    score = sigmoid(found.logit.astype(float))
    rows = np.flatnonzero(score > 0.05 * score.max(initial=0))
    interest = score[rows] ** 2 * (1 - score[rows]) + 1e-12
    interest /= interest.sum()

    def centred(x: tuple[float, ...], y: np.ndarray, values: np.ndarray) -> Curve:
        return Curve(x, tuple((y - interest @ np.interp(values, x, y)).round(4).tolist()))

    curves, tilts = {}, []
    for name, column in found.context.items():
        curve = general.general_curve(name, column[rows])
        curves[name] = centred(curve.x, np.array(curve.y), column[rows])
        tilts.append(
            {name: centred(curve.x, np.linspace(0, _CONTEXT_TILT_SPREAD, len(curve.x)), column[rows])}
        )
    scaling = {
        name: Curve(curve.x, tuple(_CONTEXT_SCALE_SPREAD * y for y in curve.y))
        for name, curve in curves.items()
    }
    traits = general.class_statistics(found, classes)
    traits -= interest @ traits[found.class_id[rows]]
    spread, every = np.full(classes, _CLASS_SPREAD), np.ones(classes, bool)
    offsets = Tables(context=curves).evidence(
        np.zeros(len(rows)), {x: found.context[x][rows] for x in curves}
    )
    tables = Tables(context=curves, context_limit=round(max(float(np.quantile(offsets, _UNDER_LIMIT)), 0), 4))
    return Start("general", tables, traits, spread, every, (scaling, *tilts))


def _calibrator_start(tables: Tables, new: np.ndarray, changeable: np.ndarray, found: Survivors) -> Start:
    """`new` marks the classes of which the tables know nothing."""
    traits = general.class_statistics(found, len(new))
    # The shared surface is that of an average class, among those that the footage shows.
    shown = np.minimum(np.bincount(found.class_id, sigmoid(found.logit) ** 2, len(new)), 1) + 1e-12
    traits -= np.average(traits, axis=0, weights=shown)
    traits[~(new & changeable)] = 0
    return Start("calibrator", tables, traits, np.where(new, _NEW_CLASS_SPREAD, _CLASS_SPREAD), changeable)
