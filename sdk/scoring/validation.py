"""Scores for images that the fit never saw."""

from collections.abc import Callable, Mapping

import numpy as np

from edgecal.runtime.calibration.tables import Tables, sigmoid
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.run import Survivors
from edgecal.sdk.methods import RAW
from edgecal.sdk.methods.samples import Fitted, Samples, image_folds
from edgecal.sdk.runs.joining import select_images
from edgecal.sdk.scoring.comparison import Comparison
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
    """Five folds of scenes. `matcher` holds the scored images: all, or a fifth of a very large run."""

    def __init__(self, whole: Matcher, correctness: Correctness) -> None:
        self.samples, self.correctness = Samples.of(whole, correctness), correctness
        _check_enough(self.samples)
        scenes = len(np.unique(whole.scenes[self.samples.image]))
        self.cautions = _few_scenes(scenes)
        self._fold = _folds(whole, self.samples)
        if len(self.samples) > _ONE_FOLD_FROM:
            self.matcher = Matcher(select_images(whole.run, self._fold == 0))
            self.fold = self._fold[self._fold == 0]
            self.description = "setting a fifth of the scenes aside"
        else:
            self.matcher, self.fold = whole, self._fold
            self.description = f"{len(np.unique(self.fold))}-fold cross-validation"
        self.raw = sigmoid(self.matcher.run.survivors.logit.astype(float))

    def scores(self, fit: Callable[[Samples], Fitted]) -> np.ndarray:
        """Each detection's score from the fit that did not see its fold."""
        found, scores = self.matcher.run.survivors, self.raw.copy()

        def score(fold: int) -> None:
            tables = fit(self.samples[self._fold[self.samples.image] != fold]).tables
            rows = self.fold[found.image] == fold
            scores[rows] = calibrated_scores(tables, found, rows)

        side_by_side(score, np.unique(self.fold).tolist(), len(self.samples))
        return scores

    def comparison(self, scores: Mapping[str, np.ndarray]) -> Comparison:
        """Held-out scorings beside the raw one."""
        title = f"Held out, by {self.description}"
        return Comparison(self.matcher, self.correctness, {RAW: self.raw, **scores}, title, self.fold)

    def is_worse(self, scores: np.ndarray, simpler: np.ndarray) -> bool:
        """Worse in Brier score by over a standard error, and not better in both kinds of ECE."""
        losses, errors, scene = [], [], self.matcher.scenes[self.matcher.run.survivors.image]
        for candidate in (scores, simpler):
            outcome, counts = self.matcher.outcomes(candidate, self.correctness)
            squared = (candidate - outcome) ** 2 * counts
            losses.append(np.bincount(scene, squared, self.matcher.scene_count))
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


def _check_enough(samples: Samples) -> None:
    images, correct = np.unique(samples.image), np.count_nonzero(samples.outcome)
    if len(images) < LEAST_IMAGES or correct < LEAST_CORRECT:
        raise EdgecalError(
            f"Fitting needs at least {LEAST_IMAGES} images with detections and {LEAST_CORRECT} correct "
            f"detections; got {len(images)} and {correct}. "
            "Label more images, or check that the labels' classes and boxes are right."
        )


def _folds(matcher: Matcher, samples: Samples) -> np.ndarray:
    """Each image's fold. One scene can only be split by image."""
    sampled = np.isin(matcher.scenes, matcher.scenes[samples.image])
    one_scene = len(np.unique(matcher.scenes[sampled])) == 1
    units = np.arange(matcher.images) if one_scene else matcher.scenes
    # Scenes with nothing to fit on are dealt apart, so that they cannot leave a fit with no data.
    fold = np.zeros(matcher.images, int)
    for part in (sampled, ~sampled):
        fold[part] = image_folds(units[part], FOLDS)
    return fold


def _few_scenes(scenes: int) -> tuple[str, ...]:
    if scenes >= FOLDS:
        return ()
    if scenes > 1:
        return (f"Only {scenes} distinct scenes went into this fit, which is too few to trust it on others.",)
    return (
        "All of these images are near-duplicates of one scene, so the held-out ones are nothing new. "
        "These figures flatter the fit, and say nothing of any other scene.",
    )
