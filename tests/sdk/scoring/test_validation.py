from dataclasses import replace

import numpy as np
import pytest
from support import random_run

from edgecal import sdk
from edgecal.runtime.calibration.tables import sigmoid
from edgecal.sdk.commands.fitting import FitOptions, fit_run
from edgecal.sdk.methods import RAW
from edgecal.sdk.methods.samples import Samples
from edgecal.sdk.runs.joining import select_images
from edgecal.sdk.scoring import validation
from edgecal.sdk.scoring.comparison import Comparison
from edgecal.sdk.scoring.matching import Correctness, Matcher
from edgecal.sdk.scoring.metrics import ece
from edgecal.sdk.scoring.validation import CrossValidation

HALF = Correctness.parse(0.5)


@pytest.mark.parametrize("very_large", [False, True])
def test_no_label_reaches_the_scores_of_its_own_fold(monkeypatch, very_large):
    """With one fold's labels spoilt, its held-out scores must stay as they were, and all others move."""
    monkeypatch.setattr(CrossValidation, "is_worse", lambda *_: False)
    if very_large:
        monkeypatch.setattr(validation, "_ONE_FOLD_FROM", 0)
    run = random_run(0, 150)
    # Without crowds every detection counts, so that spoiling labels moves no image to another fold.
    run = replace(run, labels=replace(run.labels, crowd=np.zeros_like(run.labels.crowd)))
    every_fold = validation._folds(Matcher(run), Samples.of(Matcher(run), HALF))
    scored_fold = CrossValidation(Matcher(run), HALF).fold

    def held_out(spoilt_fold):
        labels = run.labels
        spoilt = (every_fold[labels.image] == spoilt_fold) & (np.arange(len(labels.image)) % 3 == 0)
        own = replace(run, labels=replace(labels, xyxy=labels.xyxy + 1000 * spoilt[:, None]))
        report = fit_run(own, FitOptions(method="shared-platt")).report
        return report.comparison.scores["calibrated"], scored_fold[
            report.comparison.matcher.run.survivors.image
        ]

    clean, fold = held_out(None)
    for spoilt_fold in range(validation.FOLDS):
        assert np.array_equal(held_out(spoilt_fold)[0] == clean, fold == spoilt_fold)


def test_a_rising_curve_per_class_changes_no_cross_validated_ap():
    run = random_run(0, 60, classes=8)
    report = sdk.fit(run, method="platt").report
    assert report.figures[RAW]["ap50"].value == sdk.evaluate(run).figures[RAW]["ap50"].value
    for metric in ("ap50", "map", "lrp"):
        assert report.changes["calibrated"][metric].value == pytest.approx(0, abs=1e-9)


def test_a_better_order_within_folds_still_shows():
    folds = CrossValidation(Matcher(random_run(0, 100)), HALF)
    right = folds.matcher.outcomes(folds.raw, HALF)[0]
    assert folds.comparison({"oracle": (folds.raw + right) / 2}).figure("oracle", "ap50", RAW).value > 2


@pytest.mark.parametrize("shift", [0, 1])
def test_the_interval_of_working_ece_covers_the_truth(shift):
    population = random_run(0, 4000)
    matcher, raw = Matcher(population), sigmoid(population.survivors.logit)
    right, counted = matcher.outcomes(raw, HALF)
    # Each twentieth of the raw scores gets its own share correct, which is exactly calibrated.
    level = np.digitize(raw, np.quantile(raw, np.arange(1, 20) / 20))
    share = np.bincount(level[counted], right[counted]) / np.bincount(level[counted])
    scores = share[level] ** (1 + shift) + raw * 1e-6
    right, counted = matcher.outcomes(scores, HALF)
    working = counted & (scores > 0.3)
    truth, covered = 100 * ece(scores[working], right[working]), []
    for part in range(40):
        chosen = np.arange(4000) % 40 == part
        own = {RAW: scores[chosen[population.survivors.image]]}
        found = Comparison(Matcher(select_images(population, chosen)), HALF, own, "").figure(
            RAW, "working_ece"
        )
        covered.append(abs(found.value - truth) <= found.margin < 12)
    assert np.mean(covered) >= 0.9
