"""Carrying a calibrator to other prompts."""

from dataclasses import replace

import msgspec
import numpy as np
import onnx
import pytest
from support import DEMO_MODEL

from edgecal import sdk
from edgecal.runtime import Calibrator, Detector, EdgecalError
from edgecal.runtime.calibration.promises import Thresholds
from edgecal.sdk.commands.carrying import carry, carry_by_runs, render_carried
from edgecal.sdk.demo.scenes import CLASS_NAMES
from edgecal.sdk.methods.score_move import select_rows
from edgecal.sdk.scoring.validation import calibrated_scores

# The third prompt is dropped, and the second is replaced by a new one.
NEW_NAMES = (CLASS_NAMES[0], "unicorn", *CLASS_NAMES[3:])
NEW_INDEX = np.array([0, 1, -1, *range(2, len(NEW_NAMES))])


def with_new_prompts(run, move):
    """The run of a detector whose logits `move` with the prompts, and which rows are left."""
    class_id = NEW_INDEX[run.survivors.class_id]
    moved = replace(run.survivors, class_id=class_id, logit=move(run.survivors.logit, class_id))
    identity = msgspec.structs.replace(run.info.identity, vocabulary=NEW_NAMES)
    info = msgspec.structs.replace(run.info, class_names=NEW_NAMES, identity=identity)
    return replace(run, info=info, survivors=select_rows(moved, class_id >= 0), labels=None), class_id >= 0


@pytest.fixture(scope="module")
def renamed(tmp_path_factory):
    """The demo's detector under a list in which one prompt is new."""
    folder, source = tmp_path_factory.mktemp("renamed"), onnx.load(DEMO_MODEL)
    for entry in source.metadata_props:
        entry.value = entry.value.replace(CLASS_NAMES[-1], "unicorn")
    onnx.save(source, folder / "source.onnx")
    sdk.export(folder / "source.onnx", folder / "model.onnx")
    return folder / "model.onnx"


@pytest.mark.parametrize("method", ["splines", "shared-platt", "isotonic"])
def test_a_known_move_is_undone(run, method):
    known = sdk.fit(run, method=method).calibrator
    new, rows = with_new_prompts(run, lambda logit, class_id: 0.85 * logit - 0.9 + 0.25 * class_id)
    carried = carry_by_runs(known, run, new)
    wanted = calibrated_scores(known.portable_tables or known.tables, run.survivors, rows)
    working = (wanted > 0.3) & (new.survivors.class_id != 1)
    error = np.abs(calibrated_scores(carried.calibrator.tables, new.survivors) - wanted)[working].mean()
    assert error < 0.01 and carried.move.uncorrected > 3 * carried.move.corrected
    assert carried.move.slope == pytest.approx(1 / 0.85, abs=0.02)


def test_scores_that_do_not_move_are_left_alone_and_no_promise_survives(run, calibrator):
    promised = Thresholds(tuple(0.5 for _ in CLASS_NAMES), "90% are right", guaranteed=True)
    known = msgspec.structs.replace(Calibrator.load(calibrator), thresholds={"precision": promised})
    new = with_new_prompts(run, lambda logit, _: logit)[0]
    carried = carry_by_runs(known, run, new).calibrator
    uncorrected = calibrated_scores(known.for_classes(NEW_NAMES).tables, new.survivors)
    assert calibrated_scores(carried.tables, new.survivors) == pytest.approx(uncorrected, abs=1e-6)
    assert carried.estimated_classes == ("unicorn",) and carried.identity == new.info.identity
    assert not carried.thresholds["precision"].guaranteed


def test_scores_that_no_correction_explains_are_refused(run, calibrator):
    noise = np.random.default_rng(0).normal(0, 4, len(run.survivors))
    with pytest.raises(EdgecalError, match="--refit"):
        carry_by_runs(Calibrator.load(calibrator), run, with_new_prompts(run, lambda x, _: x + noise)[0])


def test_another_export_loads_the_carried_calibrator(calibrated, renamed, scenes, tmp_path):
    result = carry(
        calibrated, scenes.parent / "images", tmp_path / "new.json", to=renamed, limit=30, threads=1
    )
    assert result.kept == tuple(CLASS_NAMES[:-1]) and result.data["estimated"] == ["unicorn"]
    assert result.move.uncorrected == pytest.approx(0, abs=1e-3)
    assert "no drift alarm" in " ".join(render_carried(result))
    with Detector(renamed, threads=1) as detector:
        detector.load_calibrator(tmp_path / "new.json")
        found = detector(next((scenes.parent / "images").iterdir()), 0.0)
    assert len(found) and (found.estimated == (found.class_name == "unicorn")).all()


def test_a_refit_uses_the_labels_and_the_calibrators_meaning(run, calibrated, renamed, scenes):
    strict = sdk.fit(run, method="shared-platt", correct=0.6).calibrator
    result = carry(calibrated, scenes, to=renamed, calibrator=strict, refit=True, limit=40, threads=1)
    assert result.calibrator.correct == "0.6" and result.calibrator.estimated_classes == ("unicorn",)
    assert result.move is None and result.data["refit"]["figures"]


def test_what_cannot_be_carried_is_refused(calibrated, renamed, scenes, tmp_path):
    images = scenes.parent / "images"
    sdk.export(DEMO_MODEL, tmp_path / "other.onnx", nms_iou=0.5)
    for model, options, message in [
        (calibrated, {}, "--prompts"),
        (calibrated, {"to": renamed, "class_map": "a=b"}, "only --refit"),
        (renamed, {"to": calibrated}, "no calibrator"),
        (calibrated, {"to": renamed, "limit": 1}, "Give more frames"),
        (calibrated, {"to": tmp_path / "other.onnx"}, "more than their prompts"),
        (calibrated, {"prompts": ["unicorn"]}, "--max-prompts"),
        (calibrated, {"to": renamed, "output": renamed}, "replace an input"),
    ]:
        with pytest.raises(EdgecalError, match=message):
            carry(model, images, threads=1, **options)
