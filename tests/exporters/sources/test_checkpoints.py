"""YOLO-World from its checkpoints, with neither PyTorch nor Ultralytics."""

import os
import zipfile

import cv2
import numpy as np
import pytest
from checkpoint_files import (
    TEXT_WIDTH,
    Call,
    foreign,
    official_names,
    pickled_world,
    torch_save,
    tower_state,
    world_state,
    write_tokenizer,
)
from safetensors.numpy import load_file, save_file
from support import as_rows, assert_same, frame, source_detections

from edgecal import sdk
from edgecal.exporters.options import GraphOptions
from edgecal.exporters.sources import from_checkpoint
from edgecal.exporters.sources.checkpoints.checkpoint import Checkpoint
from edgecal.exporters.sources.from_checkpoint import read_checkpoint
from edgecal.exporters.sources.naming import is_hub_name
from edgecal.runtime import Detector, EdgecalError
from edgecal.runtime.formats.text_encoder import TextEncoder

SMALL = {"input_size": (64, 96)}


def training_checkpoint(state):
    """With all that mmengine adds. Its `ema_state_dict` holds the weights that were not averaged."""
    history = Call(foreign("mmengine.logging.history_buffer", "HistoryBuffer"), [0.5])
    return {
        "meta": {"epoch": 100, "cfg": "model = dict()"},
        "state_dict": state,
        "ema_state_dict": {f"module.{name}": value * 0 for name, value in state.items()},
        "message_hub": {"log_scalars": {"loss": history}, "best": Call(getattr, history, "min")},
    }


@pytest.fixture(scope="module")
def official(tmp_path_factory):
    """A small official checkpoint with its text tower, beside the tokenizer's files."""
    folder = tmp_path_factory.mktemp("official")
    tower = tower_state("backbone.text_model.model.", write_tokenizer(folder))
    return torch_save({"state_dict": official_names(world_state()) | tower}, folder / "world.pth")


def read(path, **options):
    return read_checkpoint(path, GraphOptions(**SMALL | options))


def test_an_official_checkpoint_gives_the_detections_of_ultralytics_export(data, tmp_path):
    state = official_names(load_file(data / "models/world_n.safetensors"))
    assert len(state) == 411
    path = torch_save(training_checkpoint(state), tmp_path / "world.pth")
    sdk.export(path, tmp_path / "model.onnx", classes="coco", text_embeddings=data / "models/text_coco80.npy")
    pixels, detector = (
        cv2.imread(str(data / "coco/images/000000000872.jpg")),
        Detector(tmp_path / "model.onnx"),
    )
    expected = source_detections(data / "models/world_n_coco80.onnx", pixels, detector.spec.identity)
    assert_same(as_rows(detector(pixels, 0.01)), expected[expected[:, 4] >= 0.01])


@pytest.mark.parametrize("legacy", [False, True])
def test_both_formats_give_the_averaged_weights(tmp_path, legacy):
    state = official_names(world_state())
    weights = Checkpoint(torch_save(training_checkpoint(state), tmp_path / "world.pth", legacy)).weights
    assert list(weights) == list(state)
    assert all(np.array_equal(weights[name], value) for name, value in state.items())


@pytest.mark.parametrize("legacy", [False, True])
def test_nothing_that_a_file_names_is_run(tmp_path, legacy):
    trap = Call(os.mkdir, str(tmp_path / "made"))
    path = torch_save({"meta": trap, "state_dict": {"x": np.ones(2, np.float32)}}, tmp_path / "x.pth", legacy)
    assert Checkpoint(path).weights["x"].tolist() == [1, 1]
    assert not (tmp_path / "made").exists()


def test_the_padding_prompt_is_added_and_never_shows(official, tmp_path):
    options = {"classes": "cat,hard hat", "text_model": official.parent, **SMALL}
    spec = sdk.export(official, tmp_path / "model.onnx", **options).spec
    assert spec.identity.vocabulary == ("cat", "hard hat", " ")
    assert set(Detector(tmp_path / "model.onnx")(frame(), 0).class_name) == {"cat", "hard hat"}
    assert read(official, no_padding=True, **options).identity.vocabulary == ("cat", "hard hat")
    assert read(official, add_padding=True, **options).identity == spec.identity


