import json
from pathlib import Path

import numpy as np
import pytest

from edgecal.runtime import EdgecalError, Run

FIRST_RELEASE = min((Path(__file__).parents[2] / "stored").glob("*/run.npz"))


def rewritten(tmp_path, name, change):
    arrays = dict(np.load(FIRST_RELEASE))
    arrays[name] = change(arrays[name])
    np.savez(tmp_path / "run.npz", **arrays)
    return tmp_path / "run.npz"


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("survivors.logit", lambda x: np.r_[np.nan, x[1:]], "survivors.logit holds NaN"),
        ("logits", lambda x: np.r_[np.inf, x[1:]], "logits holds NaN or infinite"),
        ("context.overlap", lambda x: x[1:], "context.overlap should have the shape"),
        ("survivors.xyxy", np.ravel, r"should have the shape \(detections, 4\)"),
        ("survivors.size", lambda x: x[0], "survivors.size should have the shape"),
        ("survivors.class_id", lambda x: x + 1000, "survivors.class_id should run from 0"),
        ("survivors.image", lambda x: x[::-1], "not in the order"),
        ("labels.image", lambda x: x.astype(float), "should hold whole numbers"),
        ("labels.labelled", lambda x: x[1:], "labels.labelled should have the shape"),
        ("logit_counts", lambda x: x + 1, "should add up"),
        ("image_sizes", np.zeros_like, "image_sizes should run from 1"),
    ],
)
def test_a_damaged_run_is_refused_by_name(tmp_path, name, change, message):
    with pytest.raises(EdgecalError, match=message):
        Run.load(rewritten(tmp_path, name, change))


def test_the_notes_of_version_1_become_fields(tmp_path):
    notes = {"backend": "ort-cpu", "family": "blur", "strength": 1.5, "messages": ["Two were left out."]}

    def with_notes(info):
        return np.frombuffer(json.dumps(json.loads(info.tobytes()) | {"notes": notes}).encode(), np.uint8)

    Run.load(rewritten(tmp_path, "info", with_notes)).save(tmp_path / "again.npz")
    info = Run.load(tmp_path / "again.npz").info
    assert (info.backend, info.family, info.strength) == ("ort-cpu", "blur", 1.5)
    assert (info.version, info.messages) == (2, ("Two were left out.",))
