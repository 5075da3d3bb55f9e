"""Checkpoints against the libraries that define them. These tests need the `references` extra."""

import cv2
import numpy as np
import pytest
from checkpoint_files import official_names, write_owl
from support import frame

from edgecal import sdk
from edgecal.exporters.graph.editing import runner
from edgecal.exporters.options import GraphOptions
from edgecal.exporters.sources.checkpoints.checkpoint import Checkpoint
from edgecal.exporters.sources.from_checkpoint import read_checkpoint
from edgecal.exporters.sources.layouts import BOXES, SCORES
from edgecal.runtime import Detector, EdgecalError
from edgecal.runtime.frames.letterbox import as_float_input, letterbox

torch = pytest.importorskip("torch", reason="needs the 'references' extra")


def outputs(source, pixels):
    image = as_float_input(letterbox(pixels, source.identity).image, source.identity)
    found = runner(source.layout.model)({source.layout.model.graph.input[0].name: image})
    return found[SCORES], found[BOXES]


def corners(boxes):
    return np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])


@pytest.mark.parametrize("as_zip", [True, False])
def test_what_torch_saves_is_read(tmp_path, as_zip):
    whole = torch.arange(24.0).reshape(4, 6)
    state = {"view": whole[1:, ::2].T, "half": whole.half(), "brain": whole.bfloat16(), "one": whole[2, 3]}
    state["parameter"] = torch.nn.Parameter(whole, requires_grad=False)
    content = {"state_dict": state, "meta": {"array": np.arange(3), "set": {1}, "layer": torch.nn.ReLU()}}
    torch.save(content, tmp_path / "x.pth", _use_new_zipfile_serialization=as_zip)
    weights = Checkpoint(tmp_path / "x.pth").weights
    assert {name: weights[name].tolist() for name in weights} == {k: x.tolist() for k, x in state.items()}


@pytest.mark.parametrize("size", [(128, 128), (96, 160)])
def test_owl_vit_equals_transformers(tmp_path, size):
    transformers = pytest.importorskip("transformers")
    folder, names, pixels = write_owl(tmp_path), ["cat", "Hard  hat", "it's 4 é"], frame()[:200]
    source = read_checkpoint(folder, GraphOptions(classes=names, input_size=size, template="a NAME"))
    tokenizer = transformers.CLIPTokenizer.from_pretrained(folder)
    text = tokenizer([f"a {name}" for name in names], padding=True, return_tensors="pt")
    processor = transformers.OwlViTImageProcessorPil(size={"height": size[0], "width": size[1]})
    image = processor(pixels[..., ::-1].copy(), return_tensors="pt")
    with torch.no_grad():
        model = transformers.OwlViTForObjectDetection.from_pretrained(folder)
        theirs = model(**text, **image, interpolate_pos_encoding=True)
    scores, boxes = outputs(source, pixels)
    assert scores == pytest.approx(theirs.logits[0].sigmoid().numpy(), abs=1e-4)
    assert boxes == pytest.approx(corners(theirs.pred_boxes[0].numpy()) * np.tile(size[::-1], 2), abs=0.01)


def ultralytics_model(design, path):
    """With random weights, and batch norms that keep the signal alive."""
    ultralytics = pytest.importorskip("ultralytics")
    torch.manual_seed(0)
    model = ultralytics.YOLO(design).model
    model.names, model.model[-1].nc = {0: "cat", 1: "dog", 2: "cup"}, 3
    model.txt_feats = torch.nn.functional.normalize(torch.randn(1, 3, 512), dim=-1)
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = None
    with torch.no_grad():
        model.train()(
            torch.from_numpy(cv2.dnn.blobFromImages([frame(i) for i in range(4)], 1 / 255, (128, 128)))
        )
        for level in model.model[-1].cv4:
            level.bias.fill_(-2)
    torch.save({"model": model.eval(), "train_args": {}}, path)
    return model


def test_a_pt_file_equals_ultralytics_by_every_route(tmp_path):
    model, pixels = (
        ultralytics_model("yolov8n-worldv2.yaml", tmp_path / "world.pt"),
        cv2.resize(frame(), (128, 128)),
    )
    with torch.no_grad():
        theirs = model(torch.from_numpy(cv2.dnn.blobFromImage(pixels, 1 / 255, swapRB=True)))[0][0].T.numpy()
    np.save(tmp_path / "text.npy", model.txt_feats.numpy())
    torch.save({"state_dict": official_names(model.state_dict())}, tmp_path / "world.pth")
    options = GraphOptions(classes="a,b,c", text_embeddings=tmp_path / "text.npy", input_size=(128, 128))
    for name in ("world.pt", "world.pth"):
        scores, boxes = outputs(read_checkpoint(tmp_path / name, options), pixels)
        assert scores == pytest.approx(theirs[:, 4:], abs=1e-4)
        assert boxes == pytest.approx(corners(theirs[:, :4]), abs=0.05)

    before = set(tmp_path.iterdir())
    sdk.export(tmp_path / "world.pt", tmp_path / "model.onnx", input_size=(128, 128))
    assert set(tmp_path.iterdir()) - before == {tmp_path / "model.onnx"}
    detector = Detector(tmp_path / "model.onnx")
    assert detector.class_names == ("cat", "dog", "cup")
    assert detector(pixels, 0).confidence[0] == pytest.approx(theirs[:, 4:].max(), abs=1e-4)


def test_version_1_is_refused(tmp_path):
    ultralytics = pytest.importorskip("ultralytics")
    torch.save({"model": ultralytics.YOLO("yolov8n-world.yaml").model}, tmp_path / "world.pt")
    with pytest.raises(EdgecalError, match="YOLO-World v1"):
        sdk.export(tmp_path / "world.pt", tmp_path / "model.onnx", classes="cat")