def test_live_prompts_bring_their_encoder_and_share_the_identity(official, tmp_path):
    options = {"classes": "cat,dog", "text_model": official.parent, "template": "a NAME", **SMALL}
    spec = sdk.export(official, tmp_path / "live.onnx", max_prompts=4, **options).spec
    fixed = read(official, **options)
    assert spec.identity == fixed.identity != read(official, **options | {"template": "NAME"}).identity
    sdk.export(tmp_path / "live.onnx", tmp_path / "copy.onnx")
    encoded = TextEncoder(tmp_path / "copy.text.onnx").encode(["a cat", "A  Dog", ""])
    assert encoded == pytest.approx(fixed.text.embeddings, abs=1e-6)


def test_an_ultralytics_file_takes_its_prompts_from_clip(tmp_path, monkeypatch):
    clip, stored = tmp_path / "clip", np.eye(2, TEXT_WIDTH, dtype=np.float32)
    torch_save(tower_state("", write_tokenizer(clip)), clip / "pytorch_model.bin", legacy=True)
    (clip / "config.json").write_text('{"model_type": "clip"}')
    path = torch_save(pickled_world(world_state(), ["cat", "dog"], stored), tmp_path / "world.pt")
    prompted = read_checkpoint(path, GraphOptions(classes="bear,cat,cup", text_model=clip))
    assert prompted.identity.vocabulary == ("bear", "cat", "cup") and prompted.layout.classes == 3
    assert prompted.identity.input_size == (96, 96)
    monkeypatch.setattr(from_checkpoint, "find_spec", lambda name: None)
    assert read(path).identity.vocabulary == ("cat", "dog") and (read(path).text.embeddings == stored).all()


def test_names_and_formats_do_not_change_the_identity(official, tmp_path):
    save_file(world_state(), tmp_path / "world.safetensors")
    np.save(tmp_path / "text.npy", np.eye(2, TEXT_WIDTH))
    options = {"classes": "cat,dog", "text_embeddings": tmp_path / "text.npy"}
    assert read(tmp_path / "world.safetensors", **options).identity == read(official, **options).identity
    assert read(official, **options | {"classes": "cat"}).identity.vocabulary == ("cat", " ")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"neck.text_enhancer.proj.weight": np.ones(1, np.float32)}, "YOLO-World v1"),
        ({"bbox_head.head_module.cls_contrasts.0.conv.weight": np.ones(1, np.float32)}, "reparameterised"),
        ({"neck.reduce_layers.0.conv.weight": np.ones(1, np.float32)}, "another design"),
        ({"backbone.image_model.stem.bn.bias": None}, "lacks the tensor"),
        ({"backbone.image_model.stem.bn.bias": np.full(8, np.nan, np.float32)}, "NaN"),
        ({"backbone.image_model.stem.bn.bias": np.ones(5, np.float32)}, "do not fit together"),
        ({"backbone.image_model.stem.conv.weight": None}, "not a checkpoint of YOLO-World"),
    ],
)
def test_other_weights_are_refused_by_name(tmp_path, change, reason):
    np.save(tmp_path / "text.npy", np.eye(1, TEXT_WIDTH))
    path = torch_save({"state_dict": official_names(world_state()) | change}, tmp_path / "world.pth")
    with pytest.raises(EdgecalError, match=reason):
        read(path, classes="cat", text_embeddings=tmp_path / "text.npy")


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({}, "Say what with --classes"),
        ({"classes": "a very long name for one small thing"}, "reads at most 24"),
        ({"classes": "cat", "template": "a photo"}, "must hold NAME"),
    ],
)
def test_bad_prompts_are_named(official, options, reason):
    with pytest.raises(EdgecalError, match=reason):
        read(official, text_model=official.parent, **options)


def test_damaged_files_are_refused(tmp_path):
    whole = [torch_save(world_state(), tmp_path / "x.pth", legacy).read_bytes() for legacy in (False, True)]
    with zipfile.ZipFile(tmp_path / "x.pth", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("archive/data.pkl", bytes(1 << 20))
    pointer, swollen = b"version https://git-lfs.github.com/spec/v1\n", (tmp_path / "x.pth").read_bytes()
    for content in (b"", pointer, swollen, *(x[:-100] for x in whole), whole[1][:500]):
        (tmp_path / "x.pth").write_bytes(content)
        with pytest.raises(EdgecalError, match="cut short or is not a PyTorch checkpoint"):
            read(tmp_path / "x.pth", classes="cat")


def test_a_mistyped_path_is_not_taken_for_a_hub_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    assert is_hub_name("google/owlvit-base-patch32")
    assert not any(map(is_hub_name, ["models/owl", "runs/best.pt", "out/m.onnx", "./a/b", "/a/b", "owl"]))
