from dataclasses import replace
from itertools import product

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.isotonic import IsotonicRegression
from sklearn.linear_model import LogisticRegression

from edgecal.runtime import EdgecalError
from edgecal.runtime.calibration.tables import Tables, sigmoid
from edgecal.sdk.methods import METHODS, box_size, fitter
from edgecal.sdk.methods.logistic import Problem, Weights
from edgecal.sdk.methods.samples import Samples


def samples(
    seed=0,
    count=6000,
    classes=3,
    truth=lambda logit, size, overlap: 0.6 * logit + np.log(size) + 1 - 2 * overlap,
):
    random = np.random.default_rng(seed)
    logit, size = random.normal(-1, 2.5, count), np.exp(random.uniform(-4, 0, count)).astype(np.float32)
    context = {"overlap": random.random(count), "rival_gap": random.random(count)}
    chance = sigmoid(truth(logit, size, context["overlap"]))
    image, class_id = np.arange(count) // 20, random.integers(classes, size=count)
    return Samples(
        logit, class_id, size, image, (random.random(count) < chance) * 1.0, context, classes + 1
    ), chance


def scores(tables, rows):
    return sigmoid(tables.logits(rows.logit, rows.class_id, rows.size, rows.context))


def test_the_default_finds_the_truth_and_drops_a_useless_feature():
    tables, (unseen, chance) = fitter("splines")(samples(count=20_000)[0]).tables, samples(1)
    assert list(tables.context) == ["overlap"]
    assert np.abs(scores(tables, unseen) - chance).mean() < 0.012


def test_context_is_weighed_rightly_where_no_temperature_gives_the_slope():
    def truth(logit, _, overlap):
        return 2 * logit + 7 - 4 * overlap

    tables = fitter("splines")(samples(count=20_000, truth=truth)[0]).tables
    unseen, chance = samples(1, truth=truth)
    assert np.abs(scores(tables, unseen) - chance).mean() < 0.01


