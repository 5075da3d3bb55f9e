"""Ultralytics checkpoints and exports of the same weights that edgecal gets."""

import ast
import json
import shutil
from pathlib import Path

import common  # noqa: F401 (sets the peers' environment)
import cv2
import numpy as np
import onnx

TEXTS = {"world_n_coco80": "text_coco80.npy", "world_n_1203": "text_1203.npy"}
# Pairs above the floor in a usual image, which random weights are shifted to match.
USUAL_PAIRS = 800


def checkpoint(data: Path, path: Path, vocabulary: str = "world_n_coco80", design: str | None = None) -> Path:
    """The stand-in as a .pt file; with `design`, that Ultralytics architecture with random weights."""
    if path.exists():
        return path
    import torch
    from safetensors.torch import load_file
    from ultralytics import YOLO

    torch.manual_seed(0)
    metadata = {
        entry.key: entry.value for entry in onnx.load(data / f"models/{vocabulary}.onnx").metadata_props
    }
    names, text = ast.literal_eval(metadata["names"]), np.load(data / "models" / TEXTS[vocabulary])
    text = torch.from_numpy(text).float().reshape(1, len(names), -1)
    wrapper = YOLO(design or "yolov8n-worldv2.yaml")
    model, head = wrapper.model, wrapper.model.model[-1]
    head.nc, model.names = len(names), names
    setattr(model, "pe" if "yoloe" in str(design) else "txt_feats", text)
    if design is None:
        model.load_state_dict(load_file(data / "models/world_n.safetensors"), strict=False)
    else:
        _give_life(model, sorted((data / "coco/images").iterdir())[:4])
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save({"model": model.eval(), "train_args": {}}, path)
    return path


def _give_life(model, images: list[Path]) -> None:
    """Fresh weights see nothing, which would spare both sides the work after the network."""
    import torch

    batch = torch.from_numpy(
        cv2.dnn.blobFromImages([cv2.imread(str(x)) for x in images], 1 / 255, (640, 640))
    )
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = None
    with torch.no_grad():
        model.train()(batch)
        head = model.eval().model[-1]
        scores = model(batch)[0][:, 4:].flatten()
        shift = -6.9 - torch.logit(scores.topk(min(USUAL_PAIRS * len(batch), len(scores))).values[-1], 1e-12)
        for level in getattr(head, "cv4", []) or [branch[-1] for branch in head.cv3]:
            level.bias += shift


def exported(data: Path, source: Path, kind: str, size: int = 640, images: int = 300) -> Path:
    """`kind` is onnx, onnx-int8, openvino or openvino-int8, all by Ultralytics' own exporter and defaults.

    INT8 takes its ranges from `images` of the `fit` images. Ultralytics asks for 300.
    """
    runtime, _, int8 = kind.partition("-")
    target = source.with_name(
        f"{source.stem}-{size}-{kind}" + (".onnx" if runtime == "onnx" else "_openvino_model")
    )
    if not target.exists():
        from ultralytics import YOLO

        options = {"quantize": 8, "data": str(_calibration_set(data, source, images))} if int8 else {}
        shutil.move(
            YOLO(source).export(
                format=runtime, imgsz=size, opset=17 if runtime == "onnx" else None, **options
            ),
            target,
        )
    return target


def _calibration_set(data: Path, source: Path, count: int) -> Path:
    from ultralytics import YOLO

    folder = source.parent.resolve() / f"int8-images-{count}"
    for part in ("images", "labels"):
        (folder / part).mkdir(parents=True, exist_ok=True)
    for image in json.loads((data / "coco/fit.json").read_text())["images"][:count]:
        shutil.copyfile(data / "coco/images" / image["file_name"], folder / "images" / image["file_name"])
        (folder / "labels" / image["file_name"]).with_suffix(".txt").write_text("0 0.5 0.5 1 1")
    names = list(YOLO(source).names.values())
    (folder / "data.yaml").write_text(
        json.dumps({"path": str(folder), "train": "images", "val": "images", "names": names})
    )
    return folder / "data.yaml"
