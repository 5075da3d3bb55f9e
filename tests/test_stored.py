"""Files that a release wrote must open whole, and give the same results, in every later one."""

import json
from pathlib import Path

import numpy as np
import pytest
from support import as_rows, assert_same

from edgecal import sdk
from edgecal.runtime import Calibrator, Detector, Run, inspect
from edgecal.runtime.adaptation.drift import Summary
from edgecal.runtime.adaptation.regressor import Regressor
from edgecal.runtime.adaptation.statistics import run_statistics


@pytest.fixture(params=sorted((Path(__file__).parent / "stored").iterdir()), ids=lambda path: path.name)
def stored(request):
    """`expected.json` in it has what the release itself got from these files."""
    return request.param


def expected(stored, name):
    return json.loads((stored / "expected.json").read_text())[name]


def holds_all_of(new, old):
    if not isinstance(old, dict):
        return new == old
    return all(key in new and holds_all_of(new[key], value) for key, value in old.items())


def test_the_model_detects_as_it_did(stored, tmp_path):
    sdk.export(stored / "model.onnx", tmp_path / "again.onnx")
    for model in (stored / "model.onnx", tmp_path / "again.onnx"):
        with Detector(model, adapt=True) as detector:
            found = detector(stored / "frame.png", 0.05)
            assert_same(as_rows(found), np.array(expected(stored, "detections")), scores=1e-4)
            detector.load_calibrator(stored / "calibrator.json")
            assert (detector(stored / "frame.png", 0.05).confidence == found.confidence).all()


def test_the_calibrator_loses_nothing(stored, tmp_path):
    Calibrator.load(stored / "calibrator.json").save(tmp_path / "again.json")
    before, after = (json.loads(x.read_text()) for x in (stored / "calibrator.json", tmp_path / "again.json"))
    assert holds_all_of(after, before)


def test_the_run_is_judged_as_it_was(stored):
    figures = sdk.evaluate(stored / "run.npz", calibrator=stored / "calibrator.json").data["figures"]
    for metric, value in expected(stored, "figures").items():
        assert figures["calibrated"][metric]["value"] == pytest.approx(value, abs=1e-3)
    assert inspect(stored / "run.npz").data["images"] == expected(stored, "images")


def test_the_regressor_predicts_as_it_did(stored):
    histograms, traits = run_statistics(Run.load(stored / "run.npz"))
    prediction = Regressor.load(stored / "regressor.onnx").predict(Summary.of(histograms[:10], traits[:10]))
    assert prediction == pytest.approx(expected(stored, "prediction"), abs=1e-5)
