"""From answers on a run's boxes to tables, by way of whichever start explains them best."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from edgecal.runtime.calibration.tables import Tables, sigmoid
from edgecal.runtime.formats.run import Run, Survivors
from edgecal.sdk.methods.samples import image_folds
from edgecal.sdk.reviewing.model.belief import Belief, Terms, learn
from edgecal.sdk.reviewing.model.starts import Origin, Start, covers_all
from edgecal.sdk.reviewing.model.surfaces import corrected_tables, mean_tables

FOLDS = 10
# Before any answer. Another start takes over only where the answers favour it by more than these odds.
_ODDS: dict[Origin, float] = {"calibrator": 3.0, "general": 1.0, "raw": 0.05}
# A class with no box of this raw score in the footage needs no surface of its own.
_SEEN_SCORE = 0.01
_MOST_BOXED_ROWS = 50_000


@dataclass(frozen=True)
class Correction:
    start: Start
    belief: Belief
    alternatives: tuple[tuple[Start, Belief, float], ...] = ()
    """Other starts of the same origin, each with its weight beside this one's 1. Their fits are averaged."""

    def tables(self, run: Run) -> Tables:
        found, changeable = run.survivors, self.start.changeable
        everywhere = covers_all(changeable, run.info.class_names)
        own = changeable.copy()
        if everywhere:
            seen = found.class_id[sigmoid(found.logit) > _SEEN_SCORE]
            own &= np.isin(
                np.arange(len(own)), np.r_[seen, self.belief.answered, list(self.start.tables.classes)]
            )
        fits, classes = [(self.start, self.belief, 1.0), *self.alternatives], np.flatnonzero(own).tolist()
        parts = [corrected_tables(start, belief, classes, everywhere) for start, belief, _ in fits]
        return mean_tables(parts, [weight for *_, weight in fits]) if self.alternatives else parts[0]


class Learner:
    def __init__(
        self,
        starts: Sequence[Start],
        found: Survivors,
        rows: np.ndarray,
        correct: np.ndarray,
        boxed: tuple[Survivors, np.ndarray] | None = None,
    ) -> None:
        """`boxed` holds detections and the rows of them that drawn labels judged, and the start has seen."""
        self._starts, self._correct = starts, correct
        self._terms = [Terms.of(start, found, rows) for start in starts]
        self._boxed = None
        if boxed is not None:
            # The best boxes carry nearly all of the information, and far more than any answers do.
            best = boxed[1][np.argsort(-boxed[0].logit[boxed[1]])[:_MOST_BOXED_ROWS]]
            self._boxed = Terms.of(starts[0], boxed[0], best)

    def fit(self) -> Correction:
        fits = self._fits(np.ones(len(self._correct), bool))
        (start, belief, _), *others = [
            (self._starts[index], belief, weight) for index, belief, weight in fits
        ]
        return Correction(start, belief, tuple(others))

    def held_out_scores(self, scene: np.ndarray) -> np.ndarray:
        """Each answered box's confidence, from the answers on the other folds' scenes."""
        fold, scores = image_folds(scene, FOLDS), np.zeros(len(scene))
        for number in np.unique(fold):
            fits = self._fits(fold != number)
            logits = [belief.logits(self._terms[index][fold == number]) for index, belief, _ in fits]
            scores[fold == number] = sigmoid(
                np.average(logits, axis=0, weights=[weight for *_, weight in fits])
            )
        return scores

    def _fits(self, used: np.ndarray) -> list[tuple[int, Belief, float]]:
        """The best start and the others of its origin, best first: each one's index, belief and weight."""
        classes = len(self._starts[0].changeable)
        beliefs = [learn(terms[used], self._correct[used], classes, self._boxed) for terms in self._terms]
        origins = [start.origin for start in self._starts]
        support = np.array([belief.log_evidence for belief in beliefs]) + np.log([_ODDS[x] for x in origins])
        order = np.argsort(-support).tolist()
        weights = np.exp(support - support.max()).tolist()
        return [
            (index, beliefs[index], weights[index]) for index in order if origins[index] == origins[order[0]]
        ]
