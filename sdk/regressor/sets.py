"""The regressor's examples: sets of images, each with label-free features and the correction it needed."""

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from edgecal.runtime.adaptation.drift import WINDOW, Drift, Summary, measure_drift
from edgecal.runtime.adaptation.regressor import (
    FEATURES,
    TEMPERATURE_IOUS,
    Adaptation,
    summary_features,
    takes_temperature,
)
from edgecal.runtime.adaptation.statistics import run_statistics
from edgecal.runtime.calibration.calibrator import Calibrator
from edgecal.runtime.calibration.tables import Tables, sigmoid
from edgecal.runtime.common import defaults
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.identity import Identity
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
# The pull of the slope towards 1 and of the offset towards 0, for sets with few such detections.
_RESIDUAL_PENALTY = (10.0, 2.0)
# Subsets that are chosen by class keep this share of their half, and later subsets this share of a window.
_SUBSET_SHARE = 2 / 3
BOTH_HALVES = -1
# The slope and the offset that change nothing.
NO_RESIDUAL = (1.0, 0.0)


class Errors(NamedTuple):
    """In percent."""

    working_ece: float
    ece: float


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

    def errors(self, adaptation: Adaptation) -> Errors:
        logits = self.logits / (adaptation.temperature or self.temperature)
        scores = sigmoid(logits * adaptation.slope + adaptation.offset)
        working = scores > WORKING_SCORE
        return Errors(100 * ece(scores[working], self.outcomes[working]), 100 * ece(scores, self.outcomes))


def check_collected(runs: Sequence[Run], least: int) -> Identity:
    """The first run's detector, if there are enough runs and a model made each of them."""
    if len(runs) < least:
        raise EdgecalError(
            f"Expected at least {least} runs; got {len(runs)}. 'edgecal regressor domains' makes more."
        )
    for run in runs:
        if run.info.identity is None or run.logits is None or not len(run.logits):
            raise EdgecalError(
                f"The run on {run.info.source} holds no logits: it comes from a results file, or the model "
                "found nothing in it. Make one with 'edgecal collect'."
            )
    assert runs[0].info.identity is not None
    return runs[0].info.identity


def image_sets(runs: Sequence[Run], calibrator: Calibrator | None, subsets: int) -> list[ImageSet]:
    """Each whole run, and `subsets` more from each: half of them random, half chosen by class."""
    for run in runs:
        check_same_detector(runs[0], run)
    return [one for seed, run in enumerate(runs) for one in _sets_of(run, calibrator, subsets, seed)]


def _sets_of(run: Run, calibrator: Calibrator | None, subsets: int, seed: int) -> Iterator[ImageSet]:
    matcher, found, (histograms, traits) = Matcher(run), run.survivors, run_statistics(run)
    for_temperature, tables = takes_temperature(calibrator), calibrator.tables if calibrator else Tables()
    if not tables.context.keys() <= found.context.keys():
        raise EdgecalError(
            f"The run on {run.info.source} comes from an earlier export, which lacks context features that "
            "this calibrator uses. Collect it again with the calibrated model."
        )
    logits = found.logit
    if not for_temperature:
        logits = tables.logits(found.logit, found.class_id, found.size, found.context)
    correctness = Correctness.parse(calibrator.correct if calibrator else defaults.CORRECT)
    outcomes, counted = matcher.outcomes(logits, correctness)
    by_iou = [matcher.outcomes(logits, Correctness.parse(iou)) for iou in TEMPERATURE_IOUS if for_temperature]
    for half, images in _choices(matcher, subsets, np.random.default_rng(seed)):
        inside = np.isin(found.image, images)
        rows, summary = inside & counted, Summary.of(histograms[images], traits[images])
        if for_temperature:
            best = [_best_temperature(logits[inside & judged], y[inside & judged]) for y, judged in by_iou]
        else:
            best = _best_residual(logits[rows], outcomes[rows])
        features = summary_features(summary)
        yield ImageSet(
            domain=domain_name(run),
            source=run.info.source,
            family=run.info.family or CLEAN,
            half=half,
            summary=summary,
            features=np.array([features[name] for name in FEATURES]),
            drift=measure_drift(summary, calibrator.reference if calibrator else None),
            best=np.array(best),
            logits=logits[rows].astype(np.float32),
            outcomes=outcomes[rows].astype(np.float32),
            temperature=tables.temperature if for_temperature else 1.0,
        )


def _choices(matcher: Matcher, subsets: int, random: np.random.Generator) -> Iterator[tuple[int, np.ndarray]]:
    """Each set's half and images. The halves take turns, and every other pair of subsets goes by class."""
    yield BOTH_HALVES, np.arange(matcher.images)
    # By name, so that an image lies in the same half under every corruption.
    names = matcher.run.image_names.tolist()
    halves = np.array([zlib.crc32(name.encode(errors="replace")) % 2 for name in names])
    for number in range(subsets):
        pair, half = divmod(number, 2)
        pool = np.flatnonzero(halves == half)
        if pair % 2:
            # The images that are richest in a random half of the classes.
            favoured = (random.random(matcher.classes) < 0.5)[matcher.object_class]
            richness = np.bincount(matcher.object_image, favoured - 0.5, matcher.images)
            pool = pool[np.argsort(-richness[pool], kind="stable")][: int(len(pool) * _SUBSET_SHARE)]
        if len(pool) >= _LEAST_IMAGES:
            yield half, random.permutation(pool)[: int(WINDOW * _SUBSET_SHARE) if pair else WINDOW]


def _best_temperature(logits: np.ndarray, outcomes: np.ndarray) -> float:
    return float(GRID[ece_by_temperature(logits, outcomes).argmin()])


def _best_residual(logits: np.ndarray, outcomes: np.ndarray) -> list[float]:
    rows = logits > _LOWEST_RESIDUAL_LOGIT
    count = np.count_nonzero(rows)
    if not count:
        return list(NO_RESIDUAL)
    problem = Problem(
        shared=np.column_stack([logits[rows], np.ones(count)]),
        own=np.zeros((count, 1)),
        class_id=np.zeros(count, int),
        offset=logits[rows],
        outcome=outcomes[rows],
        weight=np.ones(count),
        classes=1,
    )
    penalty = Weights(np.diag(_RESIDUAL_PENALTY), np.ones(1))
    return (problem.solve(penalty).minimum(penalty).shared + NO_RESIDUAL).tolist()
