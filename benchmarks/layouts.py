"""Ultralytics as the reference: its exporter's files through `export`, and its networks at every size."""

import shutil
import sys
from pathlib import Path

import cv2
import numpy as np
import peers
from common import arguments, print_table

from edgecal import sdk
from edgecal.exporters.graph.editing import runner
from edgecal.exporters.options import GraphOptions
from edgecal.exporters.sources.from_checkpoint import read_checkpoint
from edgecal.exporters.sources.layouts import BOXES, SCORES
from edgecal.runtime import Detector, EdgecalError

CASES = [
    (None, {}),
    (None, {"dynamic": True}),
    (None, {"imgsz": [384, 640]}),
    (None, {"simplify": False, "opset": 12}),
    (None, {"nms": True}),
    (None, {"batch": 2}),
    (None, {"quantize": 16}),
    ("yolov8n.yaml", {}),
    ("yolo11n.yaml", {}),
    ("yolo11n.yaml", {"nms": True, "dynamic": True}),
    ("yoloe-v8n.yaml", {}),
    ("yoloe-11n.yaml", {}),
    ("yoloe-11n-seg.yaml", {}),
    ("yolo11n-seg.yaml", {"nms": True}),
    ("yolo11n.yaml", {"batch": 2}),
    ("yolo26n.yaml", {}),
    ("yolo26n.yaml", {"nms": False}),
    (None, None),
]

# The official XL is Ultralytics' design at a scale that its own file lacks.
SCALES = {
    "S": [0.33, 0.5, 1024],
    "M": [0.67, 0.75, 768],
    "L": [1, 1, 512],
    "X": [1, 1.25, 512],
    "XL": [1, 1.5, 512],
}


def sizes(options):
    """Random weights under the official names, read by edgecal, against the same in Ultralytics."""
    import torch
    from ultralytics.nn.tasks import WorldModel, yaml_model_load

    sys.path.append(str(Path(__file__).resolve().parents[1] / "tests/exporters/sources"))
    from checkpoint_files import official_names

    paths, rows = sorted((options.data / "coco/images").iterdir())[:4], []
    images = cv2.dnn.blobFromImages([cv2.imread(str(x)) for x in paths], 1 / 255, (128, 128))
    text, weights = options.data / "models/text_coco80.npy", options.work / "official.pth"
    for name, scale in SCALES.items():
        torch.manual_seed(0)
        model = WorldModel(yaml_model_load("yolov8s-worldv2.yaml") | {"scales": {"s": scale}}, verbose=False)
        model.txt_feats = torch.from_numpy(np.load(text))[None]
        for layer in model.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = None
        with torch.no_grad():
            model.train()(torch.from_numpy(images))
            for level in model.model[-1].cv4:
                level.bias.zero_()
            theirs = model.eval()(torch.from_numpy(images[:1]))[0][0].T.numpy()
        torch.save({"state_dict": official_names(model.state_dict())}, weights)
        settings = GraphOptions(classes="coco", text_embeddings=text, input_size=(128, 128))
        layout = read_checkpoint(weights, settings).layout
        ours = runner(layout.model)({layout.model.graph.input[0].name: images[:1]})
        sides = ours[BOXES][:, 2:] - ours[BOXES][:, :2]
        gaps = np.abs(ours[SCORES] - theirs[:, 4:]).max(), np.abs(sides - theirs[:, 2:4]).max()
        rows.append([name, layout.name, "{:.0e}, {:.0e} px".format(*gaps)])
    print_table(
        "Official checkpoints", ["Size", "Read as", "All scores and box sizes against PyTorch's"], rows
    )


def checkpoint(options, design):
    """A segmentation model gets the weights of its detector, and fresh ones for the masks."""
    import torch
    from ultralytics import YOLO

    path = options.work / f"peers/{design or 'world_n_coco80'}.pt"
    if "-seg" not in str(design):
        return peers.checkpoint(options.data, path, design=design)
    detector, model = YOLO(checkpoint(options, design.replace("-seg", ""))).model, YOLO(design).model
    model.load_state_dict(detector.state_dict(), strict=False)
    model.names = detector.names
    if hasattr(detector, "pe"):
        model.pe = detector.pe
    torch.save({"model": model.eval(), "train_args": {}}, path)
    return path


def exports(options):
    from ultralytics import YOLO

    rows = []
    frame = cv2.resize(cv2.imread(str(options.data / "coco/images/000000001000.jpg")), (640, 384))
    for design, flags in CASES:
        source = checkpoint(options, design)
        size = (flags or {}).get("imgsz", 640)
        theirs = YOLO(source).predict(frame, conf=0.001, imgsz=size, rect=False)[0].boxes.data.numpy()
        # With random weights, YOLO26 gives some boxes inside out.
        theirs = theirs[(theirs[:, 2:4] > theirs[:, :2]).all(axis=1)][0]
        file = (
            source
            if flags is None
            else shutil.move(YOLO(source).export(format="onnx", **flags), options.work / "layout.onnx")
        )
        try:
            sdk.export(file, options.work / "layout-exported.onnx")
            with Detector(options.work / "layout-exported.onnx") as detector:
                ours = detector(frame, 0)
            gaps = abs(ours.confidence[0] - theirs[4]), np.abs(ours.xyxy[0] - theirs[:4]).max()
            outcome = [detector.spec.head, "{:.0e}, {:.0e} px".format(*gaps)]
        except EdgecalError as error:
            outcome = [f"refused: {error}", ""]
        rows.append([design or "the stand-in", "the .pt file" if flags is None else flags, *outcome])
    print_table("Ultralytics' exporter", ["Model", "Flags", "Head", "Best box against PyTorch's"], rows)


if __name__ == "__main__":
    given = arguments(__doc__).parse_args()
    exports(given)
    sizes(given)
