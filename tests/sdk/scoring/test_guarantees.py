import re
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import binomtest
from support import random_run

from edgecal import sdk
from edgecal.runtime import EdgecalError
from edgecal.runtime.calibration.tables import sigmoid
from edgecal.sdk.scoring.guarantees import lower_bound, safe_threshold
from edgecal.sdk.scoring.matching import Matcher
from edgecal.sdk.scoring.thresholds import Sweep


@pytest.fixture(scope="module")
def population():
    return random_run(0, images=3000)


@pytest.mark.parametrize("boxes", [1, 30])
def test_the_bound_is_clopper_and_pearsons_where_whole_scenes_fail(boxes):
    hits = boxes * (np.arange(200) < 170)
    exact = binomtest(170, 200, alternative="greater").proportion_ci(0.9).low
    assert exact - 0.002 < lower_bound(hits, np.full(200, boxes), 0.9) <= exact


def test_no_evidence_bounds_nothing():
    assert lower_bound(np.zeros(9), np.zeros(9), 0.9) == 0
    assert lower_bound(np.array([500, 0]), np.array([500, 0]), 0.9) == 0


@pytest.mark.parametrize(("figure", "goal"), [("precision", 0.55), ("recall", 0.5)])
@pytest.mark.parametrize("class_id", [None, 1])
def test_a_promise_holds_as_often_as_stated(population, figure, goal, class_id):
    whole = Sweep.of(Matcher(population), sigmoid(population.survivors.logit), 0.5, class_id)
    totals = whole.reported.sum(axis=0) if figure == "precision" else whole.objects.sum()
    truth = dict(zip(whole.thresholds, whole.hits.sum(axis=0) / np.maximum(totals, 1), strict=True))
    reached = []
    for rows in np.random.default_rng(0).integers(len(whole.hits), size=(300, 150)):
        part = replace(whole, **{name: x[rows] for name, x in vars(whole).items() if name != "thresholds"})
        reached.append(truth.get(safe_threshold(part, figure, goal, 0.9), np.nan))
    assert np.isfinite(reached).mean() > 0.8
    assert np.mean(np.array(reached) < goal) <= 0.11 and np.nanmedian(reached) < goal + 0.08


def test_promises_per_class_hold_on_new_images(population):
    run, goals = random_run(1, 400), {"class 0": 0.6, "Class_2": 0.3}
    calibrator = sdk.fit(run, method="platt", want_recall=goals, want_precision="class 1=0.6").calibrator
    assert calibrator.tables == sdk.fit(run, method="platt").calibrator.tables
    stored = calibrator.thresholds
    assert not stored["recall"].pooled and stored["recall"].values[1] == stored["f1"].values[1]
    points = {
        own.name: own.classes for own in sdk.evaluate(population, calibrator=calibrator).operating_points
    }
    assert 0.6 <= points["recall"]["class 0"].recall < 0.7 and 0.3 <= points["recall"]["class 2"].recall < 0.4
    assert 0.6 <= points["precision"]["class 1"].precision < 0.7


def test_a_pooled_promise_says_so():
    fitted = sdk.fit(random_run(1, 100), method="platt", want_recall=0.5)
    assert fitted.calibrator.thresholds["recall"].pooled
    assert "pooled over 3 classes" in " ".join(fitted.data["notes"])


def test_a_refusal_says_how_many_more_images_would_do():
    with pytest.raises(EdgecalError, match=r"cannot support a recall of 0\.7 for 'class 0'") as refusal:
        sdk.fit(random_run(1, 20), method="shared-platt", want_recall="class 0=0.7")
    more = int(re.search(r"about (\d+) more images", str(refusal.value))[1])
    assert sdk.fit(random_run(1, 2 * (20 + more)), method="shared-platt", want_recall="class 0=0.7")
    with pytest.raises(EdgecalError, match="more images are unlikely to help"):
        sdk.fit(random_run(1, 100), method="shared-platt", want_recall=0.999)


@pytest.mark.parametrize(
    ("goal", "message"),
    [
        (80, "between 0 and 1"),
        ("high", "between 0 and 1"),
        ("class 0=nan", "between 0 and 1"),
        ({}, "between 0 and 1"),
        ("0.5,class 0=0.6", "not both"),
        ("clas 0=0.5", "Did you mean 'class 0'"),
    ],
)
def test_a_wrong_goal_is_named(goal, message):
    with pytest.raises(EdgecalError, match=message):
        sdk.fit(random_run(0), want_recall=goal)
