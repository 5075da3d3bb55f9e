from itertools import product
from pathlib import Path

import msgspec
import numpy as np
import onnx
import onnxruntime
import pytest
from scipy import stats
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict
from sklearn.svm import SVR
from support import frame

from edgecal import sdk
from edgecal.runtime import Calibrator, Detector, EdgecalError, Run, inspect
from edgecal.runtime.adaptation.drift import Summary, measure_drift
from edgecal.runtime.adaptation.regressor import Regressor, RegressorInfo, summary_features
from edgecal.runtime.adaptation.statistics import run_statistics
from edgecal.runtime.calibration.tables import Tables
from edgecal.sdk.regressor import models, validation
from edgecal.sdk.regressor.conversion import to_onnx
from edgecal.sdk.regressor.distributions import distance_and_delta
from edgecal.sdk.regressor.learning import Recipe
from edgecal.sdk.regressor.options import MODELS
from edgecal.sdk.regressor.sets import image_sets
from edgecal.sdk.regressor.support_vectors import Grid, search_svr

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(12, 3)) * [1, 10, 0.1] - 5
Y = 1 + 0.3 * np.sin(X[:, 0])


@pytest.fixture(scope="module")
def domains(tmp_path_factory, calibrated, scenes):
    return sdk.derive_domains(calibrated, scenes, tmp_path_factory.mktemp("domains"), threads=1).data["runs"]


@pytest.mark.parametrize("model", MODELS)
def test_onnx_matches_scikit_learn_with_standard_operators(run, model):
    pipeline = models.fit_model(model, X, Y, np.arange(12) % 3 if model == "svr" else None)
    settings = {"features": ("a", "b", "c"), "lowest": (), "highest": (), "validated": True, "validation": ""}
    file = to_onnx(
        [pipeline] * 2,
        np.array([0, 1]),
        RegressorInfo(predicts="temperature", model=model, identity=run.info.identity, **settings),
    )
    assert {node.domain for node in onnx.load_from_string(file).graph.node} == {""}
    found = onnxruntime.InferenceSession(file).run(None, {"features": X + 0.1})[0]
    assert np.abs(found - [0, 1] - pipeline.predict(X + 0.1)[:, None]).max() < 1e-5


@pytest.mark.parametrize("groups", [None, np.arange(12) % 4])
def test_the_closed_form_equals_refitting(groups):
    ridge = KernelRidge(kernel="rbf", gamma=models.GAMMAS[6], alpha=models.STRENGTHS[5])
    refitted = cross_val_predict(
        ridge, X, Y, groups=np.arange(12) if groups is None else groups, cv=LeaveOneGroupOut()
    )
    assert models.ridge_errors(X, Y, groups)[6, 5] == pytest.approx(np.abs(refitted - Y).mean())


def test_the_search_that_gives_up_early_picks_what_a_plain_one_does():
    grid, groups = Grid(models.GAMMAS[5::2], models.STRENGTHS[7:15], models.EPSILONS), np.arange(12) % 3

    def error(settings):
        regressor = SVR(**dict(zip(("gamma", "C", "epsilon"), settings, strict=True)))
        return np.abs(cross_val_predict(regressor, X, Y, groups=groups, cv=LeaveOneGroupOut()) - Y).sum()

    least = min(map(error, product(grid.gammas, grid.strengths, grid.epsilons)))
    found = search_svr(X, Y, groups, grid, whole_grid=True)
    assert error((found.gamma, found.C, found.epsilon)) == pytest.approx(least, abs=1e-6)


def test_forward_selection_finds_the_one_useful_feature():
    assert models.forward_selection(X, [Y - 1], None) == [0]


def test_distances_match_their_definitions():
    first, second = np.sort(RANDOM.normal(size=300).round(1)), np.sort(RANDOM.normal(0.4, 2, 200).round(1))
    expected = stats.wasserstein_distance(first, second), np.sign(first[:, None] - second).mean()
    assert distance_and_delta(first, second) == pytest.approx(expected)


def test_features_from_the_histogram_match_the_logits(run):
    features, logits = summary_features(Summary.of(*run_statistics(run))), run.logits
    expected = [
        logits.mean(),
        logits.std(),
        stats.skew(logits),
        stats.kurtosis(logits),
        stats.iqr(logits),
        np.quantile(logits, 0.125),
    ]
    assert [
        features[name] for name in ("mean", "std", "skewness", "kurtosis", "iqr", "q0.125")
    ] == pytest.approx(expected, abs=0.02)


def test_domains_keep_their_labels_true(domains):
    ap50 = {
        path.rsplit("/")[-1]: sdk.evaluate(path).data["figures"]["raw"]["ap50"]["value"]
        for path in domains
        if path.endswith(("distance-0.5.npz", "clean.npz"))
    }
    assert ap50["clean.npz"] > ap50["distance-0.5.npz"] > 30


def test_validation_shares_neither_family_nor_images(domains, calibrator, monkeypatch):
    runs = [Run.load(path) for path in domains]
    bound = Calibrator.load(calibrator)
    recipe = Recipe.of(bound.identity, bound, "rich", "krr")
    learnt, try_on, known = validation.Learnt, validation.try_on, []
    monkeypatch.setattr(
        validation, "Learnt", lambda sets, *a, **k: known.append(sets) or learnt(sets, *a, **k)
    )

    def checked(model, info, unseen, correct):
        assert not {x.family for x in unseen} & {x.family for x in known[-1]}
        assert {x.half for x in unseen} ^ {x.half for x in known[-1]} == {0, 1}
        return try_on(model, info, unseen, correct)

    monkeypatch.setattr(validation, "try_on", checked)
    found = validation.validate(image_sets(runs, bound, 2), recipe)
    assert "one source" in found.held_out and found.domains == len(runs)


