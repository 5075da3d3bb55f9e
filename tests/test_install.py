"""What users install: a wheel, a git URL, and the device's install without the desktop's libraries."""

import json
import os
import platform
import shutil
import subprocess
import sys

import onnx
import pytest
from support import DEMO_MODEL, ROOT, edgecal, missing

from edgecal import sdk

PIP = [sys.executable, "-m", "pip", "--quiet"]
CAN_BUILD = (platform.system(), platform.machine()) == ("Linux", "x86_64")


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, committed afresh, so that changes count before they are committed here."""
    folder = tmp_path_factory.mktemp("repository")
    unwanted = shutil.ignore_patterns(".*", "build", "out", "edgecal-demo", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, folder, ignore=unwanted, dirs_exist_ok=True)
    for command in ("init", "add .", "-c user.name=test -c user.email= commit --no-gpg-sign -m test"):
        subprocess.run(["git", *command.split()], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture(scope="module")
def wheel(repository):
    subprocess.check_call([*PIP, "wheel", "--no-deps", "-w", repository / "dist", repository])
    return next((repository / "dist").iterdir())


@pytest.fixture(scope="module")
def base(tmp_path_factory, wheel):
    """The `bin` folder of a fresh venv with the base install, and TensorRT-RTX in place of JetPack's."""
    folder = tmp_path_factory.mktemp("base")
    subprocess.check_call([sys.executable, "-m", "venv", "--without-pip", folder])
    wanted = [wheel, *["tensorrt-rtx-cu12"] * CAN_BUILD]
    subprocess.check_call([*PIP, "--python", folder / "bin/python", "install", "--no-compile", *wanted])
    return folder / "bin"


@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_the_demo_runs_outside_the_checkout(tmp_path, repository, wheel, kind):
    package = wheel if kind == "wheel" else f"git+{repository.as_uri()}"
    subprocess.check_call([*PIP, "install", "--no-deps", "--target", tmp_path / "site", package])
    settings = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}, "text": True}
    where = subprocess.check_output([sys.executable, "-c", "import edgecal; print(edgecal)"], **settings)
    assert str(tmp_path / "site") in where
    printed = subprocess.check_output([tmp_path / "site/bin/edgecal", "demo", "--json"], **settings)
    report = json.loads(printed)
    before, after = (figures["working_ece"]["value"] for figures in report["figures"].values())
    assert report["synthetic"] and after < before / 2
    assert len(list((tmp_path / "edgecal-demo/pictures").iterdir())) == 8


def test_the_base_install_detects_without_a_desktop_library(base, calibrated, scenes, tmp_path):
    libraries = ("torch", "onnx", "scipy", "sklearn", "matplotlib")
    program = f"from importlib.util import find_spec; print([x for x in {libraries} if find_spec(x)])"
    assert subprocess.check_output([base / "python", "-c", program], cwd=tmp_path, text=True) == "[]\n"

    def run(*arguments, status=0):
        return edgecal(*arguments, command=base / "edgecal", status=status, cwd=tmp_path)

    assert json.loads(run("detect", calibrated, scenes, "--limit", 1).stdout)["detections"]
    run("collect", calibrated, scenes, "--limit", 3, "-o", "run.npz")
    assert json.loads(run("inspect", "run.npz", "--json").stdout)["images"] == 3
    assert "ort-cpu" in run("bench", calibrated, "--frames", 3).stdout
    for command in (["demo"], ["fit", "run.npz", "-o", "x.json"], ["collect", DEMO_MODEL, scenes, "-o", "x"]):
        assert ".[tools]" in run(*command, status=1).stderr
    assert ".[serve]" in run("serve", calibrated, status=1).stderr


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
@pytest.mark.parametrize("name", ["world_n_coco80", "world_n_1203"])
def test_nvidias_builder_makes_engines_from_the_base_install(base, data, tmp_path, name, precision):
    if not CAN_BUILD:
        missing("TensorRT-RTX needs x86-64 Linux")
    live, frozen = tmp_path / "live.onnx", tmp_path / "frozen.onnx"
    images = sorted((data / "coco/images").iterdir())[:1]
    sdk.export(data / f"models/{name}.onnx", live, target="tensorrt", precision=precision, images=images)
    sdk.export(live, frozen, frozen=True, images=images)
    inputs = {}
    for model in (live, frozen):
        operators = {node.op_type for node in onnx.load(model).graph.node}
        assert not operators & {"NonMaxSuppression", "NonZero", "CumSum", "Einsum", "Shape", "Loop", "If"}
        engine = model.with_suffix(".engine")
        done = edgecal("build", model, "-o", engine, "--json", command=base / "edgecal", status=3)
        report = json.loads(done.stdout)
        assert report["verdict"] == "unverified" and engine.stat().st_size > 1_000_000
        inputs[model] = set(report["inputs"])
    assert inputs[frozen] == {"image"}
    assert inputs[live] >= {
        "image",
        "temperature",
        "thresholds",
        "score_table",
        "size_table",
        "context_table",
    }
