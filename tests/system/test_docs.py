"""The manual's examples, run in order on the demo's detector under everyday class names."""

import contextlib
import json
import re
import shlex
import shutil
from pathlib import Path

import cv2
import onnx
import pytest
from click.testing import CliRunner
from support import DEMO_MODEL, ROOT

from edgecal import sdk
from edgecal.cli import edgecal
from edgecal.sdk.demo.scenes import CLASS_NAMES, write_scenes

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
NAMES = dict(zip(CLASS_NAMES, ("person", "car", "bus", "truck", "dog", "cat"), strict=True))


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    """The files that the examples speak of."""
    folder, model = tmp_path_factory.mktemp("examples"), onnx.load(DEMO_MODEL)
    onnx.helper.set_model_props(model, {"names": str(list(NAMES.values()))})
    onnx.save(model, folder / "world.onnx")
    for name, seeds in (("labels.json", range(80)), ("new-labels.json", range(80, 120))):
        labels = json.loads(write_scenes(folder / name, seeds).read_text())
        labels["categories"] = [entry | {"name": NAMES[entry["name"]]} for entry in labels["categories"]]
        (folder / name).write_text(json.dumps(labels))
    shutil.copytree(folder / "images", folder / "frames")
    shutil.copy(folder / "images/00000.jpg", folder / "frame.jpg")
    writer = cv2.VideoWriter(str(folder / "clip.mp4"), cv2.VideoWriter.fourcc(*"mp4v"), 10, (320, 240))
    for path in sorted((folder / "images").iterdir())[:10]:
        writer.write(cv2.resize(cv2.imread(str(path)), (320, 240)))
    writer.release()
    model, labels = folder / "calibrated.onnx", folder / "labels.json"
    sdk.calibrate(folder / "world.onnx", labels, model)
    sdk.detect(model, labels, threshold=0, coco=folder / "results.json")
    return folder


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_the_examples_run(page, examples, monkeypatch):
    monkeypatch.chdir(examples)
    for language, text in blocks(page):
        if language == "python":
            exec(text, {})
            continue
        for program, *words in (shlex.split(line, comments=True) for line in text.splitlines()):
            if language == "sh":
                words = [str(x) for word in words for x in (Path().glob(word) if "*" in word else [word])]
                done = CliRunner().invoke(edgecal, words, catch_exceptions=False)
                assert (program, done.exit_code) == ("edgecal", 0), (words, done.output)
            elif program == "edgecal":
                # These need hardware, a download or a terminal, so they are only parsed.
                with contextlib.closing(
                    edgecal.commands[words[0]].make_context(words[0], words[1:])
                ) as parsed:
                    assert parsed.params


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.is_file(), name
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [title.lower().replace(" ", "-") for title in titles], anchor