def test_a_residual_changes_nothing_on_its_reference_and_travels_in_the_model(
    domains, calibrated, calibrator, scenes, tmp_path
):
    report = sdk.fit_regressor(domains, tmp_path / "r.onnx", calibrator=calibrator)
    assert report.data["predicts"] == inspect(tmp_path / "r.onnx").data["predicts"] == "residual"
    reference = Summary.of_reference(Calibrator.load(calibrator).reference)
    assert Regressor.load(tmp_path / "r.onnx").predict(reference) == pytest.approx([1, 0], abs=1e-6)
    found = sdk.predict_correction(tmp_path / "r.onnx", scenes.parent / "images", model=calibrated).data
    assert not found["adaptation"]["active"] and found["prediction"]["offset"] == pytest.approx(0, abs=1e-4)
    sdk.export(calibrated, tmp_path / "model.onnx", regressor=tmp_path / "r.onnx")
    assert len(Detector(tmp_path / "model.onnx", adapt=True)(frame())) > 0


def test_the_papers_regressor_and_comparison(domains, tmp_path):
    report = sdk.fit_regressor(domains, tmp_path / "r.onnx", features="best3", subsets=2, bootstrap=20).data
    assert set(report["mae"]) == {"left alone", "constant", "regressor", "oracle"}
    median, low, high = report["bootstrap"]["0.75"]["mae"]
    assert 0 <= low <= median <= high
    same, other = sdk.compare_logits([domains[0], domains[0], domains[3]], html=tmp_path / "plots.html").data[
        "pairs"
    ][:2]
    assert same["emd"] == 0 < other["emd"] and other["p"] < 0.05 < same["p"]
    with pytest.raises(EdgecalError, match="Validation needs"):
        sdk.fit_regressor(domains[:2], tmp_path / "r.onnx", subsets=0)


@pytest.mark.parametrize("correct", ["0.9", "0.5:0.95", "iou"])
def test_a_temperature_is_never_applied_at_another_iou(domains, calibrated, calibrator, tmp_path, correct):
    sdk.fit_regressor(domains[:7], tmp_path / "r.onnx", features="best3", subsets=2, bootstrap=0)
    regressor, fitted = Regressor.load(tmp_path / "r.onnx"), Calibrator.load(calibrator)
    plain = msgspec.structs.replace(fitted, tables=Tables(temperature=1.2))
    other = msgspec.structs.replace(plain, correct=correct)
    assert regressor.mismatch(plain.identity, plain) is None
    assert f"--correct {correct}" in regressor.mismatch(plain.identity, other)
    summary = Summary.of(*run_statistics(Run.load(domains[0])))
    trusted = msgspec.structs.replace(regressor.info, validated=True)
    decision = trusted.decide(summary, measure_drift(summary, None), np.ones(2), correct)
    assert not decision.active and f"--correct {correct}" in decision.reason
    with pytest.raises(EdgecalError, match="--correct"):
        sdk.export(calibrated, tmp_path / "m.onnx", calibrator=other, regressor=tmp_path / "r.onnx")


def test_a_temperature_at_another_iou_gets_a_residual_for_that_iou_alone(domains, calibrator, tmp_path):
    strict = msgspec.structs.replace(
        Calibrator.load(calibrator), tables=Tables(temperature=1.2), correct="0.6"
    )
    assert sdk.fit_regressor(domains[:7], tmp_path / "r.onnx", calibrator=strict).info.predicts == "residual"
    regressor = Regressor.load(tmp_path / "r.onnx")
    assert regressor.mismatch(strict.identity, strict) is None
    assert "--correct 0.6" in regressor.mismatch(
        strict.identity, msgspec.structs.replace(strict, correct="0.5")
    )


def test_a_stored_regressor_is_not_applied_at_another_iou():
    stored = Path(__file__).parents[2] / "stored/version-1"
    regressor, calibrator = (
        Regressor.load(stored / "regressor.onnx"),
        Calibrator.load(stored / "calibrator.json"),
    )
    assert regressor.mismatch(calibrator.identity, calibrator) is None
    refitted = sdk.fit(stored / "run.npz", method="temperature", correct=0.9).calibrator
    assert regressor.mismatch(calibrator.identity, refitted) is not None


def test_no_command_replaces_a_file_of_the_users(domains, calibrated, scenes, tmp_path):
    mine = tmp_path / "blur-3.npz"
    mine.write_text("mine")
    for write in (
        lambda: sdk.fit_regressor(domains, mine),
        lambda: sdk.compare_logits(domains, html=mine),
        lambda: sdk.derive_domains(calibrated, scenes, tmp_path),
    ):
        with pytest.raises(EdgecalError, match="--overwrite"):
            write()
    with pytest.raises(EdgecalError, match="replace an input"):
        sdk.fit_regressor(domains, domains[0], overwrite=True)
    assert list(tmp_path.iterdir()) == [mine] and mine.read_text() == "mine"