def test_repeating_every_frame_of_a_scene_adds_no_evidence():
    once = samples(count=400)[0]
    copies = once[np.tile(np.arange(len(once)), 20)]
    repeated = replace(copies, image=np.arange(len(copies)) // 20, scene=copies.image)
    unseen, fit = samples(1)[0], fitter("splines")
    assert scores(fit(repeated).tables, unseen) == pytest.approx(scores(fit(once).tables, unseen), abs=0.02)


def test_the_other_tables_leave_out_what_their_use_lacks():
    rows = samples(truth=lambda logit, _, overlap: logit - 2 * overlap)[0]
    names = ("overlap", "frame_mass", "suppressed_mass")
    fitted = fitter("splines")(replace(rows, context=dict.fromkeys(names, rows.context["overlap"])))
    assert set(fitted.results_tables.context) == {"overlap", "frame_mass"}
    assert set(fitted.portable_tables.context) == {"overlap", "suppressed_mass"}
    assert fitter("platt")(rows).portable_tables is fitter("size-splines")(rows).results_tables is None


def test_context_is_capped_only_where_the_model_can_apply_a_cap():
    rows = samples()[0]
    assert fitter("splines")(rows).tables.context_limit is msgspec.UNSET
    rows = replace(rows, context={"overlap_mass": rows.context["overlap"]})
    tables = fitter("splines")(rows).tables
    offsets = tables.context["overlap_mass"](rows.context["overlap_mass"])
    assert (
        offsets <= tables.context_limit + 1e-4
    ).mean() >= 0.994 and tables.context_limit <= offsets.max() + 1e-4


def test_the_curvatures_of_two_halves_add_up_to_the_wholes():
    rows = samples(count=500)[0]
    terms = np.column_stack([rows.logit, np.ones(len(rows))])
    problem = Problem(terms, terms, rows.class_id, rows.logit, rows.outcome, terms[:, 1], 3)
    at, penalty = Weights(np.array([-0.3, 0.1]), np.full((3, 2), 0.05)), Weights(np.eye(2), np.ones(2))
    half = rows.image % 2 == 0
    rest = problem.curvature(at).plus(problem[half].curvature(at), -1).minimum(penalty)
    direct = problem[~half].curvature(at).minimum(penalty)
    assert rest.shared == pytest.approx(direct.shared) and rest.own == pytest.approx(direct.own)


@settings(max_examples=12)
@given(st.integers(0, 10**6), st.sampled_from([60, 400]), st.sampled_from([1, 30]))
def test_the_default_rises_with_the_score_and_is_continuous_in_size(seed, count, classes):
    rows = samples(seed, count, classes, lambda logit, size, _: 3 * np.sin(logit) * size)[0]
    tables, steps = fitter("size-splines")(rows).tables, np.linspace(-14, 14, 500)
    for class_id in (0, classes):
        own = np.full(500, class_id)
        for size in (0, 0.003, 0.05, 0.4, 1):
            assert (np.diff(tables.logits(steps, own, np.full(500, size), {})) > 0).all()
        assert (
            np.abs(np.diff(sigmoid(tables.logits(steps * 0, own, np.geomspace(1e-4, 1, 500), {})))).max()
            < 0.03
        )


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("oddity", ["sparse", "one score", "one size", "all correct", "extreme"])
def test_odd_data_gives_sane_curves(method, oddity):
    rows = samples(count=200, classes=40 if oddity == "sparse" else 2)[0]
    changes = {
        "one score": {"logit": rows.logit * 0},
        "one size": {"size": rows.size * 0},
        "all correct": {"outcome": rows.outcome * 0 + 1},
        "extreme": {"logit": np.sign(rows.logit) * 16.0},
    }
    tables = fitter(method)(replace(rows, **changes.get(oddity, {}))).tables
    assert (
        np.isfinite(found := scores(tables, samples(1, classes=rows.classes)[0])).all() and found.max() > 0.05
    )


def test_the_solver_and_platt_match_scikit_learn():
    rows = samples()[0]
    shared, own = np.column_stack([rows.logit, np.log(rows.size)]), np.ones((len(rows), 1))
    penalty = Weights(2 * np.eye(2), np.array([2.0]))
    ours = (
        Problem(shared, own, rows.class_id, 0 * rows.logit, rows.outcome, own[:, 0], 3)
        .solve(penalty)
        .minimum(penalty)
    )
    dense = np.column_stack([shared, np.eye(3)[rows.class_id]])
    theirs = LogisticRegression(C=0.5, fit_intercept=False, tol=1e-9).fit(dense, rows.outcome)
    assert np.r_[ours.shared, ours.own[:, 0]] == pytest.approx(theirs.coef_[0], abs=1e-3)
    one = rows[rows.class_id == 1]
    theirs = (
        LogisticRegression(C=1e9).fit(one.logit[:, None], one.outcome).predict_proba(one.logit[:, None])[:, 1]
    )
    assert scores(fitter("platt")(rows).tables, one) == pytest.approx(theirs, abs=2e-3)


def test_isotonic_stays_near_scikit_learns():
    rows = samples(classes=1)[0]
    theirs = IsotonicRegression().fit_transform(rows.score, rows.outcome)
    assert np.abs(scores(fitter("isotonic")(rows).tables, rows) - theirs).mean() < 0.01


@pytest.mark.parametrize("method", ["temperature", "temperature-nll"])
def test_a_known_temperature_is_recovered(method):
    rows = samples(count=60_000, truth=lambda logit, *_: logit / 1.45)[0]
    assert fitter(method)(rows).tables.temperature == pytest.approx(1.45, abs=0.051)


@pytest.mark.parametrize("method", ["temperature", "temperature-nll"])
def test_a_temperature_at_the_end_of_its_range_is_reported(method):
    assert not fitter(method)(samples(truth=lambda logit, *_: logit)[0]).notes
    (note,) = fitter(method)(samples(truth=lambda logit, *_: logit / 50)[0]).notes
    assert "the end of the range" in note


def test_a_temperature_search_that_fails_is_an_error():
    rows = samples()[0]
    rows.logit[rows.outcome.argmax()] = np.nan
    with np.errstate(invalid="ignore"), pytest.raises(EdgecalError, match="did not converge"):
        fitter("temperature-nll")(rows)


@pytest.mark.parametrize(
    "text", ['{"temprature": 2}', '{"context": {"overlap": {"x": [0], "y": [1], "z": [2]}}}']
)
def test_a_misspelt_key_in_the_tables_is_refused(text):
    with pytest.raises(msgspec.ValidationError, match="unknown field"):
        msgspec.json.decode(text, type=Tables)


def test_the_papers_floor_needs_a_run_that_reaches_down_to_it():
    rows, fit = samples()[0], fitter("temperature", floor_after_scaling=True)
    with pytest.raises(EdgecalError, match="--floor 1e-06"):
        fit(replace(rows, floor=0.001))
    errors = fit(replace(rows, floor=1e-6)).details["ece_by_temperature"]
    assert len(errors) == 33 and errors != fitter("temperature")(rows).details["ece_by_temperature"]


def plain_curve(score, outcome, bins):
    member = np.digitize(score, np.quantile(score, np.arange(1, bins) / bins))
    supports = [(score[member == b].mean(), outcome[member == b].mean()) for b in np.unique(member)]
    return lambda x: np.interp(x, *np.array([(0, 0), *supports, (1, 1)]).T)


@settings(max_examples=4)
@given(st.integers(0, 10**6), st.sampled_from([90, 2500]))
def test_box_size_equals_a_plain_reading_of_the_paper(seed, count):
    rows = samples(seed, count, classes=1)[0]
    rows = rows[np.argsort(rows.logit)]
    score, outcome, fitted = rows.score, rows.outcome, {}
    shift, variance = np.zeros((2, 5, 7))
    for b, size_bins in enumerate(box_size.SIZE_BINS):
        group = np.digitize(
            rows.size, np.quantile(rows.size.astype(float), np.arange(1, size_bins) / size_bins)
        )
        for c, bins in enumerate(box_size.SCORE_BINS):
            fitted[size_bins, bins] = calibrated = np.zeros(count)
            for own in (group == g for g in range(size_bins)):
                x, y = score[own], outcome[own]
                calibrated[own] = plain_curve(x, y, bins)(x)
                folds = [
                    plain_curve(x[kept], y[kept], bins)(x)
                    for kept in box_size.fold_members(len(x), min(20, len(x)))
                ]
                variance[b, c] += np.var(folds, axis=0).sum() / count
            shift[b, c] = np.abs(calibrated - plain_curve(score, outcome, bins)(score)).mean()
    b, c = np.unravel_index(((shift.max(axis=0) - shift) ** 2 + variance).argmin(), shift.shape)
    best, ours = (box_size.SIZE_BINS[b], box_size.SCORE_BINS[c]), fitter("box-size")(rows)
    assert ours.details["bins"]["0"] == best
    assert scores(ours.tables, rows) == pytest.approx(fitted[best], abs=1e-6)


def test_the_brier_criterion_scores_each_detection_by_the_other_folds():
    rows = samples(count=300, classes=1)[0]
    rows = rows[np.argsort(rows.logit)]
    losses = {}
    for size_bins, bins in product(box_size.SIZE_BINS, box_size.SCORE_BINS):
        edges = np.quantile(rows.size.astype(float), np.arange(1, size_bins) / size_bins)
        group, losses[size_bins, bins] = np.digitize(rows.size, edges), 0
        for x, y in ((rows.score[group == g], rows.outcome[group == g]) for g in range(size_bins)):
            for kept in box_size.fold_members(len(x), 20):
                held_out = plain_curve(x[kept], y[kept], bins)(x[~kept])
                losses[size_bins, bins] += ((held_out - y[~kept]) ** 2).sum()
    assert fitter("box-size", criterion="brier")(rows).details["bins"]["0"] == min(losses, key=losses.get)


@pytest.mark.parametrize("criterion", ["ap", "brier", "log-loss"])
def test_the_other_criteria_improve_on_raw(criterion):
    tables, (unseen, chance) = fitter("box-size", criterion=criterion)(samples()[0]).tables, samples(1)
    assert np.abs(scores(tables, unseen) - chance).mean() < np.abs(unseen.score - chance).mean() / 2
