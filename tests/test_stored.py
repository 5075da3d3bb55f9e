"""Files that a release wrote must open whole, and give the same results, in every later one."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import as_rows, assert_same

from edgecal import sdk
from edgecal.runtime import Calibrator, Detector, Ensemble, Run, inspect
from edgecal.runtime.adaptation.drift import Summary
from edgecal.runtime.adaptation.regressor import Regressor
from edgecal.runtime.adaptation.statistics import run_statistics
from edgecal.runtime.engine.reference import Reference


@pytest.fixture(params=sorted((Path(__file__).parent / "stored").iterdir()), ids=lambda path: path.name)
def stored(request):
    """Its `expected` files have what the release itself got from these files."""
    return request.param


def expected(stored, name):
    return next(
        x[name] for x in (json.loads(f.read_text()) for f in stored.glob("expected*.json")) if name in x
    )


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


def test_the_ensemble_detects_as_it_did(stored):
    with Ensemble(stored / "ensemble.json") as ensemble:
        found = ensemble(stored / "frame.png", 0.05)
    assert_same(as_rows(found), np.array(expected(stored, "ensemble")), scores=1e-4)
    assert len(inspect(stored / "ensemble.json").members) == 2


def test_the_engines_files_open_and_its_graph_detects_as_it_did(stored, tmp_path):
    # The description was written for a stand-in engine: the bytes of the ONNX file.
    engine = shutil.copy(stored / "tensorrt.onnx", tmp_path / "tensorrt.engine")
    shutil.copy(stored / "tensorrt.engine.json", tmp_path)
    described = inspect(engine)
    assert described.engine.gpu == "Orin (compute 8.7)"
    assert described.calibrator.tables == Calibrator.load(stored / "calibrator.json").tables
    found = Detector(stored / "tensorrt.onnx")(stored / "frame.png", 0.05)
    assert_same(as_rows(found), np.array(expected(stored, "tensorrt")), scores=1e-4)
    reference = Reference.of(stored / "tensorrt.onnx")
    assert len(reference.frames) == len(reference.rows) == 1 and len(reference.rows[0]) > len(found)
