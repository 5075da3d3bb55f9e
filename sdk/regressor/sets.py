"""The regressor's examples: sets of images, each with label-free features and the correction it needed."""

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from edgecal.runtime.adaptation.drift import WINDOW, Drift, Summary, measure_drift
from edgecal.runtime.adaptation.regressor import FEATURES, Adaptation, is_temperature_only, summary_features
from edgecal.runtime.adaptation.statistics import run_statistics
from edgecal.runtime.calibration.calibrator import Calibrator
from edgecal.runtime.calibration.tables import Tables, sigmoid
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.run import Run
from edgecal.sdk.methods.logistic import Problem, Weights
from edgecal.sdk.methods.temperature import GRID, ece_by_temperature
from edgecal.sdk.regressor.domains import CLEAN, domain_name
from edgecal.sdk.runs.joining import check_same_detector
from edgecal.sdk.scoring.matching import Correctness, Matcher
from edgecal.sdk.scoring.metrics import WORKING_SCORE, ece

_LEAST_IMAGES = 30
# A residual serves the detections that users act on, so it is fitted to those near and above that score.
_LOWEST_RESIDUAL_LOGIT = -2.2
BOTH_HALVES = -1


@dataclass(frozen=True)
class ImageSet:
    domain: str
    source: str
    family: str
    half: int
    """Which half of the source's images it was drawn from, or BOTH_HALVES for a whole run."""
    summary: Summary
    features: np.ndarray
    drift: Drift
    best: np.ndarray
    """The temperatures for IoU 0.5 and 0.75, or the residual slope and offset."""
    logits: np.ndarray
    """Raw for a temperature, calibrated for a residual."""
    outcomes: np.ndarray
    temperature: float
    """What divides `logits` when nothing adapts."""

    def errors(self, adaptation: Adaptation) -> tuple[float, float]:
        """Working ECE and ECE in percent, under `adaptation`."""
        logits = self.logits / (adaptation.temperature or self.temperature)
        scores = sigmoid(logits * adaptation.slope + adaptation.offset)
        working = scores > WORKING_SCORE
        return 100 * ece(scores[working], self.outcomes[working]), 100 * ece(scores, self.outcomes)


def check_collected(runs: Sequence[Run], least: int) -> None:
    if len(runs) < least:
        raise EdgecalError(
            f"Expected at least {least} runs; got {len(runs)}. 'edgecal regressor domains' makes more."
        )
    for run in runs:
        if run.logits is None or not len(run.logits):
            raise EdgecalError(
                f"The run on {run.info.source} holds no logits. Make it with 'edgecal collect'."
            )


def image_sets(runs: Sequence[Run], calibrator: Calibrator | None, subsets: int) -> list[ImageSet]:
    """Each whole run, and `subsets` more from each: half of them random, half chosen by class."""
    for run in runs:
        check_same_detector(runs[0], run)
    return [one for seed, run in enumerate(runs) for one in _sets_of(run, calibrator, subsets, seed)]


def _sets_of(run: Run, calibrator: Calibrator | None, subsets: int, seed: int) -> Iterator[ImageSet]:
    matcher, found, (histograms, traits) = Matcher(run), run.survivors, run_statistics(run)
    absolute, tables = is_temperature_only(calibrator), calibrator.tables if calibrator else Tables()
    logits = (
        found.logit if absolute else tables.logits(found.logit, found.class_id, found.size, found.context)
    )
    outcomes, counted = matcher.outcomes(
        logits, Correctness.parse(calibrator.correct if calibrator else "0.5")
    )
    by_iou = [matcher.outcomes(logits, Correctness.parse(iou)) for iou in (0.5, 0.75) if absolute]
    for half, images in _choices(matcher, subsets, np.random.default_rng(seed)):
        inside = np.isin(found.image, images)
        rows, summary = inside & counted, Summary.of(histograms[images], traits[images])
        if absolute:
            best = [
                GRID[ece_by_temperature(logits[inside & ok], y[inside & ok]).argmin()] for y, ok in by_iou
            ]
        else:
            best = _best_residual(logits[rows], outcomes[rows])
        features = summary_features(summary)
        yield ImageSet(
            domain_name(run),
            run.info.source,
            run.info.notes.get("family", CLEAN),
            half,
            summary,
            np.array([features[name] for name in FEATURES]),
            measure_drift(summary, calibrator.reference if calibrator else None),
            np.array(best),
            logits[rows].astype(np.float32),
            outcomes[rows].astype(np.float32),
            tables.temperature if absolute else 1.0,
        )


def _choices(matcher: Matcher, subsets: int, random: np.random.Generator) -> Iterator[tuple[int, np.ndarray]]:
    yield BOTH_HALVES, np.arange(matcher.images)
    # By name, so that an image lies in the same half under every corruption.
    halves = np.array(
        [zlib.crc32(name.encode(errors="replace")) % 2 for name in matcher.run.image_names.tolist()]
    )
    for number in range(subsets):
        pool = np.flatnonzero(halves == number % 2)
        if number % 4 >= 2:
            # The images that are richest in a random half of the classes.
            favoured = (random.random(matcher.classes) < 0.5)[matcher.object_class]
            richness = np.bincount(matcher.object_image, favoured - 0.5, matcher.images)
            pool = pool[np.argsort(-richness[pool], kind="stable")][: len(pool) * 2 // 3]
        if len(pool) >= _LEAST_IMAGES:
            yield number % 2, random.permutation(pool)[: WINDOW if number < 2 else WINDOW * 2 // 3]


def _best_residual(logits: np.ndarray, outcomes: np.ndarray) -> list[float]:
    rows = logits > _LOWEST_RESIDUAL_LOGIT
    if not rows.any():
        return [1.0, 0.0]
    terms, nothing = np.column_stack([logits[rows], np.ones(rows.sum())]), np.zeros((rows.sum(), 1))
    problem = Problem(
        terms, nothing, nothing[:, 0].astype(int), logits[rows], outcomes[rows], 1 + nothing[:, 0], 1
    )
    penalty = Weights(np.diag([10.0, 2.0]), np.ones(1))
    slope, offset = problem.solve(penalty).minimum(penalty).shared
    return [1 + slope, offset]
