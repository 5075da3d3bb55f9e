"""Scores for images that the fit never saw."""

from collections.abc import Callable

import numpy as np

from edgecal.runtime.calibration.tables import Tables, sigmoid
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.run import Survivors
from edgecal.sdk.methods.samples import Fitted, Samples, image_folds
from edgecal.sdk.runs.joining import select_images
from edgecal.sdk.scoring.matching import Correctness, Matcher
from edgecal.sdk.scoring.metrics import WORKING_SCORE, ece
from edgecal.sdk.scoring.parallel import side_by_side

FOLDS = 5
LEAST_IMAGES, LEAST_CORRECT = 10, 10
# From this many detections on, one held-out fifth says as much as five would.
_ONE_FOLD_FROM = 1_000_000


def calibrated_scores(tables: Tables, found: Survivors, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
    context = {name: found.context[name][rows] for name in tables.context}
    return sigmoid(tables.logits(found.logit[rows], found.class_id[rows], found.size[rows], context))


class CrossValidation:
    """Five folds of images. `matcher` holds those that get scored: all, or of a very large run a fifth."""

    def __init__(self, whole: Matcher, correctness: Correctness) -> None:
        self.samples, self.correctness = Samples.of(whole, correctness), correctness
        images, correct = len(np.unique(self.samples.image)), np.count_nonzero(self.samples.outcome)
        if images < LEAST_IMAGES or correct < LEAST_CORRECT:
            raise EdgecalError(
                f"Fitting needs at least {LEAST_IMAGES} images with detections "
                f"and {LEAST_CORRECT} correct ones; got "
                f"{images} and {correct}. "
                "Label more images, or check that the labels' classes and boxes are right."
            )
        self._fold = image_folds(np.arange(whole.images), FOLDS)
        large = len(self.samples) > _ONE_FOLD_FROM
        self.matcher = Matcher(select_images(whole.run, self._fold == 0)) if large else whole
        self._scored_fold = self._fold[self._fold == 0] if large else self._fold
        self.description = (
            "a held-out fifth of the images" if large else f"{FOLDS}-fold cross-validation over images"
        )
        self.raw = sigmoid(self.matcher.run.survivors.logit.astype(float))

    def scores(self, fit: Callable[[Samples], Fitted]) -> np.ndarray:
        found, scores = self.matcher.run.survivors, self.raw.copy()

        def score(fold: int) -> None:
            tables = fit(self.samples[self._fold[self.samples.image] != fold]).tables
            rows = self._scored_fold[found.image] == fold
            scores[rows] = calibrated_scores(tables, found, rows)

        side_by_side(score, np.unique(self._scored_fold).tolist(), len(self.samples))
        return scores

    def is_worse(self, scores: np.ndarray, simpler: np.ndarray) -> bool:
        """Worse in Brier score by over a standard error, and not better in both kinds of ECE."""
        losses, errors = [], []
        for candidate in (scores, simpler):
            outcome, counts = self.matcher.outcomes(candidate, self.correctness)
            squared = (candidate - outcome) ** 2 * counts
            losses.append(np.bincount(self.matcher.run.survivors.image, squared, self.matcher.images))
            errors.append(
                [
                    ece(candidate[rows], outcome[rows])
                    for rows in (counts, counts & (candidate > WORKING_SCORE))
                ]
            )
        excess = losses[0] - losses[1]
        return bool(
            excess.mean() > excess.std() / np.sqrt(len(excess)) and not np.less(errors[0], errors[1]).all()
        )
