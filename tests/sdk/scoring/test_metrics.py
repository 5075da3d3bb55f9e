from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import brier_score_loss, log_loss
from support import iou, pycocotools_figures, random_run, write_coco

from edgecal import sdk
from edgecal.runtime.calibration.tables import sigmoid
from edgecal.runtime.formats.run import ANY_CLASS
from edgecal.sdk.runs.joining import join_runs, select_images
from edgecal.sdk.scoring.matching import Correctness, Matcher
from edgecal.sdk.scoring.metrics import FLOORS, TITLES, bootstrap_weights, measure

HALF = Correctness.parse(0.5)


def figures(run, correctness=HALF):
    found = measure(
        Matcher(run), sigmoid(run.survivors.logit), correctness, np.ones((1, len(run.image_names)))
    )
    return {name: float(values[0]) for name, values in found.items()}


@given(st.integers(0, 10**6), st.integers(1, 4))
def test_against_pycocotools(tmp_path_factory, seed, classes):
    labels, results = write_coco(random_run(seed, 8, classes), tmp_path_factory.mktemp("coco"))
    ours = sdk.evaluate(detections=results, labels=labels).data["figures"]["raw"]
    for name, value in pycocotools_figures(labels, results).items():
        assert ours[name]["value"] == pytest.approx(value, abs=1e-4)


def test_against_scikit_learn():
    run = random_run(0)
    scores = sigmoid(run.survivors.logit)
    outcome, counted = Matcher(run).outcomes(scores, HALF)
    assert figures(run)["brier"] == pytest.approx(brier_score_loss(outcome[counted], scores[counted]))
    assert figures(run)["log_loss"] == pytest.approx(log_loss(outcome[counted], scores[counted]))


def test_a_bootstrap_draw_equals_the_resampled_data():
    run = random_run(1, images=12)
    weights = bootstrap_weights(np.arange(12), 1)[:2]
    drawn = join_runs([select_images(run, weights[1] > times) for times in range(int(weights[1].max()))])
    weighted = measure(Matcher(run), sigmoid(run.survivors.logit), HALF, weights)
    expected = figures(drawn)
    # The floors and the thresholds of LaECE0 and LaACE0 are those of the data, in every draw.
    for name in TITLES.keys() - {*FLOORS, "laece0", "laace0"}:
        assert weighted[name][1] == pytest.approx(expected[name], abs=1e-6), name


def plain_matches(run, class_id, threshold):
    found, labels, rows = run.survivors, run.labels, []
    free = set(np.flatnonzero(labels.class_id == class_id))
    for row in sorted(np.flatnonzero(found.class_id == class_id), key=lambda row: -found.logit[row]):
        options = [
            (iou(found.xyxy[row], labels.xyxy[i]), i) for i in free if labels.image[i] == found.image[row]
        ]
        overlap, index = max((x for x in options if x[0] >= threshold and x[0] > 0), default=(0, None))
        free.discard(index)
        rows.append((sigmoid(found.logit[row]), overlap))
    return np.array(rows).T


def plain_lrp(matches, objects, least_iou):
    """The LRP of keeping the best 1, 2, 3... detections."""
    errors = []
    for kept in (matches[:count] for count in range(1, len(matches) + 1)):
        true, false = (kept > 0).sum(), (kept == 0).sum()
        misfit = (1 - kept[kept > 0]).sum() / (1 - least_iou)
        errors.append((misfit + false + objects - true) / (false + objects))
    return np.array(errors)


def test_localisation_figures_follow_their_protocol():
    run = random_run(2)
    run = replace(run, labels=replace(run.labels, crowd=run.labels.crowd & False))
    halves = [select_images(run, np.arange(30) % 2 == half) for half in range(2)]
    expected = []
    for class_id in range(3):
        passed = []
        for validation, test in (halves, halves[::-1]):
            scores, overlaps = plain_matches(validation, class_id, 0)
            threshold = scores[
                plain_lrp(overlaps, (validation.labels.class_id == class_id).sum(), 0).argmin()
            ]
            rows = plain_matches(test, class_id, 0)
            passed.append(rows[:, rows[0] >= threshold])
        scores, overlaps = np.hstack(passed)
        bins = np.ceil(scores * 25)
        laece = sum((bins == b).mean() * abs((scores - overlaps)[bins == b].mean()) for b in set(bins))
        lrp = plain_lrp(plain_matches(run, class_id, 0.5)[1], (run.labels.class_id == class_id).sum(), 0.5)
        expected.append([laece, np.abs(scores - overlaps).mean(), lrp.min()])
    found = figures(run)
    assert [found[name] for name in ("laece0", "laace0", "lrp")] == pytest.approx(np.mean(expected, axis=0))


def test_d_ece_is_always_at_an_iou_of_one_half():
    run = random_run(2)
    strict = figures(run, Correctness.parse(0.75))
    assert strict["d_ece"] == pytest.approx(figures(run)["working_ece"]) != strict["working_ece"]


def test_the_target_decides_what_is_correct():
    run = random_run(3)
    matcher, scores = Matcher(run), run.survivors.logit
    each = [matcher.outcomes(scores, Correctness.parse(round(x, 2)))[0] for x in np.arange(0.5, 0.96, 0.05)]
    assert matcher.outcomes(scores, Correctness.parse("0.5:0.95"))[0] == pytest.approx(np.mean(each, axis=0))
    assert len(np.unique(matcher.outcomes(scores, Correctness.parse("iou"))[0])) > 50
    assert figures(run, Correctness.parse(0.75))["brier"] != figures(run)["brier"]


def test_what_does_not_count():
    run = random_run(4)
    found, labels = run.survivors, run.labels
    hit, usual = Matcher(run).outcomes(found.logit, HALF)

    def counted(**changes):
        return Matcher(replace(run, labels=replace(labels, **changes))).outcomes(found.logit, HALF)[1]

    here = (found.image == 0) & (found.class_id == 1)
    assert np.array_equal(counted(labelled=np.array([True, False, True])), usual & (found.class_id != 1))
    assert np.array_equal(counted(checked=np.array([[0, 1]])), usual & here)
    assert np.array_equal(counted(partial=np.array([[0, 1]])), usual & ~(here & (hit == 0)))
    region = {"image": 0, "class_id": ANY_CLASS, "xyxy": [-999, -999, 999, 999], "crowd": True}
    with_region = {name: np.concatenate([getattr(labels, name), [value]]) for name, value in region.items()}
    assert np.array_equal(counted(**with_region), usual & ~((found.image == 0) & (hit == 0)))
