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
from edgecal.runtime.formats.spec import TEXT
from edgecal.sdk.commands.handover import hand_over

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
    """The `bin` folder of a fresh venv with the base install."""
    folder = tmp_path_factory.mktemp("base")
    subprocess.check_call([sys.executable, "-m", "venv", "--without-pip", folder])
    subprocess.check_call([*PIP, "--python", folder / "bin/python", "install", "--no-compile", wheel])
    return folder / "bin"


@pytest.fixture(scope="module")
def tensorrt_folder(tmp_path_factory):
    if not CAN_BUILD:
        missing("TensorRT-RTX needs x86-64 Linux")
    folder = tmp_path_factory.mktemp("tensorrt")
    subprocess.check_call([*PIP, "install", "--no-compile", "--target", folder, "tensorrt-rtx-cu12"])
    return folder


@pytest.fixture
def with_tensorrt(tensorrt_folder, monkeypatch):
    """New processes find TensorRT-RTX, which builds without a GPU, in the place of JetPack's TensorRT."""
    monkeypatch.setenv("PYTHONPATH", str(tensorrt_folder), prepend=os.pathsep)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def package_files(site):
    return {
        path.relative_to(site)
        for path in (site / "edgecal").rglob("*")
        if path.suffix != ".pyc" and path.is_file()
    }


def test_a_wheel_and_a_git_url_install_every_file_and_the_demo_runs(tmp_path, repository, wheel):
    for name, package in (("wheel", wheel), ("git", f"git+{repository.as_uri()}")):
        subprocess.check_call(
            [*PIP, "install", "--no-deps", "--no-compile", "--target", tmp_path / name, package]
        )
    sources = [
        x for room in ("runtime", "exporters", "sdk") for x in (repository / room).rglob("*") if x.is_file()
    ]
    installed = package_files(tmp_path / "wheel")
    assert installed == package_files(tmp_path / "git")
    assert not {"edgecal" / path.relative_to(repository) for path in sources} - installed

    settings = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "git")}, "text": True}
    where = subprocess.check_output([sys.executable, "-c", "import edgecal; print(edgecal)"], **settings)
    assert str(tmp_path / "git") in where
    report = json.loads(subprocess.check_output([tmp_path / "git/bin/edgecal", "demo", "--json"], **settings))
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
    assert json.loads(run("doctor", "--json").stdout)["healthy"]
    for command in (
        ["demo"],
        ["check-gpu"],
        ["fit", "run.npz", "-o", "x.json"],
        ["collect", DEMO_MODEL, scenes, "-o", "x"],
    ):
        assert ".[tools]" in run(*command, status=1).stderr
    assert ".[serve]" in run("serve", calibrated, status=1).stderr


def test_nvidias_builder_takes_each_precision_with_live_prompts(with_tensorrt, tmp_path):
    edgecal("check-gpu", status=3, cwd=tmp_path)
    steps = json.loads((tmp_path / "gpu-check.json").read_text())["steps"]
    built = {step["precision"]: step["figures"] for step in steps if step["status"] == "passed"}
    assert set(built) == {"fp32", "fp16", "int8"}
    # TensorRT would silently turn an input into a constant, if it had an initializer.
    live = {"image", "temperature", "thresholds", "score_table", "size_table", "context_table", TEXT}
    assert all(live <= set(figures["inputs"]) for figures in built.values())


@pytest.mark.parametrize(("name", "frozen"), [("world_n_coco80", True), ("world_n_1203", False)])
def test_the_base_install_builds_the_stand_ins_engines(base, with_tensorrt, data, tmp_path, name, frozen):
    model, engine = tmp_path / "model.onnx", tmp_path / "model.engine"
    sdk.export(data / f"models/{name}.onnx", model, target="tensorrt", precision="fp16", frozen=frozen)
    operators = {node.op_type for node in onnx.load(model).graph.node}
    assert not operators & {"NonMaxSuppression", "NonZero", "CumSum", "Einsum", "Shape", "Loop", "If"}
    report = json.loads(
        edgecal("build", model, "-o", engine, "--json", command=base / "edgecal", status=3).stdout
    )
    assert report["verdict"] == "unverified" and engine.stat().st_size > 1_000_000
    assert (report["inputs"] == ["image"]) == frozen


def test_nvidias_builder_takes_the_model_for_deepstream(with_tensorrt, for_tensorrt, tmp_path):
    hand_over(for_tensorrt, tmp_path, to="deepstream", batch=2)
    program = (
        "from edgecal.runtime.engine import compiler, nvidia\n"
        "model = open('model.onnx', 'rb').read()\n"
        "print(compiler.Compiler(nvidia.load_tensorrt(), 1024).compile(model, 'fp32', None)[1])"
    )
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True) == "['image']\n"
