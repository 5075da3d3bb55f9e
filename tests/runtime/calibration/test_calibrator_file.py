import json

import msgspec
import pytest
from support import ROOT

from edgecal.runtime import Calibrator, EdgecalError
from edgecal.runtime.calibration.promises import Promise, Thresholds
from edgecal.runtime.calibration.tables import IDENTITY_SURFACE, Curve, Tables
from edgecal.runtime.formats.identity import Identity

STORED = ROOT / "tests/stored/version-1/calibrator.json"
NAMES = ("a", "b", "c")


def promise(*classes):
    return Promise(figure="recall", goal=0.5, confidence=0.9, classes=classes, scenes=40)


def promising(**changes):
    thresholds = {
        "precision": Thresholds.promising((0.5,) * 3, [promise(*NAMES)]),
        "recall": Thresholds.promising((0.1, 0.2, 0.3), [promise("a"), promise("b")]),
    }
    fields = {"tables": Tables(), "identity": Identity("0", NAMES, (32, 32))} | changes
    basis = ("labels", "answers", "estimated")
    return Calibrator(method="test", class_names=NAMES, basis=basis, thresholds=thresholds, **fields)


def objects_in(value):
    """Every JSON object whose keys are the format's own, not the user's or a free-form record's."""
    if isinstance(value, list) and value:
        yield from objects_in(value[0])
    elif isinstance(value, dict):
        yield value
        for key, inner in value.items():
            if key in ("thresholds", "classes", "context") and isinstance(inner, dict):
                yield from objects_in(list(inner.values()))
            elif key != "fit":
                yield from objects_in(inner)


def test_a_misspelt_key_is_refused_at_every_depth(tmp_path):
    promises = msgspec.to_builtins(promising().thresholds["recall"].promises)
    document = json.loads(msgspec.json.encode(Calibrator.load(STORED)))
    document["thresholds"]["f1"]["promises"] = list(promises)
    places = list(objects_in(document))
    assert len(places) > 15
    for place in places:
        place["temprature"] = 2
        (tmp_path / "c.json").write_text(json.dumps(document))
        with pytest.raises(EdgecalError, match="temprature"):
            Calibrator.load(tmp_path / "c.json")
        del place["temprature"]


def test_the_basis_of_an_older_file_is_read_off_its_tables():
    assert set(Calibrator.load(STORED).basis) == {"labels"}
    names = (*NAMES, " ")
    partly = Calibrator(method="test", class_names=names, tables=Tables(classes={1: IDENTITY_SURFACE}))
    assert partly.estimated_classes == ("a", "c")
    assert not Calibrator(method="test", class_names=names, tables=Tables()).estimated_classes


def test_another_order_changes_no_promise():
    moved = promising().for_classes(("C", "b", "a", " "))
    assert moved.basis[:3] == ("estimated", "answers", "labels")
    assert moved.thresholds["recall"].values[:3] == (0.3, 0.2, 0.1)
    assert moved.thresholds["precision"].pooled and len(moved.thresholds["recall"].promises) == 2


def test_no_promise_carries_over_unearned():
    moved = promising().for_classes((*NAMES, "new"))
    assert moved.estimated_classes == ("c", "new")
    assert not any(stored.guaranteed for stored in moved.thresholds.values())
    kept = promising().for_classes(("a", "new"), scores_unchanged=True).thresholds
    assert kept["recall"].promises == (promise("a"),) and "'b'" not in kept["recall"].description
    assert not kept["precision"].guaranteed and "no longer" in kept["precision"].description


def test_other_prompts_get_the_tables_that_ignore_other_classes():
    rivals = Tables(context={"rival_overlap": Curve((0.0, 1.0), (0.0, -1.0))})
    portable = Tables(classes={1: IDENTITY_SURFACE})
    moved = promising(tables=rivals, portable_tables=portable).for_classes(("b",), scores_unchanged=True)
    assert moved.tables == Tables(classes={0: IDENTITY_SURFACE}) and not moved.thresholds["recall"].guaranteed


def test_a_pooled_promise_is_not_passed_off_under_a_class_filter():
    calibrator = promising()
    assert "does not hold" in calibrator.filter_warning("precision", ["a"])
    assert calibrator.filter_warning("precision", NAMES) is calibrator.filter_warning("recall", ["a"]) is None
    assert Thresholds((0.5,) * 3, "as the first release wrote it", guaranteed=True).pooled
