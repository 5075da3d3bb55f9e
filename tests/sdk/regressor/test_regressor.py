import numpy as np
import onnx
import onnxruntime
import pytest
from scipy import stats
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict
from support import frame

from edgecal import sdk
from edgecal.runtime import Calibrator, Detector, EdgecalError, Run, inspect
from edgecal.runtime.adaptation.drift import Summary
from edgecal.runtime.adaptation.regressor import Regressor, RegressorInfo, summary_features
from edgecal.runtime.adaptation.statistics import run_statistics
from edgecal.sdk.regressor import learning, models
from edgecal.sdk.regressor.conversion import to_onnx
from edgecal.sdk.regressor.distributions import distance_and_delta
from edgecal.sdk.regressor.sets import image_sets
from edgecal.sdk.regressor.training import make_recipe

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(12, 3)) * [1, 10, 0.1] - 5
Y = 1 + 0.3 * np.sin(X[:, 0])


@pytest.fixture(scope="module")
def domains(tmp_path_factory, calibrated, scenes):
    return sdk.derive_domains(calibrated, scenes, tmp_path_factory.mktemp("domains")).data["runs"]


@pytest.mark.parametrize("model", models.MODELS)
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
        if "dist" in path or "clean" in path
    }
    assert ap50["clean.npz"] > ap50["distance-0.5.npz"] > 30


def test_validation_shares_neither_family_nor_images(domains, calibrator, monkeypatch):
    runs = [Run.load(path) for path in domains]
    recipe, bound = make_recipe(runs[0], calibrator, "rich", "krr")
    learnt, try_on, known = learning.Learnt, learning.try_on, []
    monkeypatch.setattr(learning, "Learnt", lambda sets, recipe: known.append(sets) or learnt(sets, recipe))

    def checked(model, info, unseen, correct):
        assert not {x.family for x in unseen} & {x.family for x in known[-1]}
        assert {x.half for x in unseen} ^ {x.half for x in known[-1]} == {0, 1}
        return try_on(model, info, unseen, correct)

    monkeypatch.setattr(learning, "try_on", checked)
    how, trials = learning.validate(image_sets(runs, bound, 2), recipe)
    assert "one source" in how and len({trial.domain for trial in trials}) == len(runs)


def test_a_residual_changes_nothing_at_home_and_travels_in_the_model(
    domains, calibrated, calibrator, scenes, tmp_path
):
    report = sdk.fit_regressor(domains, tmp_path / "r.onnx", calibrator=calibrator)
    assert report.data["predicts"] == inspect(tmp_path / "r.onnx").data["predicts"] == "residual"
    home = Summary.of_reference(Calibrator.load(calibrator).reference)
    assert Regressor.load(tmp_path / "r.onnx").predict(home) == pytest.approx([1, 0], abs=1e-6)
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
