"""A user's mistakes through the real command: a short message, and nothing half written."""

import json
import shutil

import cv2
import pytest
from support import DEMO_MODEL, edgecal, frame

from edgecal.runtime import Calibrator
from edgecal.runtime.calibration.tables import Tables


@pytest.fixture
def folder(tmp_path, scenes, calibrated, calibrator):
    shutil.copytree(scenes.parent, tmp_path, dirs_exist_ok=True)
    shutil.copy(DEMO_MODEL, tmp_path / "source.onnx")
    shutil.copy(calibrated, tmp_path / "model.onnx")
    (tmp_path / "cut.onnx").write_bytes(calibrated.read_bytes()[:100_000])
    (tmp_path / "other.json").write_text(calibrator.read_text().replace('"star"', '"moon"'))
    labels = json.loads(scenes.read_text())
    strangers = [category | {"name": f"thing {category['id']}"} for category in labels["categories"]]
    (tmp_path / "strangers.json").write_text(json.dumps(labels | {"categories": strangers}))
    (tmp_path / "missing.json").write_text(scenes.read_text().replace("00007.jpg", "absent.jpg"))
    shutil.copytree(scenes.parent, tmp_path / "set")
    shutil.copy(calibrator, tmp_path / "own.json")
    shutil.copy(calibrated.with_suffix(".run.npz"), tmp_path / "run.npz")
    for name in ("photos", "real"):
        (tmp_path / name).mkdir()
    cv2.imwrite(str(tmp_path / "photos/00070.jpg"), frame())
    (tmp_path / "real/calibrated.onnx").write_bytes(calibrated.read_bytes().replace(b'"star"', b'"moon"'))
    (tmp_path / "old.json").write_text("mine")
    return tmp_path


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        ("calibrate cut.onnx labels.json -o out.onnx", "cut short"),
        ("detect cut.onnx images --coco new.json", "cut short"),
        ("export source.onnx --calibrator other.json -o out.onnx", "'star', not 'moon'"),
        ("detect model.onnx images --calibrator other.json --coco new.json", "'star', not 'moon'"),
        ("calibrate source.onnx strangers.json -o out.onnx", "share no class"),
        ("calibrate source.onnx missing.json -o out.onnx", "absent.jpg"),
        ("detect model.onnx images --coco old.json", "--overwrite"),
        ("detect model.onnx images --coco new.json --jsonl new.json", "two outputs"),
        ("detect model.onnx images --jsonl images/00003.jpg --overwrite", "would replace an input"),
        ("detect model.onnx images --draw images --overwrite", "would replace an input"),
        ("detect model.onnx images --draw photos", "--overwrite"),
        ("detect model.onnx set --coco set/labels.json --overwrite", "would replace an input"),
        ("collect model.onnx set -o set/labels.json --overwrite", "would replace an input"),
        ("fit run.npz -o labels.json", "--overwrite"),
        ("evaluate run.npz --calibrator own.json --html own.json --overwrite", "would replace an input"),
        ("export model.onnx -o source.onnx", "--overwrite"),
        ("demo -o real", "--overwrite"),
        ("calibrate source.onnx labels.json -o old.json/out.onnx", "Cannot write"),
        ("detect model.onnx labels.json --coco labels.json", "would replace an input"),
        ("detect source.onnx images", "edgecal calibrate"),
        ("build model.onnx -o out.engine", "--target tensorrt"),
        ("fit labels.json -o new.json", "not an NPZ file"),
    ],
)
def test_a_mistake_is_named_and_changes_no_file(folder, command, reason):
    def files():
        return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}

    before = files()
    done = edgecal(*command.split(), status=1, cwd=folder)
    assert reason in done.stderr and not done.stdout
    assert files() == before


def test_names_stay_text_in_any_terminal(tmp_path, monkeypatch):
    Calibrator(method="\x1b[2J[red]café", class_names=("a",), tables=Tables()).save(tmp_path / "c.json")
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    assert r"\x1b[2J[red]caf\xe9" in edgecal("inspect", tmp_path / "c.json").stdout


def test_json_is_all_that_goes_to_standard_output(calibrated, scenes, tmp_path):
    done = edgecal("collect", calibrated, scenes, "--limit", 5, "-o", tmp_path / "run.npz", "--json")
    assert json.loads(done.stdout)["images"] == 5
    lines = edgecal("detect", calibrated, scenes, "--limit", 3).stdout.splitlines()
    assert [json.loads(line)["frame"] for line in lines] == [0, 1, 2]
